// Replacements for the functions that would read hundreds of GB of zeros, or fill GB of masks that nothing reads.
// They take effect only under LD_PRELOAD.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ggml-backend.h"

#define ORIGINAL(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

// The engine reads weights and saved states through these two, and headers by other means.
struct llama_file {
    void read_raw(void *, size_t);
    void read_raw_unsafe(void *, size_t);
};
void llama_file::read_raw(void *, size_t) {}
void llama_file::read_raw_unsafe(void *, size_t) {}

struct llama_kv_cache {
    void set_input_attn_mask(const struct llm_attn_mask &, const struct llama_ubatch *, bool) const;
};
void llama_kv_cache::set_input_attn_mask(const llm_attn_mask &, const llama_ubatch *, bool) const {}

// A mapped model is neither prefetched nor locked.
void *mmap(void *start, size_t size, int access, int flags, int file, off_t offset) noexcept {
    return reinterpret_cast<void *>(syscall(SYS_mmap, start, size, access, flags & ~MAP_POPULATE, file, offset));
}
int posix_madvise(void *, size_t, int) noexcept { return 0; }
int mlock(const void *, size_t) noexcept { return 0; }

// Weights in plain RAM are address space too, and are not repacked.
extern "C" void *ggml_aligned_malloc(size_t size) {
    return mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

extern "C" void ggml_aligned_free(void *start, size_t size) {
    if (start) {
        munmap(start, size + 1);
    }
}

void ggml_backend_tensor_set(ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    static const auto original = ORIGINAL(ggml_backend_tensor_set);
    if (!tensor->buffer || ggml_backend_buffer_get_usage(tensor->buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
        original(tensor, data, offset, size);
    }
}

// A large cache in RAM needs no clearing: its pages are zero until they are written.
void ggml_backend_buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    static const auto original = ORIGINAL(ggml_backend_buffer_clear);
    constexpr size_t large = 16 << 20;
    if (value != 0 || ggml_backend_buffer_get_size(buffer) < large) {
        original(buffer, value);
    }
}
