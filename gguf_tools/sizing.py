"""The type and size of each tensor in one file, also for types that only a fork or a newer build knows."""

import itertools
import math
from collections.abc import Mapping, Sequence

from gguf_tools.header import Header, TensorInfo, damaged, padded
from gguf_tools.model import Tensor, TensorType
from gguf_tools.roles import classify
from gguf_tools.types import IK_TYPES, known_types

_FIRST_CONTESTED_ID = 36  # from here on, forks have given an id to another type than llama.cpp did
_LARGEST_ROW_HEADER = 8  # bytes; ik_llama.cpp's are 2 or 4
_WIDEST_ELEMENT = 16  # bytes

Gaps = Mapping[int, int]  # from each tensor's offset to the next one's. The file's last tensor has none


def sized_tensors(name: str, header: Header, file_size: int | None) -> tuple[Tensor, ...]:
    """Return the file's tensors. A type that no table explains is sized by the distance to the next tensor."""
    offsets = sorted({info.offset for info in header.tensor_infos})
    gaps = {start: end - start for start, end in itertools.pairwise(offsets)}
    by_type: dict[int, list[TensorInfo]] = {}
    for info in header.tensor_infos:
        by_type.setdefault(info.type_id, []).append(info)
    listed = {type_id: _listed_type(infos, gaps, header.alignment) for type_id, infos in by_type.items()}

    tensors = []
    for info in header.tensor_infos:
        tensor_type = listed[info.type_id]
        if tensor_type is None:
            bytes_left = (file_size or 0) - header.data_start - info.offset
            size = gaps.get(info.offset) or _last_size(info, by_type[info.type_id], gaps, bytes_left)
            tensor_type = _measured_type(name, info, size, header.alignment)
        elif info.shape[0] % tensor_type.block_elements:
            raise damaged(name, f"the rows of {info.name[:100]} are not whole blocks of {tensor_type.name}")
        else:
            size = tensor_type.tensor_bytes(info.shape)
        tensors.append(Tensor(info.name, info.shape, tensor_type, size, *classify(info.name)))
    return tuple(tensors)


def _listed_type(infos: Sequence[TensorInfo], gaps: Gaps, alignment: int) -> TensorType | None:
    """Return the type that these tensors' id stands for, unless their offsets show that it is another."""
    type_id = infos[0].type_id
    listed = known_types().get(type_id) or IK_TYPES.get(type_id)
    if listed is None or type_id < _FIRST_CONTESTED_ID:
        return listed
    measurable = [info for info in infos if info.offset in gaps]
    agrees = any(padded(listed.tensor_bytes(info.shape), alignment) == gaps[info.offset] for info in measurable)
    return listed if agrees or not measurable else None


def _last_size(last: TensorInfo, same_type: Sequence[TensorInfo], gaps: Gaps, bytes_left: int) -> int:
    """Return the size of the file's last tensor, whose end may not be downloaded yet."""
    elements = math.prod(last.shape)
    samples = [info for info in same_type if info.offset in gaps and all(info.shape)]
    if not samples:
        at_least_a_bit_each = 8 * bytes_left >= elements
        return bytes_left if at_least_a_bit_each else known_types()[8].tensor_bytes(last.shape)  # Q8_0
    sample = max(samples, key=lambda info: (info.shape[0] == last.shape[0], math.prod(info.shape)))
    expected = gaps[sample.offset] * elements // math.prod(sample.shape)
    # A type with some bytes for each row takes more or less for each weight, as the rows are shorter or longer.
    doubt = _LARGEST_ROW_HEADER * elements // max(1, min(last.shape[0], sample.shape[0]))
    return bytes_left if abs(bytes_left - expected) <= doubt else expected


def _measured_type(name: str, info: TensorInfo, size: int, alignment: int) -> TensorType:
    elements = max(1, math.prod(info.shape))
    if size > _WIDEST_ELEMENT * elements + alignment:
        raise damaged(name, f"{info.name[:100]} has the unknown type {info.type_id} and no plausible size")
    common = math.gcd(size, elements)
    return TensorType(info.type_id, f"TYPE_{info.type_id}", elements // common, size // common)
