"""From the headers of a model's files to one Model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gguf_tools import limits
from gguf_tools.errors import InputError
from gguf_tools.header import Header, Metadata, damaged
from gguf_tools.layers import read_layers
from gguf_tools.model import Model, Origin, Shard, Tensor
from gguf_tools.sizing import sized_tensors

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
        return sized_tensors(self.location, self.header, self.file_size)

    @cached_property
    def implied_size(self) -> int:
        """The length that the file has when it is whole."""
        if not self.tensors:
            return self.header.length
        pairs = zip(self.header.tensor_infos, self.tensors, strict=True)
        return self.header.data_start + max(info.offset + tensor.size for info, tensor in pairs)

    @property
    def shard(self) -> Shard:
        missing = 0 if self.file_size is None else max(0, self.implied_size - self.file_size)
        if self.unfinished:
            missing = max(missing, 1)  # some downloaders give a file its full length at once
        return Shard(self.location, self.implied_size, missing)


@dataclass(frozen=True)
class Files:
    """What was read for a MODEL argument, whatever kind of GGUF it is."""

    source: str
    origin: Origin
    path: str
    shard_files: tuple[ModelFile, ...]

    @property
    def header(self) -> Header:
        return self.shard_files[0].header

    @cached_property
    def model(self) -> Model:
        metadata = self.header.metadata
        name = self.shard_files[0].location
        if len(self.shard_files) > 1:
            _check_shard_keys(self.shard_files)
            _check_shard_tensors(self.shard_files)
        limits.check_hyper_parameters(name, metadata)
        if repeated := _repeated_tensor(self.shard_files):
            raise damaged(name, f"the tensor {repeated} is there twice")
        tensors = tuple(tensor for file in self.shard_files for tensor in file.tensors)
        return Model(
            source=self.source,
            origin=self.origin,
            path=self.path,
            shards=tuple(file.shard for file in self.shard_files),
            metadata=metadata,
            tensors=tensors,
            layers=read_layers(metadata, tensors),
            vocab_size=_vocab_size(metadata, tensors),
        )


def _check_shard_keys(files: Sequence[ModelFile]) -> None:
    first = files[0].header
    total = first.metadata.get("split.tensors.count")
    for index, file in enumerate(files):
        keys = file.header.metadata
        if keys.get("split.no") != index or keys.get("split.count") != len(files):
            why = f"its header does not say that it is shard {index + 1} of {len(files)}"
        elif keys.get("split.tensors.count", total) != total or file.header.big_endian != first.big_endian:
            why = "it is from another model than the first shard"
        else:
            continue
        raise InputError(f"{file.location} is a mismatched shard: {why}. {_SAME_UPLOAD}")


def _check_shard_tensors(files: Sequence[ModelFile]) -> None:
    name = files[0].location
    expected = files[0].header.metadata.get("split.tensors.count")
    found = sum(len(file.header.tensor_infos) for file in files)
    if found > limits.TENSORS:
        raise limits.past_limit(name, "a tensor count", found, limits.TENSORS)
    if repeated := _repeated_tensor(files):
        why = f"the tensor {repeated} is in two of them"
    elif isinstance(expected, int) and expected != found:
        why = f"they hold {found} tensors, and the first expects {expected}"
    else:
        return
    raise InputError(f"{name} has mismatched shards: {why}. {_SAME_UPLOAD}")


def _repeated_tensor(files: Sequence[ModelFile]) -> str | None:
    """Return the name of a tensor that is there twice, if there is one."""
    seen = set()
    for file in files:
        for info in file.header.tensor_infos:
            if info.name in seen:
                return info.name[:100] or "without a name"
            seen.add(info.name)
    return None


def _vocab_size(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> int:
    """Return it as the engine counts it: the token list, else the stated size. The embeddings are the last resort."""
    if isinstance(metadata, Metadata) and (listed := metadata.lengths.get("tokenizer.ggml.tokens")):
        return listed
    stated = metadata.get(f"{metadata.get('general.architecture')}.vocab_size")
    if isinstance(stated, int) and stated > 0:
        return stated
    return next((tensor.shape[-1] for tensor in tensors if tensor.name == "token_embd.weight"), 0)
