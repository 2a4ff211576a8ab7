// The part of the CUDA runtime and driver that the engine uses. Memory is address space, and no work is done.
//
//   NULLCUDA_GPUS="Tesla P40:24297:610:30,..."  name : free MiB : compute capability : multiprocessors
//   NULLCUDA_REPORT=FILE                        where the peaks are kept up to date, as JSON
//   NULLCUDA_OVERDRAW=1                         refuse no allocation, to learn by how much a launch is short
#include "prelude.h"

#include <fstream>
#include <sstream>

#include <sys/mman.h>

#include "nullcuda.h"

namespace {

constexpr size_t KIB = 1024;
constexpr size_t MIB = KIB * KIB;
constexpr size_t PAGE = 2 * MIB;
constexpr int HOST = -1;

struct Card {
    std::string name;
    size_t capacity;
    int capability;  // 610 for 6.1
    int multiprocessors;
    size_t buffers = 0;
    size_t pool = 0;
    size_t peak = 0;
    size_t peak_pool = 0;
};

struct Block {
    size_t size;
    int owner;  // a card's number, or HOST for pinned RAM
};

std::vector<Card> read_cards() {
    const char *variable = getenv("NULLCUDA_GPUS");
    std::istringstream items(variable ? variable : "");
    std::vector<Card> cards;
    for (std::string item; std::getline(items, item, ',');) {
        char name[64];
        size_t mib;
        int capability, multiprocessors;
        if (sscanf(item.c_str(), "%63[^:]:%zu:%d:%d", name, &mib, &capability, &multiprocessors) != 4) {
            fprintf(stderr, "NULLCUDA_GPUS: '%s' is not like 'Tesla P40:24297:610:30'\n", item.c_str());
            _exit(2);
        }
        cards.push_back({name, mib * MIB, capability, multiprocessors});
    }
    return cards;
}

// These are never destroyed, since the engine frees its buffers after main has returned.
auto &cards = *new std::vector<Card>(read_cards());
auto &blocks = *new std::map<const char *, Block>;
size_t pinned = 0;
size_t peak_pinned = 0;
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

template <class Target, class Value> cudaError_t answer(Target *target, Value value) {
    *target = value;
    return cudaSuccess;
}

template <class Target, class Value> CUresult driver_answer(Target *target, Value value) {
    *target = value;
    return CUDA_SUCCESS;
}

// From the table of compute capabilities in the CUDA Programming Guide.
size_t shared_per_multiprocessor(const Card &card) {
    static const std::map<int, size_t> kib_from = {{0, 64},    {610, 96},  {750, 64},  {800, 164},
                                                   {860, 100}, {870, 164}, {890, 100}, {900, 228}, {1200, 100}};
    return std::prev(kib_from.upper_bound(card.capability))->second * KIB;
}

size_t shared_per_block(const Card &card) {
    if (card.capability < 700) {
        return 48 * KIB;
    }
    const size_t reserved = card.capability >= 800 ? KIB : 0;
    return shared_per_multiprocessor(card) - reserved;
}

void write_report() {
    const char *path = getenv("NULLCUDA_REPORT");
    if (!path) {
        return;
    }
    std::ofstream report(path);
    report << "{\"pinned\": " << peak_pinned << ", \"cards\": [";
    const char *separator = "";
    for (const Card &card : cards) {
        report << separator << "{\"peak\": " << card.peak << ", \"pool\": " << card.peak_pool << "}";
        separator = ", ";
    }
    report << "]}\n";
}

// A card's memory cannot be read or written, so host code that touched it would crash, as it really would.
void *reserve(size_t size, int owner) {
    const int access = owner == HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
    void *start = mmap(nullptr, size + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        perror("nullcuda: mmap");
        abort();
    }
    blocks[static_cast<char *>(start)] = {size, owner};
    return start;
}

Block release(void *start) {
    const Block block = blocks.extract(static_cast<char *>(start)).mapped();
    munmap(start, block.size + 1);
    return block;
}

int owner_of(const void *address) {
    const auto next = blocks.upper_bound(static_cast<const char *>(address));
    if (next == blocks.begin()) {
        return HOST;
    }
    const auto &[start, block] = *std::prev(next);
    return address < start + block.size ? block.owner : HOST;
}

// Adds to the card's buffers or to its pool, and returns whether there was room.
bool take(Card &card, size_t Card::*account, size_t size) {
    if (card.buffers + card.pool + size > card.capacity && !getenv("NULLCUDA_OVERDRAW")) {
        return false;
    }
    card.*account += size;
    card.peak = std::max(card.peak, card.buffers + card.pool);
    card.peak_pool = std::max(card.peak_pool, card.pool);
    write_report();
    return true;
}

}  // namespace

