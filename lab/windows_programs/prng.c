// bcryptprimitives.dll, which Wine 8 lacks. Rust's standard library, and so pydantic, takes its random bytes from it.
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) {
    return RtlGenRandom(bytes, (ULONG)count);
}
