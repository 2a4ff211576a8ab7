"""The sets of models that can be loaded at once, each as its models' indexes."""

import math
from collections.abc import Sequence
from itertools import chain, combinations, product

from fit.check.files.reading import MOST_SETS
from gguf_tools.errors import InputError

Sets = list[tuple[int, ...]]


def all_of(parts: Sequence[Sets]) -> Sets:
    """Return every way to take one set from each part."""
    parts = [part for part in parts if part]
    require_few(math.prod(map(len, parts)))
    return list(dict.fromkeys(tuple(sorted(set(chain(*choice)))) for choice in product(*parts)))


def any_of(count: int, most: int) -> Sets:
    """Return every set of `most` out of `count` models."""
    require_few(math.comb(count, min(most, count)))
    return list(combinations(range(count), min(most, count)))


def require_few(sets: int) -> None:
    if sets > MOST_SETS:
        raise InputError(f"its models can be loaded together in over {MOST_SETS} ways. Choose one with --entry.")
