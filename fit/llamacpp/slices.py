"""How `-sm tensor` divides each tensor among the cards (src/llama-model.cpp, llama_meta_device_get_split_state)."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fit.placement import float32
from gguf_tools.model import Layer, Model, Tensor

_FAST_ROW = 128  # slices are whole multiples of this, for the faster kernels
_ALL_MIRRORED = ("hrm_text", "metis16")
_DEEPSEEK4 = ("deepseek4", "deepseek41")
_GLM5 = "glm5-next"

# The axis along which each tensor of a block is sliced. Any other tensor is whole on every card.
_Axes = tuple[tuple[str, int], ...]
_MIXING_AXES: _Axes = (
    (r"attn_(q|k|v|v_exps|qkv|qkv_gate|gate)\.weight", 1),
    (r"attn_(q|k|v|qkv|gate)\.bias|attn_(sinks|output)\.weight", 0),
    (r"ssm_(alpha|beta|ba|beta_alpha|conv1d)\.weight", 1),
    (r"ssm_dt\.bias|ssm_a|ssm_out\.weight", 0),
)
_DEEPSEEK4_AXES: _Axes = ((r"attn_(q_b|output_a)\.weight", 1), (r"attn_output_b\.weight", 0))
_GLM5_AXES: _Axes = ((r"(attn_q_b|ssm_[fg]_b)\.weight", 1), (r"(attn_[kv]_b|ssm_conv1d_[qkv])\.weight", 2))
_FEED_FORWARD_AXES: _Axes = (
    (r"ffn_(up|gate|gate_up)(_exps)?\.weight", 1),
    (r"ffn_(up|gate)(_exps)?\.bias|ffn_down(_exps)?\.weight", 0),
)
_SHARED_EXPERT_AXES: _Axes = ((r"ffn_(up|gate)_shexp\.weight", 1), (r"ffn_down_shexp\.weight", 0))


@dataclass(frozen=True)
class Cut:
    """A length that is divided among the cards in whole units. Tensors that are used together have the same cut."""

    length: int
    unit: int
    rotation: int  # the card that takes the first slice. The one before it takes the last, with the remainder


@dataclass(frozen=True)
class BlockCuts:
    """None: that part is whole on every card."""

    mixing: Cut | None  # the attention's or the recurrence's heads
    cache: Cut | None


@dataclass(frozen=True)
class Cuts:
    blocks: tuple[BlockCuts, ...]
    tensors: Mapping[str, tuple[Cut, int]]  # by name: the cut and the axis of each tensor that is sliced


@lru_cache(maxsize=1024)
def slice_lengths(cut: Cut, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Return each card's part of the length, for these values of `-ts`. The engine's arithmetic is float32."""
    cards = [(cut.rotation + step) % len(shares) for step in range(len(shares))]
    sums = [float32(shares[cards[0]])]
    for card in cards[1:]:
        sums.append(float32(sums[-1] + float32(shares[card])))
    lengths = [0] * len(shares)
    start = 0
    for card, so_far in zip(cards[:-1], sums, strict=False):
        end = int(float32(float32(cut.length * so_far) / sums[-1]))
        end -= end % cut.unit
        lengths[card] = end - start
        start = end
    lengths[cards[-1]] = cut.length - start
    return tuple(lengths)


def slice_shares(cut: Cut | None, shares: tuple[float, ...]) -> tuple[float, ...]:
    """Return the part of the whole that each card holds."""
    if cut is None:
        return (1.0,) * len(shares)
    return tuple(length / cut.length for length in slice_lengths(cut, shares))


def sliced(tensor: Tensor, axis: int, share: float) -> Tensor:
    """Return one card's slice of a tensor."""
    shape = list(tensor.shape)
    shape[axis] = round(shape[axis] * share)
    return replace(tensor, shape=tuple(shape), size=tensor.type.row_bytes(math.prod(shape)))


@lru_cache(maxsize=32)
def cuts_of(model: Model, cards: int) -> Cuts:
    if model.architecture in _ALL_MIRRORED:
        return Cuts((BlockCuts(None, None),) * len(model.layers), {})
    rotations = _rotations(model.layers, cards)
    blocks = tuple(_block_cuts(model, index, rotations, cards) for index in range(len(model.layers)))
    tensors = {}
    for tensor in model.tensors:
        if tensor.layer is None or tensor.layer >= len(blocks):
            cut, axis = _output_cut(model, tensor, cards)
        else:
            cut, axis = _tensor_cut(model, tensor, blocks[tensor.layer], rotations[tensor.layer])
        if cut and cut.length and axis < len(tensor.shape):
            tensors[tensor.name] = (cut, axis)
    return Cuts(blocks, tensors)


def _kind(layer: Layer) -> tuple[bool, bool]:
    return bool(layer.state_bytes), bool(layer.window)


def _rotations(layers: Sequence[Layer], cards: int) -> list[int]:
    """The remainder moves on by one card with each block of the same kind."""
    seen: Counter[tuple[bool, bool]] = Counter()
    rotations = []
    for layer in layers:
        rotations.append(seen[_kind(layer)] % cards)
        seen[_kind(layer)] += 1
    return rotations


