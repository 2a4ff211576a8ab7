"""What kind of GGUF a file is, and whether llama.cpp could load it as the kind that is wanted."""

import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import PurePath

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.contradictions import contradiction
from gguf_tools.drafters import drafter_kind, is_drafter_architecture
from gguf_tools.errors import InputError
from gguf_tools.header import damaged, padded
from gguf_tools.model import Model
from gguf_tools.shards import quant_in


class FileKind(StrEnum):
    MODEL = "model"
    DRAFTER = "drafter"
    PROJECTOR = "projector"
    ADAPTER = "adapter"
    VOCABULARY = "vocabulary"
    IMATRIX = "imatrix"
    CONTROL_VECTOR = "control-vector"
    OTHER = "other"


_DESCRIPTIONS = {
    FileKind.MODEL: ("a language model", "Give it as MODEL."),
    FileKind.DRAFTER: (
        "a drafter for speculative decoding",
        "Give the model that it belongs to as MODEL, and this file with --draft.",
    ),
    FileKind.PROJECTOR: (
        "a vision or audio projector (mmproj)",
        "Give the model that it belongs to as MODEL, and this file with --mmproj.",
    ),
    FileKind.ADAPTER: ("a LoRA adapter", "Give its base model as MODEL, and this file with --lora."),
    FileKind.VOCABULARY: ("a vocabulary-only file with no weights", "Download a full GGUF of the model."),
    FileKind.IMATRIX: ("an importance matrix (imatrix) for llama-quantize", "Give one of the quants made with it."),
    FileKind.CONTROL_VECTOR: ("a control vector", "Give the model that it steers."),
    FileKind.OTHER: (
        "a GGUF with no language model's layers, such as an image or speech model",
        "llama.cpp cannot run it; `rigfit inspect` shows what it holds.",
    ),
}

_ENGINE_NAME_BYTES = 63  # GGML_MAX_NAME, less the terminator

_NO_WEIGHTS_NAME = re.compile("imatrix|^ggml-vocab", re.IGNORECASE)
_DRAFTER_WORD = "mtp|dflash2?|eagle3|dspark|lilicorr"
_DRAFTER_NAME = re.compile(f"({_DRAFTER_WORD})-", re.IGNORECASE)  # common/download.cpp, sidecars


def kind_of(model: Model) -> FileKind:
    if declared := declared_kind(model.metadata):
        return declared
    if not model.tensors:
        return FileKind.VOCABULARY if model.vocab_size or model.number("block_count") else FileKind.OTHER
    if drafter_kind(model):
        return FileKind.DRAFTER
    return FileKind.MODEL if model.number("block_count") else FileKind.OTHER


def declared_kind(metadata: Mapping[str, object]) -> FileKind | None:
    """Return the kind of a file whose keys alone show that it is no model."""
    declared = metadata.get("general.type")
    architecture = str(metadata.get("general.architecture"))
    if declared == "adapter" or "adapter.type" in metadata:
        return FileKind.ADAPTER
    if declared == "mmproj" or architecture == "clip":
        return FileKind.PROJECTOR
    if declared == "imatrix":
        return FileKind.IMATRIX
    if architecture == "controlvector":
        return FileKind.CONTROL_VECTOR
    if is_drafter_architecture(architecture):
        return FileKind.DRAFTER
    return None


def named_kind(path: str) -> FileKind:
    """Return the kind that a file's name suggests, for when its header is not at hand."""
    name = PurePath(path).name
    if "mmproj" in name.lower():
        return FileKind.PROJECTOR
    if _DRAFTER_NAME.match(name):
        return FileKind.DRAFTER
    if _NO_WEIGHTS_NAME.search(name) and quant_in(name) is None:  # "Q4_K_M-imatrix.gguf" is a quant
        return FileKind.OTHER
    return FileKind.MODEL


def mentions_drafting(path: str) -> bool:
    """Return whether the name could be a drafter's: "Qwen-MTP-Q8_0.gguf" may as well be a model with NextN blocks."""
    return re.search(f"{_DRAFTER_WORD}|nextn|assistant", path, re.IGNORECASE) is not None


def describe(kind: FileKind) -> str:
    return _DESCRIPTIONS[kind][0]


def require_loadable(files: Files, wanted: FileKind) -> None:
    """Refuse what the engine would refuse, since no plan for it could be true. A model will do as a drafter."""
    name = files.shard_files[0].location
    model = files.model
    if files.header.big_endian:
        raise InputError(
            f"{name} is a big-endian GGUF, made for IBM Z and the like. Download the usual little-endian file, "
            "or convert a copy with `gguf-convert-endian FILE little`."
        )
    kind = kind_of(model)
    plain_draft = kind is FileKind.MODEL and wanted is FileKind.DRAFTER
    if kind is not wanted and not plain_draft:
        what, fix = _DESCRIPTIONS[kind]
        expected = "a draft model" if wanted is FileKind.DRAFTER else describe(wanted)
        raise InputError(f"{name} is {what}, not {expected}. {fix}")
    for file in files.shard_files:
        _require_engine_layout(file)
    if kind in (FileKind.MODEL, FileKind.DRAFTER) and (why := contradiction(model)):
        raise damaged(name, why)


def _require_engine_layout(file: ModelFile) -> None:
    """Make the checks of gguf_init_from_reader, in ggml/src/gguf.cpp."""
    if file.header.nested:
        raise InputError(
            f"{file.location} has arrays nested in arrays, which llama.cpp does not read. Use another quant."
        )
    expected = 0
    for info, tensor in zip(file.header.tensor_infos, file.tensors, strict=True):
        if len(info.name) > _ENGINE_NAME_BYTES:
            raise damaged(file.location, f"the tensor name {info.name[:100]} is longer than llama.cpp allows")
        if info.offset != expected:
            raise InputError(
                f"{file.location} is damaged, or made for a fork of llama.cpp: {info.name} does not start where "
                "the tensor before it ends. Download it again, or use another quant."
            )
        expected += padded(tensor.size, file.header.alignment)
