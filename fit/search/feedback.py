"""What a count teaches the next search."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fit.job import Job
from fit.launch import Settings
from fit.memory.kv_cache import cache_by_layer


@dataclass(frozen=True)
class Correction:
    cache_scale: float = 1.0  # below 1 if the engine keeps less than the header suggests
    cache_per_layer: int = 0  # what it keeps beyond that, spread evenly
    extra: Mapping[str, int] = field(default_factory=dict)  # by device: what the search's sums missed; can be negative

    def cache(self, job: Job, settings: Settings) -> list[int]:
        """Return each slot's cache bytes."""
        sizes = [int(size * self.cache_scale) + self.cache_per_layer for size in cache_by_layer(job.model, settings)]
        if job.request.mtp and not job.draft:
            drafting = cache_by_layer(job.model, settings, mtp=True)
            sizes = [main + draft for main, draft in zip(sizes, drafting, strict=True)]
        return [*sizes, 0]
