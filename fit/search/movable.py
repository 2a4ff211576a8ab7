"""A model cut into what the search moves: slots, which carry their cache, and single feed-forward tensors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from fit.memory.roles import step_of
from fit.memory.weights import loaded_tensors
from fit.placement import layer_of
from gguf_tools.model import Model, Role, Tensor

_MOVABLE = re.compile(r"blk\.\d+\.(ffn_(?:gate_up|gate|up|down)(_exps|_chexps|))\.\w+", re.ASCII)

Part = tuple[Tensor, ...]  # a matrix, with its bias and scales


@dataclass(frozen=True)
class Chain:
    """One block's gate, up and down, in graph order. Each change of device along it is a graph split."""

    layer: int
    parts: tuple[Part, ...]
    kind: int  # chains of a kind are alike in size and speed


@dataclass(frozen=True)
class Kind:
    parts: tuple[Part, ...]
    sizes: tuple[int, ...]
    stays_in_ram: bool
    running_count: tuple[int, ...]  # how many there are before each slot


@dataclass(frozen=True)
class Stock:
    fixed: tuple[tuple[Tensor, ...], ...]  # by slot: the tensors that stay with it
    fixed_bytes: tuple[int, ...]
    input_bytes: int
    chains: tuple[Chain, ...]
    kinds: tuple[Kind, ...]

    @property
    def movable_bytes(self) -> int:
        return sum(sum(kind.sizes) * kind.running_count[-1] for kind in self.kinds)


def shape_of(tensors: tuple[Tensor, ...]) -> tuple[object, ...]:
    return tuple((tensor.role, tensor.type.id, tensor.shape) for tensor in tensors)


@lru_cache(maxsize=16)
def stock_of(model: Model, *, mtp: bool, cpu_moe: int) -> Stock:
    slots = len(model.layers) + 1
    fixed: list[list[Tensor]] = [[] for _ in range(slots)]
    fixed_bytes, input_bytes = [0] * slots, 0
    sizes: dict[str, int] = {}
    found: dict[tuple[int, str], dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for tensor, size in loaded_tensors(model, mtp=mtp):
        slot = layer_of(tensor, slots)
        if tensor.role is Role.EMBEDDING:
            input_bytes += size
        elif (match := _MOVABLE.fullmatch(tensor.name)) and slot < slots - 1:
            found[slot, match[2]][match[1]].append(tensor)
            sizes[tensor.name] = size
        else:
            fixed[slot].append(tensor)
            fixed_bytes[slot] += size

    chains, numbers = [], dict[tuple[object, ...], int]()
    for (layer, routed), stems in sorted(found.items()):
        parts = tuple(sorted(map(tuple, stems.values()), key=lambda part: step_of(part[0])))
        key = (bool(routed) and layer < cpu_moe, *map(shape_of, parts))
        chains.append(Chain(layer, parts, numbers.setdefault(key, len(numbers))))
    kinds = tuple(_kind([c for c in chains if c.kind == n], sizes, slots, bool(key[0])) for key, n in numbers.items())
    return Stock(tuple(map(tuple, fixed)), tuple(fixed_bytes), input_bytes, tuple(chains), kinds)


def _kind(chains: list[Chain], sizes: dict[str, int], slots: int, stays_in_ram: bool) -> Kind:
    per_slot = [0] * slots
    for chain in chains:
        per_slot[chain.layer] += 1
    parts = chains[0].parts
    part_sizes = tuple(sum(sizes[tensor.name] for tensor in part) for part in parts)
    return Kind(parts, part_sizes, stays_in_ram, (0, *accumulate(per_slot)))
