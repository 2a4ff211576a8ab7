// Prints each argument on a line, in UTF-8, and then each variable whose name begins with CUDA_.
#include <stdio.h>
#include <wchar.h>
#include <windows.h>

static void print(const wchar_t * text) {
    static char line[1 << 17];
    WideCharToMultiByte(CP_UTF8, 0, text, -1, line, sizeof(line), NULL, NULL);
    puts(line);
}

int wmain(int count, wchar_t ** arguments, wchar_t ** variables) {
    for (int at = 1; at < count; at++) {
        print(arguments[at]);
    }
    for (; *variables; variables++) {
        if (wcsncmp(*variables, L"CUDA_", 5) == 0) {
            print(*variables);
        }
    }
    return 0;
}