#define DOES_NOTHING(name, ...) \
    cudaError_t name(__VA_ARGS__) { return cudaSuccess; }

// Devices.

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    const Card &card = cards.at(device);
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "%s", card.name.c_str());
    properties->major = card.capability / 100;
    properties->minor = card.capability % 100 / 10;
    properties->totalGlobalMem = card.capacity;
    properties->multiProcessorCount = card.multiprocessors;
    properties->warpSize = 32;
    properties->pciBusID = device + 1;
    properties->sharedMemPerBlock = 48 * KIB;
    properties->sharedMemPerBlockOptin = shared_per_block(card);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    snprintf(text, size, "0000:%02x:00.0", device + 1);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaSetDevice(int device) { return answer(&current, device); }
cudaError_t cudaGetDevice(int *device) { return answer(device, current); }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, cards.size()); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, true); }
CUresult cuDeviceGet(CUdevice *device, int number) { return driver_answer(device, number); }
// The engine asks only for cooperative launches and for virtual memory.
cudaError_t cudaDeviceGetAttribute(int *has, cudaDeviceAttr, int) { return answer(has, true); }
CUresult cuDeviceGetAttribute(int *has, CUdevice_attribute, CUdevice) { return driver_answer(has, true); }
DOES_NOTHING(cudaDeviceEnablePeerAccess, int, unsigned)
DOES_NOTHING(cudaSetDeviceFlags, unsigned)

// Buffers.

cudaError_t cudaMalloc(void **start, size_t size) {
    if (size > MIB) {  // the driver hands out whole pages
        size = (size + PAGE - 1) / PAGE * PAGE;
    }
    if (!take(cards.at(current), &Card::buffers, size)) {
        last_error = cudaErrorMemoryAllocation;
        return last_error;
    }
    return answer(start, reserve(size, current));
}

cudaError_t cudaFree(void *start) {
    if (start) {
        const Block block = release(start);
        cards.at(block.owner).buffers -= block.size;
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    const Card &card = cards.at(current);
    *total = card.capacity;
    *free = card.capacity - std::min(card.capacity, card.buffers + card.pool);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **start, size_t size) {
    pinned += size;
    peak_pinned = std::max(peak_pinned, pinned);
    write_report();
    return answer(start, reserve(size, HOST));
}

cudaError_t cudaFreeHost(void *start) {
    if (start) {
        pinned -= release(start).size;
    }
    return cudaSuccess;
}

cudaError_t cudaMallocManaged(void **start, size_t size, unsigned) { return cudaMalloc(start, size); }
cudaError_t cudaHostAlloc(void **start, size_t size, unsigned) { return cudaMallocHost(start, size); }
cudaError_t cudaHostGetDevicePointer(void **mapped, void *start, unsigned) { return answer(mapped, start); }
DOES_NOTHING(cudaHostRegister, void *, size_t, unsigned)
DOES_NOTHING(cudaHostUnregister, void *)

// The scratch pool: the engine reserves a range of addresses, and maps pages to it as it needs them.

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t, CUdeviceptr, unsigned long long) {
    return driver_answer(start, reinterpret_cast<CUdeviceptr>(reserve(size, current)));
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
    release(reinterpret_cast<void *>(start));
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *, size_t size, const CUmemAllocationProp *where, unsigned long long) {
    return take(cards.at(where->location.id), &Card::pool, size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    cards.at(owner_of(reinterpret_cast<void *>(start))).pool -= size;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    return driver_answer(size, PAGE);
}

CUresult cuGetErrorString(CUresult, const char **text) { return driver_answer(text, "out of memory"); }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) { return CUDA_SUCCESS; }

