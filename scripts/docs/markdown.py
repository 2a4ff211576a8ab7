"""What the generated pages are put together from."""

import inspect
from collections.abc import Iterable, Sequence


def page(title: str, source: str, *parts: str) -> str:
    notice = f"<!-- Written by `python -m scripts.write_docs`. Change {source}, not this page. -->"
    return "\n\n".join((f"# {title}", notice, *parts)) + "\n"


def details(*documented: object) -> str:
    """Return the docstrings without their first paragraphs, which are for readers of the code."""
    return "\n\n".join(inspect.cleandoc(each.__doc__ or "").split("\n\n", 1)[1] for each in documented)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def code_list(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words if word)
