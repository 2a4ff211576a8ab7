"""A quick upper estimate of each device's compute buffer: for the search, the host, and models without an outline.

The engine reserves it for a full ubatch against a full cache, and reuses its space from step to step
(ggml-alloc.c). So it is what lives throughout, plus the hungriest step. The multiples below were measured
with dry runs; scripts/check_estimate.py repeats that.
"""

from collections.abc import Iterable

from fit.launch import Settings
from fit.memory.kv_cache import cells, token_bytes
from fit.memory.roles import DeviceRoles
from fit.memory.widths import widths
from fit.units import F16, F32, MIB
from gguf_tools.model import Layer, Model
from gguf_tools.types import type_named

PIPELINE_COPIES = 4  # GGML_SCHED_MAX_COPIES
_RESIDUALS = 5  # rows of the model's width that live through a block
_STORE_RESIDUALS = 2  # the same, on a card that holds no block
_EMBEDDING_RESIDUALS = 1  # what the embedding stage leaves behind
_RECURRENT_ROWS = 6  # copies of a recurrent block's widest projection
_STATE_COPIES = 4
_GAPS = 1.07  # the allocator leaves holes
_SMALL_TENSORS = MIB


def compute_bytes(model: Model, settings: Settings, outputs: int, roles: DeviceRoles) -> int:
    row = settings.ubatch_tokens * F32
    residual, masks = model.embedding_length * row, mask_bytes(roles.blocks, settings)
    lasting = masks + residual * (_RESIDUALS if roles.blocks else _STORE_RESIDUALS)
    lasting += residual * _EMBEDDING_RESIDUALS * roles.embeds
    if roles.blocks:  # Gemma's small models carry a further embedding for every block
        lasting += (
            (3 + PIPELINE_COPIES * roles.pipelined)
            * len(model.layers)
            * model.number("embedding_length_per_layer_input")
            * row
        )
    # Qwen3-VL's embeddings have a further row for each of its first blocks, in three copies.
    lasting += 3 * model.number("n_deepstack_layers") * residual * (1 + PIPELINE_COPIES * roles.pipelined)
    if roles.pipelined:
        lasting += (PIPELINE_COPIES - 1) * masks + PIPELINE_COPIES * residual * (2 + roles.embeds)

    staged_block = _staged_block(model, roles.blocks, settings) if roles.stages_blocks else 0
    mixing = max((_mixing(model, layer, settings) for layer in roles.blocks), default=0) + staged_block
    feed_forward = roles.feed_forward * row
    capped = 2 if f"{model.architecture}.final_logit_softcapping" in model.metadata else 1
    logits = capped * model.vocab_size * min(settings.ubatch_tokens, outputs) * F32 * roles.outputs
    # The holes that a staged cache leaves are of no use to weights that are larger than it.
    below = feed_forward + staged_block * (roles.staged_weights > feed_forward)
    if roles.staged_weights and widths(model).recurrent:  # here the hole that a copied cache leaves may be pinned too
        below += max((_copied_cache(layer, settings) for layer in roles.blocks if not layer.mla), default=0)
    staging = roles.staged_weights + int(_GAPS * below)
    return _SMALL_TENSORS + lasting + max(int(_GAPS * max(mixing, logits)), staging)


def mask_bytes(blocks: Iterable[Layer], settings: Settings) -> int:
    columns = sum({layer.window: cells(layer, settings) for layer in blocks if layer.kv_heads}.values())
    return columns * settings.ubatch_tokens * (F32 if settings.flash_attention is False else F16)


def _states(layer: Layer, settings: Settings) -> int:
    return layer.state_bytes * settings.n_parallel * (1 + settings.rollback_tokens)


def _staged_block(model: Model, blocks: frozenset[Layer], settings: Settings) -> int:
    caches = (
        token_bytes(one, settings) * cells(one, settings) * settings.streams + _states(one, settings) for one in blocks
    )
    # MLA's cache is staged twice, as K and as V. Else a small tensor may pin the place of one of the two.
    copies = 2.0 if any(layer.mla for layer in blocks) else 1.5
    return int(copies * max(caches, default=0)) + widths(model).mixing_bytes


def _mixing(model: Model, layer: Layer, settings: Settings) -> int:
    size = _attention(model, layer, settings) if layer.kv_heads else 0
    if layer.state_bytes:
        size += _RECURRENT_ROWS * widths(model).recurrent * settings.ubatch_tokens * F32
    return size + _STATE_COPIES * _states(layer, settings)


def _attention(model: Model, layer: Layer, settings: Settings) -> int:
    per_head = 2 * layer.key_size + layer.value_size
    quantized = type_named(settings.cache_k).quantized
    if layer.mla:  # the query before and after it is folded into the latent space, and the result
        rotary = layer.key_size - layer.value_size
        per_head = layer.key_size + layer.value_size + model.number("attention.key_length_mla") + rotary
    elif quantized:  # the query is rotated
        per_head += layer.key_size
    rows = layer.heads * per_head + 2 * layer.kv_heads * (layer.key_size + layer.value_size)
    if settings.flash_attention is False:
        rows += layer.heads * cells(layer, settings)  # the scores
    return rows * settings.ubatch_tokens * F32 + _copied_cache(layer, settings)


def _copied_cache(layer: Layer, settings: Settings) -> int:
    if settings.flash_attention is False:
        copied = layer.value_size * layer.mla  # V, transposed out of K
    else:  # CUDA's batched attention reads an F16 copy of any other cache type (fattn.cu)
        # MLA needs no copy of V, but the hole that one block's copy of K leaves is not always free for the next.
        copied = layer.key_size * (settings.cache_k != "f16") + layer.value_size * (settings.cache_v != "f16")
    return copied * layer.kv_heads * cells(layer, settings) * settings.streams * F16
