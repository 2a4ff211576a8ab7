"""A model cut into what the search moves: layers, which carry their cache, and single feed-forward tensors."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from fit.experts.cache import expert_banks
from fit.memory.roles import step_of
from fit.memory.weights import gpu_bytes, loaded_tensors
from fit.memory.widths import widths
from fit.placement import layer_of
from gguf_tools.model import Model, Role, Tensor

_MOVABLE = re.compile(r"blk\.\d+\.(?P<matrix>ffn_(?:gate_up|gate|up|down)(?P<experts>_exps|_chexps|))\.\w+", re.ASCII)

Matrix = tuple[Tensor, ...]  # the weight, with its bias and scales


@dataclass(frozen=True)
class FfnGroup:
    """One block's gate, up and down, in graph order. Each change of device along it is a graph split."""

    layer: int
    matrices: tuple[Matrix, ...]
    shape: int  # its place in `MovableTensors.shapes`


@dataclass(frozen=True)
class FfnShape:
    """What some groups have in common, so that it does not matter which of them goes where."""

    matrices: tuple[Matrix, ...]  # of the first such group
    sizes: tuple[int, ...]
    widths: tuple[int, ...]  # of each matrix's step in the graph
    banks: tuple[Tensor, ...]  # what the expert cache would serve
    stays_in_ram: bool  # by --n-cpu-moe
    is_last: bool  # the last block's, which the engine computes only for the tokens that get logits
    before_layer: tuple[int, ...]  # how many such groups there are before each layer

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def count_in(self, layers: range) -> int:
        return self.before_layer[layers.stop] - self.before_layer[layers.start]


class FfnPlacement(NamedTuple):
    """Where the matrices of one group are."""

    shape: int
    home: str  # the device of its layer
    devices: tuple[str, ...]  # of each matrix


@dataclass(frozen=True, eq=False)
class MovableTensors:
    """A layer is a block or, last, the output, as for `-ngl`."""

    fixed: tuple[tuple[Tensor, ...], ...]  # by layer: the tensors that stay with it
    fixed_widths: tuple[int, ...]  # by layer: the widest feed-forward step among those
    input_bytes: int  # the embeddings, which are always in RAM
    groups: tuple[FfnGroup, ...]
    shapes: tuple[FfnShape, ...]

    @property
    def all_layers(self) -> range:
        return range(len(self.fixed))

    @cached_property
    def fixed_bytes(self) -> tuple[int, ...]:
        return tuple(sum(map(gpu_bytes, tensors)) for tensors in self.fixed)

    @cached_property
    def ffn_bytes(self) -> int:
        return sum(shape.size * shape.count_in(self.all_layers) for shape in self.shapes)

    @property
    def size(self) -> int:
        """The bytes of all weights but the embeddings."""
        return sum(self.fixed_bytes) + self.ffn_bytes

    @cached_property
    def first_alike(self) -> tuple[int, ...]:
        """By layer: the first layer whose fixed tensors have the same types and shapes."""
        first: dict[Hashable, int] = {}
        return tuple(first.setdefault(signature(tensors), layer) for layer, tensors in enumerate(self.fixed))


def signature(tensors: tuple[Tensor, ...]) -> Hashable:
    """Return what is the same for tensors of the same size and speed."""
    return tuple((tensor.role, tensor.type.id, tensor.shape) for tensor in tensors)


@lru_cache(maxsize=16)
def movable_tensors(model: Model, *, mtp: bool, cpu_moe: int) -> MovableTensors:
    """Return the tensors that the engine loads, sorted into those that stay with a layer and those that can move."""
    n_layers = len(model.layers) + 1
    fixed: list[list[Tensor]] = [[] for _ in range(n_layers)]
    input_bytes = 0
    found: dict[tuple[int, str], dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for tensor, size in loaded_tensors(model, mtp=mtp):
        layer = layer_of(tensor, n_layers)
        match = _MOVABLE.fullmatch(tensor.name)
        if tensor.role is Role.EMBEDDING:
            input_bytes += size
        elif match and layer < len(model.layers):
            found[layer, match["experts"]][match["matrix"]].append(tensor)
        else:
            fixed[layer].append(tensor)

    groups = []
    numbers: dict[Hashable, int] = {}
    for (layer, _), by_name in sorted(found.items()):
        matrices = tuple(sorted(map(tuple, by_name.values()), key=lambda matrix: step_of(matrix[0])))
        key = (
            _stays_in_ram(matrices, layer, cpu_moe),
            layer == _last_block(model),
            model.layers[layer].nextn,
            *map(signature, matrices),
        )
        groups.append(FfnGroup(layer, matrices, numbers.setdefault(key, len(numbers))))

    shapes = [_shape(model, [group for group in groups if group.shape == n], cpu_moe) for n in numbers.values()]
    fixed_widths = [_widest(model, tuple(tensors)) for tensors in fixed]
    return MovableTensors(tuple(map(tuple, fixed)), tuple(fixed_widths), input_bytes, tuple(groups), tuple(shapes))


def _shape(model: Model, groups: list[FfnGroup], cpu_moe: int) -> FfnShape:
    in_layer = [0] * (len(model.layers) + 1)
    for group in groups:
        in_layer[group.layer] += 1
    first = groups[0]
    banks = expert_banks(model).get(first.layer, ())
    own_banks = any(bank in matrix for bank in banks for matrix in first.matrices)
    return FfnShape(
        matrices=first.matrices,
        sizes=tuple(sum(map(gpu_bytes, matrix)) for matrix in first.matrices),
        widths=tuple(_widest(model, matrix) for matrix in first.matrices),
        banks=banks if own_banks else (),
        stays_in_ram=_stays_in_ram(first.matrices, first.layer, cpu_moe),
        is_last=first.layer == _last_block(model),
        before_layer=(0, *accumulate(in_layer)),
    )


def _stays_in_ram(matrices: tuple[Matrix, ...], layer: int, cpu_moe: int) -> bool:
    return layer < cpu_moe and "exps" in matrices[0][0].name


@lru_cache(maxsize=16)
def _last_block(model: Model) -> int:
    return max((index for index, layer in enumerate(model.layers) if not layer.nextn), default=0)


def _widest(model: Model, tensors: tuple[Tensor, ...]) -> int:
    steps = widths(model).feed_forward
    return max((steps.get(tensor.name, 0) for tensor in tensors), default=0)
