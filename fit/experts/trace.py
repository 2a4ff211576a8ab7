"""The hit rate of an expert cache, from the engine's trace of the experts that each step selected."""

import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence

from fit.experts.cache import CacheGroup

TRACE_VARIABLE = "LLAMA_MOE_CACHE_TRACE"

# The format and the cache's policy are those of src/llama-moe-cache.cpp.
_MAGIC = b"MCT1"
_HALF_LIFE = 128.0  # tokens
_RANKS = 8
_MOST_STEP_TOKENS = 8  # longer batches are prompts

_Expert = tuple[int, int]  # its layer, and its number there
_Step = tuple[int, int, frozenset[int]]  # a layer, how many tokens it got, and the experts that they selected


class _Cache:
    """It evicts the expert that was unused for longest, and waits twice as long for one that was used twice as much."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._clocks: Counter[int] = Counter()
        self._uses: dict[_Expert, tuple[float, int]] = {}  # its fading count of uses, and when it was last used
        self._ranks: list[OrderedDict[_Expert, None]] = [OrderedDict() for _ in range(_RANKS)]  # the oldest first

    def hits(self, layer: int, tokens: int, selected: frozenset[int]) -> int:
        """Return how many of these experts were cached. Afterwards all are."""
        experts = [(layer, number) for number in sorted(selected)]
        hits = len([expert for expert in experts if self._take_out(expert)])
        for _ in range(len(experts) - self._free):
            self._evict()
        for expert in experts:
            self._put_in(expert)
        self._clocks[layer] += tokens
        return hits

    def _take_out(self, expert: _Expert) -> bool:
        for held in self._ranks:
            if expert in held:
                del held[expert]
                self._free += 1
                return True
        return False

    def _evict(self) -> None:
        oldest = [(self._age(next(iter(held))) / 2**rank, -rank) for rank, held in enumerate(self._ranks) if held]
        if oldest:
            self._ranks[-max(oldest)[1]].popitem(last=False)
            self._free += 1

    def _put_in(self, expert: _Expert) -> None:
        before = self._uses[expert][0] * 2 ** (-self._age(expert) / _HALF_LIFE) if expert in self._uses else 0.0
        self._uses[expert] = before + 1, self._clocks[expert[0]]
        self._ranks[min(_RANKS - 1, int(math.log2(before + 1)))][expert] = None
        self._free -= 1

    def _age(self, expert: _Expert) -> int:
        return self._clocks[expert[0]] - self._uses[expert][1]


def replayed_hit_rate(trace: bytes, groups: Sequence[CacheGroup]) -> float | None:
    """Return the rate after the first third of the trace, which fills the cache. None: there is nothing to count."""
    caches: dict[int, _Cache] = {}
    for group in groups:
        caches |= dict.fromkeys(group.layers, _Cache(group.slots))
    steps = [step for step in _steps(trace) if step[0] in caches]
    hits = lookups = 0
    for place, (layer, tokens, selected) in enumerate(steps):
        found = caches[layer].hits(layer, tokens, selected)
        if place >= len(steps) // 3 and tokens <= _MOST_STEP_TOKENS:
            hits, lookups = hits + found, lookups + len(selected)
    return hits / lookups if lookups else None


def _steps(trace: bytes) -> Iterator[_Step]:
    """Yield the whole records. A server that is stopped may leave the last one unfinished."""
    if not trace.startswith(_MAGIC):
        return
    try:
        at = _header_bytes(trace)
        while at < len(trace):
            layer, used, count = struct.unpack_from("<3I", trace, at)
            yield layer, count // max(1, used), frozenset(struct.unpack_from(f"<{count}I", trace, at + 12))
            at += 12 + 4 * count
    except struct.error:
        return


def _header_bytes(trace: bytes) -> int:
    (groups,) = struct.unpack_from("<I", trace, 12)
    at = 16
    for _ in range(groups):
        (layers,) = struct.unpack_from("<I", trace, at + 8)
        at += 12 + 4 * layers + struct.calcsize("<2d3Q")
        (tensors,) = struct.unpack_from("<I", trace, at)
        at += 4 + 8 * tensors
    return at
