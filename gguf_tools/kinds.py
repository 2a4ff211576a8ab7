"""What kind of GGUF a file is, and whether llama.cpp could load it as the kind that is wanted."""

from enum import StrEnum

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.errors import InputError
from gguf_tools.header import damaged, padded
from gguf_tools.model import Model


class FileKind(StrEnum):
    MODEL = "model"
    PROJECTOR = "projector"
    ADAPTER = "adapter"
    VOCABULARY = "vocabulary"
    IMATRIX = "imatrix"
    CONTROL_VECTOR = "control-vector"
    OTHER = "other"


_DESCRIPTIONS = {
    FileKind.MODEL: ("a language model", "Give it as MODEL."),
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


def kind_of(model: Model) -> FileKind:
    declared = model.metadata.get("general.type")
    if declared == "adapter" or "adapter.type" in model.metadata:
        return FileKind.ADAPTER
    if declared == "mmproj" or model.architecture == "clip":
        return FileKind.PROJECTOR
    if declared == "imatrix":
        return FileKind.IMATRIX
    if model.architecture == "controlvector":
        return FileKind.CONTROL_VECTOR
    if not model.tensors:
        return FileKind.VOCABULARY if model.vocab_size or model.number("block_count") else FileKind.OTHER
    return FileKind.MODEL if model.number("block_count") else FileKind.OTHER


def describe(kind: FileKind) -> str:
    return _DESCRIPTIONS[kind][0]


def require_loadable(files: Files, wanted: FileKind) -> None:
    """Refuse what the engine would refuse, since no plan for it could be true."""
    name, model = files.parts[0].location, files.model
    if files.header.big_endian:
        raise InputError(
            f"{name} is a big-endian GGUF, made for IBM Z and the like. Download the usual little-endian file, "
            "or convert a copy with `gguf-convert-endian FILE little`."
        )
    kind = kind_of(model)
    if kind is not wanted:
        what, fix = _DESCRIPTIONS[kind]
        raise InputError(f"{name} is {what}, not {describe(wanted)}. {fix}")
    for part in files.parts:
        _require_engine_layout(part)
    if kind is FileKind.MODEL:
        _require_hyper_parameters(name, model)


def _require_engine_layout(part: ModelFile) -> None:
    """The checks of gguf_init_from_reader in ggml/src/gguf.cpp."""
    if part.header.nested:
        raise InputError(
            f"{part.location} has arrays nested in arrays, which llama.cpp does not read. Use another quant."
        )
    expected = 0
    for entry, tensor in zip(part.header.entries, part.tensors, strict=True):
        if len(entry.name) > _ENGINE_NAME_BYTES:
            raise damaged(part.location, f"the tensor name {entry.name[:100]} is longer than llama.cpp allows")
        if entry.offset != expected:
            raise InputError(
                f"{part.location} is damaged, or made for a fork of llama.cpp: {entry.name} does not start where "
                "the tensor before it ends. Download it again, or use another quant."
            )
        expected += padded(tensor.size, part.header.alignment)


def _require_hyper_parameters(name: str, model: Model) -> None:
    for key in ("context_length", "embedding_length"):
        if not model.number(key):
            raise damaged(name, f"it has no {model.architecture[:100]}.{key}, which llama.cpp needs")
    blocks = model.number("block_count")
    for tensor in model.tensors:
        if tensor.layer is not None and tensor.layer >= blocks:
            raise damaged(name, f"it has {blocks} blocks, and yet a tensor {tensor.name}")
