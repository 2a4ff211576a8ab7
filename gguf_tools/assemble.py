"""From the headers of a model's files to one Model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gguf_tools import limits
from gguf_tools.errors import InputError
from gguf_tools.header import Header, Metadata, TensorInfo, damaged
from gguf_tools.layers import read_layers
from gguf_tools.model import Model, Origin, Shard, Tensor, TensorType
from gguf_tools.roles import classify
from gguf_tools.types import known_types

_SAME_UPLOAD = "Download all the shards again, from one upload of one quant."


@dataclass(frozen=True)
class ModelFile:
    """One file of a model."""

    location: str
    header: Header
    file_size: int | None = None  # None: not known
    unfinished: bool = False  # its name, or a control file beside it, shows that a downloader is still at work

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        known = known_types()
        return tuple(self._tensor(entry, known.get(entry.type_id)) for entry in self.header.entries)

    @cached_property
    def implied_size(self) -> int:
        ends = [entry.offset + tensor.size for entry, tensor in zip(self.header.entries, self.tensors, strict=True)]
        return self.header.data_start + max(ends) if ends else self.header.length

    @property
    def shard(self) -> Shard:
        missing = 0 if self.file_size is None else self.implied_size - self.file_size
        return Shard(self.location, self.implied_size, max(missing, int(self.unfinished)))

    def _tensor(self, entry: TensorInfo, kind: TensorType | None) -> Tensor:
        if kind is None:
            kind = self._measured_type(entry)
        elif entry.shape[0] % kind.block_elements:
            raise damaged(self.location, f"the rows of {entry.name[:100]} are not whole blocks of {kind.name}")
        return Tensor(entry.name, entry.shape, kind, kind.row_bytes(math.prod(entry.shape)), *classify(entry.name))

    def _measured_type(self, entry: TensorInfo) -> TensorType:
        """Size a type that no table lists, such as a fork's, by the distance to the next tensor."""
        like = entry if entry.offset in self._gaps else self._samples.get(entry.type_id, entry)
        to_the_end = (self.file_size or 0) - self.header.data_start - like.offset
        size, elements = max(0, self._gaps.get(like.offset, to_the_end)), max(1, math.prod(like.shape))
        if size > 16 * elements + self.header.alignment:
            raise damaged(
                self.location, f"{like.name[:100]} has the unknown type {entry.type_id} and no plausible size"
            )
        common = math.gcd(size, elements)
        return TensorType(entry.type_id, f"TYPE_{entry.type_id}", elements // common, size // common)

    @cached_property
    def _gaps(self) -> Mapping[int, int]:
        offsets = sorted({entry.offset for entry in self.header.entries})
        return {start: end - start for start, end in zip(offsets, offsets[1:], strict=False)}  # noqa: RUF007

    @cached_property
    def _samples(self) -> Mapping[int, TensorInfo]:
        """The largest tensor of each type but for the file's last, whose end may not be downloaded yet."""
        entries = sorted(self.header.entries, key=lambda entry: math.prod(entry.shape))
        return {entry.type_id: entry for entry in entries if entry.offset in self._gaps}


@dataclass(frozen=True)
class Files:
    """What was read for a MODEL argument, whatever kind of GGUF it is."""

    source: str
    origin: Origin
    path: str
    parts: tuple[ModelFile, ...]

    @property
    def header(self) -> Header:
        return self.parts[0].header

    @cached_property
    def model(self) -> Model:
        metadata, name = self.header.metadata, self.parts[0].location
        if len(self.parts) > 1:
            _check_shards(self.parts)
        limits.check_hyper_parameters(name, metadata)
        tensors = tuple(tensor for part in self.parts for tensor in part.tensors)
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise damaged(name, f"the tensor {_repeated(self.parts)} is there twice")
        shards = tuple(part.shard for part in self.parts)
        layers = read_layers(metadata, tensors)
        return Model(self.source, self.origin, self.path, shards, metadata, tensors, layers, _vocab(metadata, tensors))


def _check_shards(parts: Sequence[ModelFile]) -> None:
    first = parts[0].header
    total = first.metadata.get("split.tensors.count")
    for index, part in enumerate(parts):
        keys = part.header.metadata
        if (keys.get("split.no"), keys.get("split.count")) != (index, len(parts)):
            why = f"its header does not say that it is shard {index + 1} of {len(parts)}"
        elif keys.get("split.tensors.count", total) != total or part.header.big_endian != first.big_endian:
            why = "it is from another model than the first shard"
        else:
            continue
        raise InputError(f"{part.location} is a mismatched shard: {why}. {_SAME_UPLOAD}")
    names = [entry.name for part in parts for entry in part.header.entries]
    if len(names) > limits.TENSORS:
        raise limits.past_limit(parts[0].location, "a tensor count", len(names), limits.TENSORS)
    if len(set(names)) < len(names):
        why = f"the tensor {_repeated(parts)} is in two of them"
    elif isinstance(total, int) and total != len(names):
        why = f"they hold {len(names)} tensors, and the first expects {total}"
    else:
        return
    raise InputError(f"{parts[0].location} has mismatched shards: {why}. {_SAME_UPLOAD}")


def _repeated(parts: Sequence[ModelFile]) -> str:
    return Counter(entry.name for part in parts for entry in part.header.entries).most_common(1)[0][0][:100]


def _vocab(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> int:
    """As the engine counts it: the token list, else the stated size. The embeddings are the last resort."""
    listed = metadata.lengths.get("tokenizer.ggml.tokens") if isinstance(metadata, Metadata) else None
    stated = metadata.get(f"{metadata.get('general.architecture')}.vocab_size")
    rows = next((tensor.shape[-1] for tensor in tensors if tensor.name == "token_embd.weight"), 0)
    return listed or (stated if isinstance(stated, int) and stated > 0 else rows)
