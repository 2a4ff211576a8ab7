// Stands in for libcudart, libcublas and libcuda of CUDA 12, so that an unchanged CUDA build of llama.cpp finds cards.
// Memory is address space, refused past the card's size. Kernels and copies do nothing, so answers mean nothing.
//   NULLCUDA_GPUS="Tesla P40:24297:610:30,..."   name : free MiB : compute capability : multiprocessors
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, HEADER = 4096 };

static struct { char name[64]; size_t size, used; int cc, sms; } cards[16];
static int count;
static __thread int current;

__attribute__((constructor)) static void read_cards(void) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES"), *text = getenv("NULLCUDA_GPUS");
    if (!text || (mask && (!*mask || *mask == '-'))) return;  // of a mask, only "none" is understood
    for (int length; count < 16 && sscanf(text, "%63[^:]:%zu:%d:%d%n", cards[count].name, &cards[count].size, &cards[count].cc,
                                          &cards[count].sms, &length) == 4; text += length + (text[length] == ','))
        cards[count++].size <<= 20;
}

// Offsets in CUDA 12's cudaDeviceProp (driver_types.h).
int cudaGetDeviceProperties_v2(char *p, int id) {
    memset(p, 0, 1032);
    strcpy(p, cards[id].name);
    *(size_t *) (p + 288) = cards[id].size;
    *(size_t *) (p + 296) = 48 << 10;                                 // sharedMemPerBlock
    *(int *) (p + 308) = 32;                                          // warpSize
    *(int *) (p + 360) = cards[id].cc / 100;
    *(int *) (p + 364) = cards[id].cc % 100 / 10;
    *(int *) (p + 388) = cards[id].sms;
    *(int *) (p + 584) = id + 1;                                      // pciBusID
    *(size_t *) (p + 696) = (cards[id].cc < 700 ? 48 : 64) << 10;     // sharedMemPerBlockOptin
    return OK;
}
int cudaGetDeviceCount(int *out) { return *out = count, count ? OK : NO_DEVICE; }
int cudaGetDevice(int *out) { return *out = current, OK; }
int cudaSetDevice(int id) { return current = id, OK; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *total = cards[current].size, *free = *total - cards[current].used, OK; }
const char *cudaGetErrorString(int error) { return error == NO_DEVICE ? "no CUDA-capable device is detected" : "out of memory"; }

static int reserve(void **out, size_t size, int owner) {
    size_t *block = mmap(0, size + HEADER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (block == MAP_FAILED) return OUT_OF_MEMORY;
    block[0] = size, block[1] = owner;
    return *out = (char *) block + HEADER, OK;
}
int cudaMalloc(void **out, size_t size) {
    if (size > cards[current].size - cards[current].used) return OUT_OF_MEMORY;
    return cards[current].used += size, reserve(out, size, current);
}
int cudaMallocHost(void **out, size_t size) { return reserve(out, size, -1); }
int cudaFree(void *p) {
    if (!p) return OK;
    size_t *block = (size_t *) ((char *) p - HEADER);
    if ((int) block[1] >= 0) cards[block[1]].used -= block[0];
    return munmap(block, block[0] + HEADER), OK;
}
int cudaFreeHost(void *p) { return cudaFree(p); }

#define NOTHING(name) long name(void) { return OK; }
#define HANDLE(name) int name(void **out) { return *out = out, OK; }
#define ANSWER(name, value) int name(int *out) { return *out = value, OK; }
#define SECOND(name, type, value) int name(void *first, type *out) { return *out = value, OK; }
HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaEventCreateWithFlags) HANDLE(cublasCreate_v2) HANDLE(cudaGraphInstantiate)
ANSWER(cuDeviceGet, 0) ANSWER(cuDeviceGetAttribute, 0) ANSWER(cudaDeviceGetAttribute, 1) ANSWER(cudaDeviceCanAccessPeer, 0)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
SECOND(cudaStreamIsCapturing, int, 0) SECOND(cudaStreamEndCapture, void *, out)
// Every other symbol that the build asks for: stock.py lists them.
#include "nothing.h"