def _cache_owner(layers: Sequence[Layer], index: int) -> int:
    """Return the block whose cache this one reads. Their heads must be on the same cards."""
    for earlier in range(index, -1, -1):
        if layers[earlier].owns_cache and _kind(layers[earlier]) == _kind(layers[index]):
            return earlier
    return index


def _first_of(model: Model, index: int | None, *stems: str) -> Tensor | None:
    found = (model.by_name.get(f"blk.{index}.{stem}.weight") for stem in stems)
    return next(filter(None, found), None)


def _block_cuts(model: Model, index: int, rotations: Sequence[int], cards: int) -> BlockCuts:
    layer = model.layers[index]
    rotation = rotations[_cache_owner(model.layers, index)]
    if model.architecture in _DEEPSEEK4:
        groups = max(1, model.number("attention.output_group_count"))
        return BlockCuts(Cut(groups, 1, rotation), None)
    output = _first_of(model, index, "attn_output", "ssm_out")
    if output is None or not output.elements:
        return BlockCuts(None, None)
    if layer.state_bytes:
        cut = _recurrent_cut(model, output, rotation)
        return BlockCuts(cut, cut)
    if model.architecture == _GLM5:
        head = max(1, model.number("attention.value_length_mla"))
        heads = math.lcm(math.lcm(head, output.type.block_elements) // head, 2)
        return BlockCuts(Cut(output.shape[0], heads * head, rotation), None)
    if not (layer.key_size and layer.value_size and 0 < layer.kv_heads <= layer.heads):
        return BlockCuts(None, None)
    cut = Cut(output.shape[0], _heads_in_unit(layer, output, cards) * layer.value_size, rotation)
    return BlockCuts(cut, cut)


def _heads_in_unit(layer: Layer, output: Tensor, cards: int) -> int:
    """A unit is one KV head's queries, in whole blocks of the output matrix's type."""
    queries = layer.heads // layer.kv_heads * layer.key_size
    step = output.type.block_elements
    while step < _FAST_ROW and step * cards < queries:
        step *= 2
    return math.lcm(queries, step) // layer.key_size


def _recurrent_cut(model: Model, output: Tensor, rotation: int) -> Cut:
    """Qwen's value heads follow their key heads, so it is the keys that are divided."""
    head = model.number("kda.head_dim") or model.number("ssm.state_size") or 1
    keys = model.number("ssm.group_count") * model.number("ssm.state_size")
    return Cut(keys or output.shape[0], math.lcm(output.type.block_elements, _FAST_ROW, head), rotation)


def _output_cut(model: Model, tensor: Tensor, cards: int) -> tuple[Cut | None, int]:
    """A tied output keeps the name of the embeddings, so it is whole on every card."""
    if tensor.name not in ("output.weight", "output.bias") or model.architecture in _DEEPSEEK4 or not tensor.shape:
        return None, 0
    blocks = sum(1 for layer in model.layers if not layer.nextn)
    return Cut(tensor.shape[-1], 1, blocks % cards), len(tensor.shape) - 1


def _tensor_cut(model: Model, tensor: Tensor, block: BlockCuts, rotation: int) -> tuple[Cut | None, int]:
    stem = tensor.name.split(".", 2)[2]
    if (axis := _axis(stem, _mixing_axes(model.architecture))) is not None:
        return block.mixing, axis
    if stem in ("attn_q_norm.weight", "attn_k_norm.weight") and math.prod(tensor.shape[1:]) > 1:
        return block.mixing, 1
    if (axis := _axis(stem, _FEED_FORWARD_AXES)) is not None:
        # Where a block has both, its experts take their unit from the dense matrix.
        typed = _first_of(model, tensor.layer, "ffn_down", "ffn_down_exps")
        down = _first_of(model, tensor.layer, "ffn_down_exps" if "_exps" in stem else "ffn_down")
        return _feed_forward_cut(down, typed, rotation), axis
    if model.architecture in (*_DEEPSEEK4, _GLM5) and (axis := _axis(stem, _SHARED_EXPERT_AXES)) is not None:
        down = _first_of(model, tensor.layer, "ffn_down_shexp")
        return _feed_forward_cut(down, down, rotation), axis
    return None, 0


def _feed_forward_cut(down: Tensor | None, typed: Tensor | None, rotation: int) -> Cut | None:
    if down is None or typed is None or not down.shape:
        return None
    return Cut(down.shape[0], math.lcm(typed.type.block_elements, _FAST_ROW), rotation)


def _mixing_axes(architecture: str) -> _Axes:
    if architecture in _DEEPSEEK4:
        return _DEEPSEEK4_AXES + _MIXING_AXES
    if architecture == _GLM5:
        return _GLM5_AXES + _MIXING_AXES
    return _MIXING_AXES


@lru_cache(maxsize=1024)
def _axis(stem: str, axes: _Axes) -> int | None:
    return next((axis for pattern, axis in axes if re.fullmatch(pattern, stem)), None)
