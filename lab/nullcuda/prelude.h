// Compiled ahead of every source of the CUDA backend: the system's and the toolkit's headers, what nvcc adds by
// itself, and stand-ins for cuBLAS, CUB and NVML, whose own headers are then not needed.
#ifndef NULLCUDA_PRELUDE
#define NULLCUDA_PRELUDE
#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <cfloat>
#include <charconv>
#include <cinttypes>
#include <climits>
#include <cmath>
#include <condition_variable>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

// host_code.py looks for these three words, then removes them.
#undef __global__
#undef __device__
#undef __host__

// What nvcc adds.

#undef __launch_bounds__
#define __launch_bounds__(...)
#define __builtin_assume(condition)

template <class A, class B> constexpr std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel *, cudaFuncAttribute, int) { return cudaSuccess; }

void nullcuda_launch(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);

// cuBLAS does nothing. Its workspace is counted all the same, since the engine allocates that.

#define CUBLAS_VER_MAJOR 13
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_SUPPORTED };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasComputeType_t { CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_32F };
enum {
    CUBLAS_DEFAULT_MATH,
    CUBLAS_TF32_TENSOR_OP_MATH,
    CUBLAS_GEMM_DEFAULT,
    CUBLAS_GEMM_DEFAULT_TENSOR_OP,
    CUBLAS_DIAG_NON_UNIT,
    CUBLAS_FILL_MODE_UPPER,
    CUBLAS_SIDE_RIGHT,
    CUBLASLT_MATMUL_DESC_TRANSA,
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
};
using cublasHandle_t = void *;
using cublasLtHandle_t = void *;
using cublasLtMatmulDesc_t = void *;
using cublasLtMatmulPreference_t = void *;
using cublasLtMatrixLayout_t = void *;
struct cublasLtMatmulHeuristicResult_t {
    int algo;
    size_t workspaceSize;
};

#define CUBLAS_STUB(name) \
    template <class... Ignored> cublasStatus_t name(Ignored...) { return CUBLAS_STATUS_SUCCESS; }
CUBLAS_STUB(cublasDestroy)
CUBLAS_STUB(cublasGemmBatchedEx)
CUBLAS_STUB(cublasGemmEx)
CUBLAS_STUB(cublasGemmStridedBatchedEx)
CUBLAS_STUB(cublasLtDestroy)
CUBLAS_STUB(cublasLtMatmul)
CUBLAS_STUB(cublasLtMatmulDescCreate)
CUBLAS_STUB(cublasLtMatmulDescDestroy)
CUBLAS_STUB(cublasLtMatmulDescSetAttribute)
CUBLAS_STUB(cublasLtMatmulPreferenceCreate)
CUBLAS_STUB(cublasLtMatmulPreferenceDestroy)
CUBLAS_STUB(cublasLtMatrixLayoutCreate)
CUBLAS_STUB(cublasLtMatrixLayoutDestroy)
CUBLAS_STUB(cublasLtMatrixLayoutSetAttribute)
CUBLAS_STUB(cublasSetMathMode)
CUBLAS_STUB(cublasSetStream)
CUBLAS_STUB(cublasSetWorkspace)
CUBLAS_STUB(cublasSgemm)
CUBLAS_STUB(cublasSgemmBatched)
CUBLAS_STUB(cublasSgemmStridedBatched)
CUBLAS_STUB(cublasStrsmBatched)

inline cublasStatus_t cublasCreate(void **handle) {
    *handle = handle;  // anything but null
    return CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasLtCreate(void **handle) { return cublasCreate(handle); }
inline const char *cublasGetStatusString(cublasStatus_t) { return "cuBLAS error"; }
inline cublasStatus_t cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                                     cublasLtMatmulHeuristicResult_t *result, int *count) {
    *result = {};
    *count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

// CUB says how much scratch memory it wants when it is given none. A sort wants a second copy of its keys and
// values. The counters on top are a round figure.

#define CCCL_MAJOR_VERSION 3
#define CCCL_MINOR_VERSION 0
namespace cub {
inline cudaError_t ask_for(size_t wanted, void *scratch, size_t &bytes) {
    constexpr size_t counters = 32768;
    if (!scratch) {
        bytes = wanted + counters;
    }
    return cudaSuccess;
}
struct DeviceRadixSort {
    template <class... Ignored>
    static cudaError_t SortPairs(void *scratch, size_t &bytes, float *, float *, int *, int *, size_t n, Ignored...) {
        return ask_for(n * (sizeof(float) + sizeof(int)), scratch, bytes);
    }
    template <class... Rest> static cudaError_t SortPairsDescending(void *scratch, size_t &bytes, Rest... rest) {
        return SortPairs(scratch, bytes, rest...);
    }
};
using DeviceSegmentedRadixSort = DeviceRadixSort;
using DeviceSegmentedSort = DeviceRadixSort;
struct DeviceReduce {
    template <class... Ignored> static cudaError_t Sum(void *scratch, size_t &bytes, Ignored...) {
        return ask_for(0, scratch, bytes);
    }
};
struct DeviceScan {
    template <class... Ignored> static cudaError_t InclusiveSum(void *scratch, size_t &bytes, Ignored...) {
        return ask_for(0, scratch, bytes);
    }
};
}  // namespace cub

// The engine looks for NVML at run time, to learn a card's brand, and does without it.

enum nvmlReturn_t { NVML_SUCCESS };
enum nvmlBrandType_t { NVML_BRAND_UNKNOWN, NVML_BRAND_QUADRO, NVML_BRAND_QUADRO_RTX = 12, NVML_BRAND_NVIDIA_RTX };
using nvmlDevice_t = void *;
nvmlReturn_t nvmlInit_v2();
nvmlReturn_t nvmlShutdown();
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *, nvmlDevice_t *);
nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t, nvmlBrandType_t *);
#endif
