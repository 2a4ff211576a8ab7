"""How the CUDA backend sizes tensors and which work it accepts (ggml-cuda.cu, fattn.cu)."""

import ctypes
import itertools

from fit.llamacpp.limits import GPU_ALIGNMENT, OFFLOAD_MIN_BATCH, PLAIN_HEADS, ROW_PADDING, heads_supported
from runtime.engine.dryrun.abi import Tensor

_VECTOR_KERNEL_TOKENS = 2  # up to here attention reads a quantized cache directly

_LAST_OP = "GLU"
_F16, _TYPE_COUNT = 1, 44
_NO_MATMUL_TYPES = frozenset({34, 35})  # TQ1_0, TQ2_0
_CACHE_TYPES = frozenset({0, 1, 2, 3, 6, 7, 8, 30, 43})  # ggml_cuda_fattn_kv_type_supported

_at = Tensor.from_address


class CudaRules:
    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library
        self._quantized = {kind for kind in range(_TYPE_COUNT) if library.ggml_is_quantized(kind)}
        names = (library.ggml_op_name(op).decode() for op in itertools.count())
        before_last = itertools.takewhile(_LAST_OP.__ne__, names)
        self.ops = ops = {name: op for op, name in enumerate([*before_last, _LAST_OP])}
        self.attention = ops["FLASH_ATTN_EXT"]
        self._get_rows, self._matmul, self._matmul_id = ops["GET_ROWS"], ops["MUL_MAT"], ops["MUL_MAT_ID"]
        self._rope = ops["ROPE"]

    def allocation(self, address: int) -> int:
        tensor = _at(address)
        size: int = self._library.ggml_nbytes(address)
        if tensor.op == self.attention and _at(tensor.src[0]).ne[1] > _VECTOR_KERNEL_TOKENS:
            for source in self._converted_to_f16(tensor):
                size += -size % GPU_ALIGNMENT + 2 * self._library.ggml_nelements(source)
        if tensor.type in self._quantized:
            size += self._library.ggml_row_size(tensor.type, -tensor.ne[0] % ROW_PADDING)
        return size

    @staticmethod
    def _converted_to_f16(attention: Tensor) -> list[int]:
        key_address, value_address = attention.src[1:3]
        key, value = _at(key_address), _at(value_address)
        same_view = (value.view_src, value.view_offs) == (key.view_src, key.view_offs)
        shared = value.view_src and (value.view_src == key_address or same_view)
        sources = [key_address] if shared else [key_address, value_address]
        return [source for source in sources if _at(source).type != _F16]

    def wants_offload(self, address: int) -> bool:
        tensor = _at(address)
        if tensor.op == self._get_rows:
            return False
        if tensor.op == self._matmul:
            return bool(tensor.ne[1] >= OFFLOAD_MIN_BATCH)
        batch = tensor.ne[2] if tensor.op in (self._matmul_id, self._rope) else self._library.ggml_nrows(address)
        return bool(batch >= OFFLOAD_MIN_BATCH)

    def has_matmul_for(self, tensor: Tensor) -> bool:
        return tensor.op not in (self._matmul, self._matmul_id) or _at(tensor.src[0]).type not in _NO_MATMUL_TYPES

    @staticmethod
    def has_attention_for(tensor: Tensor) -> bool:
        query, key, value = map(_at, tensor.src[:3])
        heads = heads_supported(key.ne[0], value.ne[0], query.ne[2] // key.ne[2])
        grouping_applies = tensor.src[3] and not tensor.op_params[1]  # a mask, and no ALiBi
        return heads and (key.ne[0] in PLAIN_HEADS or bool(grouping_applies)) and {key.type, value.type} <= _CACHE_TYPES
