"""Drafters: files that guess a model's next tokens from its hidden state, and cannot answer by themselves."""

from enum import StrEnum

from gguf_tools.model import Model


class DrafterKind(StrEnum):
    """In the order in which llama.cpp prefers them (common/arg.cpp, common_models_handler_apply)."""

    MTP = "mtp"  # a model's NextN blocks in a file of their own
    ASSISTANT = "assistant"  # Gemma 4's, which reads the model's cache
    DSPARK = "dspark"
    DFLASH = "dflash"  # DFlash2 and LiliCorr too
    EAGLE3 = "eagle3"

    @property
    def spec_type(self) -> str:
        """The value of `--spec-type` that runs it (common/speculative.cpp)."""
        return _SPEC_TYPES[self]


_SPEC_TYPES = {
    DrafterKind.MTP: "draft-mtp",
    DrafterKind.ASSISTANT: "draft-mtp",
    DrafterKind.DSPARK: "draft-dflash",
    DrafterKind.DFLASH: "draft-dflash",
    DrafterKind.EAGLE3: "draft-eagle3",
}

_BY_ARCHITECTURE = {
    "dflash": DrafterKind.DFLASH,
    "dspark": DrafterKind.DSPARK,
    "eagle3": DrafterKind.EAGLE3,
    "gemma4-assistant": DrafterKind.ASSISTANT,
}


def is_drafter_architecture(architecture: str) -> bool:
    return architecture in _BY_ARCHITECTURE


def drafter_kind(model: Model) -> DrafterKind | None:
    """Return None for a whole model, even one with NextN blocks or one small enough to serve as a plain draft."""
    kind = _BY_ARCHITECTURE.get(model.architecture)
    if kind is DrafterKind.DFLASH and "markov_w1.weight" in model.by_name:  # src/models/dflash.cpp
        return DrafterKind.DSPARK
    if kind is not None:
        return kind
    blocks = {tensor.layer for tensor in model.tensors if tensor.layer is not None}
    nextn = {index for index, layer in enumerate(model.layers) if layer.nextn}
    return DrafterKind.MTP if blocks and blocks <= nextn and 0 not in nextn else None


def drafts_for(drafter: Model, model: Model) -> bool:
    """Return whether the drafter has the shapes that this model needs. Headers do not tell fine-tunes apart."""
    kind = drafter_kind(drafter)
    if kind is None or _target_width(drafter, kind) != model.embedding_length:
        return False
    if drafter.vocab_size and drafter.vocab_size != model.vocab_size:
        return False
    if kind is DrafterKind.MTP:
        return drafter.architecture == model.architecture and _main_blocks(drafter) == _main_blocks(model)
    if kind is DrafterKind.ASSISTANT:
        return model.architecture == "gemma4"
    return drafter.number("target_layers") <= _main_blocks(model)


def _target_width(drafter: Model, kind: DrafterKind) -> int:
    if kind is DrafterKind.ASSISTANT:
        return drafter.number("embedding_length_out")
    return drafter.number("target_hidden_size") or drafter.embedding_length


def _main_blocks(model: Model) -> int:
    return len([layer for layer in model.layers if not layer.nextn])
