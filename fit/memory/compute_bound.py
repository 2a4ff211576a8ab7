"""A quick upper estimate of each device's compute buffer: for the search, the host, and models without an outline.

The engine reserves it for a full ubatch against a full cache, and reuses its space from step to step
(ggml-alloc.c). So it is what lives throughout, plus the hungriest step. The multiples below were measured
with dry runs; scripts/check_estimate.py repeats that.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from fit.hardware.rig import HOST
from fit.launch import Launch, Settings
from fit.llamacpp.limits import OFFLOAD_MIN_BATCH
from fit.memory.kv_cache import cells, token_bytes
from fit.memory.weights import loaded_tensors
from fit.units import F16, F32, MIB
from gguf_tools.model import Layer, Model, Role, Tensor
from gguf_tools.types import type_named

PIPELINE_COPIES = 4  # GGML_SCHED_MAX_COPIES
_RESIDUALS = 5  # rows of the model's width that live through a block
_STORE_RESIDUALS = 2  # the same, on a card that holds no block
_EMBEDDING_RESIDUALS = 1  # what the embedding stage leaves behind
_RECURRENT_ROWS = 6  # copies of a recurrent block's widest projection
_STATE_COPIES = 4
_GAPS = 1.07  # the allocator leaves holes
_SMALL_TENSORS = MIB


@dataclass(frozen=True)
class DeviceRoles:
    """What a device does in the graph."""

    blocks: frozenset[Layer] = frozenset()  # the kinds of block whose attention or recurrence it runs
    feed_forward: int = 0  # the most numbers that a token has in one of its feed-forward steps
    embeds: bool = False  # it runs the first block
    outputs: bool = False
    staged_weights: int = 0  # copies of weights in RAM that it holds at once, to compute prompts with them
    stages_blocks: bool = False  # it also computes prompts for blocks whose cache is in RAM
    pipelined: bool = False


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


@dataclass(frozen=True)
class Widths:
    """How many numbers a token has in each kind of step."""

    feed_forward: Mapping[str, int]  # by matrix: on a device that multiplies by it
    matrix_side: int  # the longest row that a matrix takes in, over all the experts that a token uses
    recurrent: int
    mixing_bytes: int  # the largest attention or recurrent matrix


@lru_cache(maxsize=32)
def widths(model: Model) -> Widths:
    feed_forward, side, recurrent, mixing = {}, 0, 0, 0
    for tensor in filter(_is_block_matrix, model.tensors):
        used = model.experts_used if tensor.role is Role.EXPERT else 1
        side = max(side, used * tensor.shape[0])
        if tensor.role in (Role.EXPERT, Role.FEED_FORWARD, Role.SHARED_EXPERT):
            down = "_down" in tensor.name
            inner = tensor.shape[0] if down else tensor.shape[1] // (2 if "gate_up" in tensor.name else 1)
            # Gate, up and their product are held together. Each expert then gives a whole row back.
            results = tensor.shape[1] if down and tensor.role is Role.EXPERT else 0
            feed_forward[tensor.name] = used * (3 * inner + results)
        elif tensor.role is Role.ROUTER:
            feed_forward[tensor.name] = 4 * model.expert_count
        else:
            mixing = max(mixing, tensor.size)
            if tensor.layer is not None and tensor.layer < len(model.layers) and model.layers[tensor.layer].state_bytes:
                recurrent = max(recurrent, *tensor.shape[:2])
    return Widths(feed_forward, side, recurrent, mixing)


def _is_block_matrix(tensor: Tensor) -> bool:
    return tensor.layer is not None and len(tensor.shape) > 1 and tensor.name.endswith(".weight")


def staged_weights(model: Model, matrices: list[Tensor], *, runs_first_block: bool) -> int:
    """Return the room needed to stage one block's feed-forward matrices, which are given in graph order.

    They take turns in one place, unless a small tensor lands behind one and so pins its hole. That happens on a
    card whose buffer has no small holes because it does not run the first block, without a gate, and now and then
    between recurrent blocks.
    """
    sizes = [tensor.size for tensor in matrices]
    if widths(model).recurrent:
        return 2 * max(sizes)
    gates = (re.sub("ffn_(gate_up|gate|up|down)", name, matrices[0].name) for name in ("ffn_gate", "ffn_gate_up"))
    take_turns = any(gate in model.by_name for gate in gates) and sizes[0] >= max(sizes[:-1], default=0)
    return max(sizes) if runs_first_block and take_turns else sum(sorted(sizes)[-2:])


def step_of(tensor: Tensor) -> int:
    """Return a feed-forward tensor's turn in the graph."""
    return next((turn for turn, word in enumerate(("_gate", "_up")) if word in tensor.name), 2)


def roles_by_device(model: Model, launch: Launch, first: str | None, *, mtp: bool = False) -> dict[str, DeviceRoles]:
    """`first` is the card that computes prompts for weights in RAM."""
    placement, settings = launch.placement, launch.settings
    offloads = settings.op_offload and settings.ubatch_tokens >= OFFLOAD_MIN_BATCH
    worker = {name: name for name in placement.devices} | {HOST: first if first and offloads else HOST}
    blocks: dict[str, set[Layer]] = defaultdict(set)
    for layer, slot in zip(model.layers, placement.layer_devices, strict=False):
        blocks[worker[slot]].add(layer)
        if not settings.offload_cache:  # attention then runs where the scheduler sees fit
            blocks[worker[HOST]].add(layer)
            blocks[HOST].add(layer)
    feed_forward: dict[str, int] = defaultdict(int)
    in_ram: dict[tuple[int | None, Role], list[Tensor]] = defaultdict(list)
    for tensor in filter(_is_block_matrix, (tensor for tensor, _ in loaded_tensors(model, mtp=mtp))):
        device = placement.device_of(tensor)
        feed_forward[worker[device]] = max(feed_forward[worker[device]], widths(model).feed_forward.get(tensor.name, 0))
        with_its_block = placement.home(tensor) == HOST and tensor.name not in widths(model).feed_forward
        if device == HOST and not with_its_block:
            in_ram[tensor.layer, tensor.role].append(tensor)

    embedder, last = worker[placement.layer_devices[0]], placement.layer_devices[-1]
    roles = {
        name: DeviceRoles(
            frozenset(blocks[name]),
            feed_forward[name],
            embeds=name in (embedder, HOST),
            outputs=name in (last, worker[last]),
            stages_blocks=name != HOST
            and (not settings.offload_cache or (name == worker[HOST] and HOST in placement.layer_devices)),
            pipelined=launch.pipelined,
        )
        for name in worker
    }
    if (prefill_gpu := worker[HOST]) != HOST and in_ram:
        chains = (sorted(matrices, key=step_of) for matrices in in_ram.values())
        staged = max(staged_weights(model, chain, runs_first_block=prefill_gpu == embedder) for chain in chains)
        roles[prefill_gpu] = replace(roles[prefill_gpu], staged_weights=staged)
    return roles
