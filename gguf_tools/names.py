"""What to call a model."""

import re
from collections.abc import Mapping

from gguf_tools.shards import stem

_LONGEST = 80
# The converter names a model after its folder, which is often a commit in the hub's cache or a scratch folder.
_NO_NAME = re.compile(
    r"(sha256[-: ])?[0-9a-f -]{20,}|[\W_]*|(hf|ggml|base|merged|final|source|temp|tmp)?[ _-]?(models?|output|gguf)?",
    re.IGNORECASE,
)


def model_name(metadata: Mapping[str, object], source: str, path: str) -> str:
    """Return one short line: the header's name if a person would use it, else the next best thing."""
    basename = _text(metadata, "general.basename")
    choices = (
        _text(metadata, "general.name"),
        source.partition(":")[2] if source.lower().startswith("ollama:") else "",
        stem(re.split(r"[/\\]", path)[-1]),
        basename and f"{basename} {_text(metadata, 'general.size_label')}",
        f"{_text(metadata, 'general.architecture')} {_text(metadata, 'general.size_label')}",
    )
    for choice in choices:
        line = _one_line(choice[: 10 * _LONGEST])
        if not _NO_NAME.fullmatch(line):
            return line[:_LONGEST]
    return "unnamed model"


def _one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())


def _text(metadata: Mapping[str, object], key: str) -> str:
    value = metadata.get(key)
    return value if isinstance(value, str) else ""
