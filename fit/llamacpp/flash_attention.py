"""Whether a model can use flash attention and a cache type (llama-context.cpp, llama_init_from_model)."""

from fit.launch import Settings
from fit.llamacpp.limits import CACHE_TYPES, heads_supported
from gguf_tools.model import Model
from gguf_tools.types import type_named


def has_flash_attention(model: Model) -> bool:
    attending = {layer for layer in model.layers if layer.kv_heads}
    supported = (heads_supported(one.key_size, one.value_size, one.heads // one.kv_heads) for one in attending)
    return model.architecture != "grok" and all(supported)


def cache_type_problem(model: Model, name: str, *, flash_attention: bool) -> str | None:
    """Return why the engine would reject this type for both K and V."""
    if name not in CACHE_TYPES:
        return f"the GPU's attention takes only {', '.join(CACHE_TYPES)}"
    kind, attending = type_named(name), [layer for layer in model.layers if layer.kv_heads]
    if name == "f8_e4m3" and any(layer.mla for layer in attending):
        return "MLA models have no FP8 cache"
    if kind.quantized and not flash_attention:
        return "a quantized cache needs flash attention, which this model's heads cannot use on a GPU"
    if any(layer.key_size % kind.block_elements or layer.value_size % kind.block_elements for layer in attending):
        return f"its blocks of {kind.block_elements} do not divide this model's heads"
    return None


def may_quantize_cache(model: Model, settings: Settings) -> bool:
    """Return whether a q8_0 cache would be smaller than the settings' own, and the engine takes one."""
    if settings.cache_k not in ("f32", "f16", "bf16") or settings.embeddings:
        return False
    return not cache_type_problem(model, "q8_0", flash_attention=bool(settings.flash_attention))