// Copies. Only those to the host have any effect.

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t) {
    if (owner_of(to) == HOST && owner_of(from) != HOST) {
        nullcuda_invent(to, from, size);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
    if (owner_of(to) != HOST) {
        return cudaSuccess;
    }
    for (size_t row = 0; row < height; row++) {
        void *target = static_cast<char *>(to) + row * to_pitch;
        cudaMemcpyAsync(target, static_cast<const char *>(from) + row * from_pitch, width, kind, stream);
    }
    return cudaSuccess;
}

DOES_NOTHING(cudaMemcpyPeerAsync, void *, int, const void *, int, size_t, cudaStream_t)
DOES_NOTHING(cudaMemset, void *, int, size_t)
DOES_NOTHING(cudaMemsetAsync, void *, int, size_t, cudaStream_t)

// Streams, events and graphs. A handle only has to differ from null, and from CUDA's default streams.

template <class Handle> static cudaError_t new_handle(Handle *handle) {
    return answer(handle, reinterpret_cast<Handle>(256));
}

static thread_local cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    capture = cudaStreamCaptureStatusNone;
    return new_handle(graph);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    return answer(&capture, cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) { return answer(status, capture); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return new_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return new_handle(event); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *graph, cudaGraph_t, unsigned long long) { return new_handle(graph); }
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return answer(count, 0); }
DOES_NOTHING(cudaDeviceSynchronize, void)
DOES_NOTHING(cudaEventDestroy, cudaEvent_t)
DOES_NOTHING(cudaEventRecord, cudaEvent_t, cudaStream_t)
DOES_NOTHING(cudaEventSynchronize, cudaEvent_t)
DOES_NOTHING(cudaGraphDestroy, cudaGraph_t)
DOES_NOTHING(cudaGraphExecDestroy, cudaGraphExec_t)
DOES_NOTHING(cudaGraphExecUpdate, cudaGraphExec_t, cudaGraph_t, cudaGraphExecUpdateResultInfo *)
DOES_NOTHING(cudaGraphKernelNodeGetAttribute, cudaGraphNode_t, cudaKernelNodeAttrID, cudaKernelNodeAttrValue *)
DOES_NOTHING(cudaGraphLaunch, cudaGraphExec_t, cudaStream_t)
DOES_NOTHING(cudaGraphNodeGetType, cudaGraphNode_t, cudaGraphNodeType *)
DOES_NOTHING(cudaStreamDestroy, cudaStream_t)
DOES_NOTHING(cudaStreamSynchronize, cudaStream_t)
DOES_NOTHING(cudaStreamWaitEvent, cudaStream_t, cudaEvent_t, unsigned)

// Kernels. A shape that a real card would reject is rejected.

void nullcuda_launch(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t) {
    const size_t threads = size_t(block.x) * block.y * block.z;
    const bool grid_fits = grid.x && grid.y && grid.z && grid.x <= INT_MAX && grid.y <= 65535 && grid.z <= 65535;
    const bool block_fits = threads && threads <= 1024 && block.z <= 64;
    if (!grid_fits || !block_fits || shared_bytes > shared_per_block(cards.at(current))) {
        fprintf(stderr, "nullcuda: grid %u,%u,%u, %zu threads, %zu shared bytes\n", grid.x, grid.y, grid.z, threads,
                shared_bytes);
        last_error = cudaErrorInvalidConfiguration;
    }
}

cudaError_t cudaLaunchCooperativeKernel(const void *, dim3 grid, dim3 block, void **, size_t shared_bytes, cudaStream_t) {
    nullcuda_launch(grid, block, shared_bytes);
    return last_error;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) {
    nullcuda_launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
    return last_error;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->ptxVersion = cards.at(current).capability / 10;
    return cudaSuccess;
}

DOES_NOTHING(cudaFuncSetAttribute, const void *, cudaFuncAttribute, int)

// Only attention asks how many blocks fit on a multiprocessor, and the answer depends on the device code. For the
// tile kernel on Pascal, nvcc 12.9 reports 94 to 128 registers with 256 threads. For the others 128 is a guess.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *, int threads,
                                                                   size_t shared_bytes, unsigned) {
    constexpr size_t registers_per_thread = 128;
    constexpr size_t registers = 65536;
    const size_t by_registers = registers / (registers_per_thread * threads);
    const size_t by_shared_memory = shared_per_multiprocessor(cards.at(current)) / std::max(shared_bytes, KIB);
    return answer(count, std::max<size_t>(1, std::min(by_registers, by_shared_memory)));
}
