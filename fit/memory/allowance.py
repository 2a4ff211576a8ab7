"""What each GPU needs beyond the engine's count: kernels, CUDA graphs, cuBLAS, the scratch pool and fusion."""

from functools import lru_cache

from fit.hardware.rig import Family, Gpu
from fit.job import Job
from fit.launch import Settings
from fit.memory.roles import DeviceRoles
from fit.memory.widths import widths
from fit.units import F32, MIB, round_up
from gguf_tools.model import Model, Role

# Measured beyond the count, with the idle context taken off: 143 MiB on P100s at ubatch 256 and 254 MiB on an
# RTX 4090 (llama.cpp's tools/fit-params/README.md); 543 to 578 MiB on P40s at ubatch 512, most of it scratch
# (llama.cpp discussion 19248). A compute buffer was also seen to grow by 56 MiB while running.
_KERNELS = 320 * MIB
# One desktop's use of its card moved between 490 MiB and 1.2 GB.
_DISPLAY = 768 * MIB
# Virtual cards size as CUDA does. Other backends, and other builds than the one that counts, may differ.
_OTHER_BACKEND = 256 * MIB
_CONVERSION_PIECE = 512 * MIB  # ggml-cuda.cu, ggml_cuda_mul_mat_cublas
# Without tensor cores attention runs the tile kernel, which keeps several partial results in the pool
# (fattn-common.cuh, launch_fattn). Three fits the P40 run above.
_TILE_PARTIALS = 3
_PASCAL = (Family.PASCAL, Family.PASCAL_FP16)
# These have no integer kernels for large batches, so cuBLAS gets a converted copy of the weights (mmq.cu).
_DEQUANTIZING = (Family.PASCAL_FP16, Family.VOLTA, Family.AMD, Family.OTHER)


def own_allowance(
    job: Job, settings: Settings, gpu: Gpu, roles: DeviceRoles, pinned_bytes: int, fusion: int | None = None
) -> int:
    """`fusion` is what the engine counted for this card's fused kernels, if it was asked."""
    differs = not gpu.name.startswith("CUDA") or job.engine.is_older
    size = _KERNELS + _scratch(job.model, settings, gpu.card.family) + _DISPLAY * gpu.display + _OTHER_BACKEND * differs
    return round_up(size + (_usual_fusion(job.model, settings) if fusion is None else fusion), MIB)


def _usual_fusion(model: Model, settings: Settings) -> int:
    """The kernel that weights and sums the experts' results cannot overwrite them (runtime/engine/dryrun/fusion.py)."""
    return max(1, model.experts_used) * model.embedding_length * settings.ubatch_tokens * F32


def _scratch(model: Model, settings: Settings, family: Family) -> int:
    attention = max((layer.heads * layer.value_size for layer in model.layers), default=0)
    row = widths(model).matrix_side + attention * (_TILE_PARTIALS if family in _PASCAL else 1)
    return row * settings.ubatch_tokens * F32 + _converted_weights(model, family)


@lru_cache(maxsize=128)
def _converted_weights(model: Model, family: Family) -> int:
    """Return the largest copy of a matrix that this kind of card makes for cuBLAS."""
    element_bytes = 4 if family is Family.PASCAL else 2  # 6.1 computes in F32
    largest = 0
    for tensor in model.tensors:
        if tensor.layer is None or len(tensor.shape) < 2:
            continue
        size = tensor.shape[0] * tensor.shape[1] * element_bytes  # experts are converted one at a time
        if tensor.type.name == "IQ1_M" or (
            tensor.type.quantized and family in _DEQUANTIZING and tensor.role is not Role.EXPERT
        ):
            largest = max(largest, size)
        elif tensor.type.name == "BF16" and family in (*_DEQUANTIZING, Family.PASCAL, Family.TURING):
            largest = max(largest, min(size * 4 // element_bytes, _CONVERSION_PIECE))
        elif tensor.type.name == "F16" and family is Family.PASCAL:
            largest = max(largest, min(size, _CONVERSION_PIECE))
    return largest
