"""The size of the KV cache and of recurrent state, on the device and when saved to RAM."""

from fit.launch import CELL_STEP, Settings
from fit.llamacpp.limits import GPU_ALIGNMENT
from fit.units import round_up
from gguf_tools.model import Layer, Model
from gguf_tools.types import type_named

VALUE_ROTATION = 64
_ROW_PADDING = 640  # at most 512 more elements at the end of a quantized tensor, aligned (ggml-cuda.cu)


def cells(layer: Layer, settings: Settings) -> int:
    """Return the tokens that one stream of this block's cache has room for (llama-kv-cache-iswa.cpp)."""
    if not layer.window or settings.swa_full:
        return settings.n_ctx_seq
    windows = settings.n_parallel if settings.unified_cache else 1
    return round_up(min(settings.n_ctx_seq, layer.window * windows + settings.ubatch_tokens), CELL_STEP)


def token_bytes(layer: Layer, settings: Settings, value_width: int = 0) -> int:
    """Return what one token adds to this block's cache."""
    if not layer.kv_heads or not layer.owns_cache:
        return 0
    keys = type_named(settings.cache_k).row_bytes(layer.kv_heads * layer.key_size)
    values = type_named(settings.cache_v).row_bytes(value_width or layer.kv_heads * layer.value_size)
    return keys if layer.mla else keys + values


def cache_by_layer(model: Model, settings: Settings, *, mtp: bool = False) -> list[int]:
    """Return each block's cache bytes: in the main context, or in the MTP context, which has only NextN blocks."""
    # Without flash attention V is stored transposed, and as wide as the widest block's (llama-kv-cache.cpp).
    widest = max((layer.kv_heads * layer.value_size for layer in model.layers), default=0)
    value_width = widest if settings.flash_attention is False else 0
    state_rows = settings.n_parallel * (1 + settings.rollback_tokens)
    return [
        token_bytes(layer, settings, value_width) * cells(layer, settings) * settings.streams
        + quantized_extras(layer, settings)
        + round_up(layer.state_bytes * state_rows, 2 * GPU_ALIGNMENT)
        if layer.nextn == mtp
        else 0
        for layer in model.layers
    ]


def key_rotation(layer: Layer) -> int:
    return layer.key_size & -layer.key_size  # the largest power of two that divides it


def quantized_extras(layer: Layer, settings: Settings) -> int:
    """A quantized cache is stored rotated, by F32 matrices that each block keeps (llama-kv-cache.cpp)."""
    sides = [key_rotation(layer)] * type_named(settings.cache_k).quantized
    sides += [VALUE_ROTATION] * (type_named(settings.cache_v).quantized and bool(layer.kv_heads) and not layer.mla)
    return sum(4 * side * side + _ROW_PADDING for side in sides if side)


def state_bytes(model: Model, settings: Settings, tokens: int) -> int:
    """Return the size of one conversation of this length, saved to RAM."""
    return sum(_saved_bytes(layer, settings, tokens) for layer in model.layers)


def checkpoint_bytes(model: Model, settings: Settings) -> int:
    """Return the size of the state that cannot be rewound: recurrent state and sliding windows."""
    fixed = (layer for layer in model.layers if layer.state_bytes or (layer.window and not settings.swa_full))
    return sum(_saved_bytes(layer, settings, settings.n_ctx_seq) for layer in fixed)


def _saved_bytes(layer: Layer, settings: Settings, tokens: int) -> int:
    if layer.nextn:
        return 0
    if layer.window and not settings.swa_full:  # cells that have left the window are not written (state_write)
        tokens = min(tokens, round_up(layer.window + 1, CELL_STEP))
    return token_bytes(layer, settings) * min(tokens, settings.n_ctx_seq) + layer.state_bytes
