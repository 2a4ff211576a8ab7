"""The parts of a token's time that depend on many tensors together. The prediction and the search both add these."""

import math
from collections.abc import Iterator, Sequence

from fit.experts.cache import CacheGroup, assumed_hit_rate
from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Settings
from fit.speed.op_costs import OpCosts
from fit.speed.time import Time
from fit.speed.time_breakdown import Work

# Time falls in a straight line with the CPU's share, but near 1 too few experts enter the cache to keep it fresh.
CPU_SHARES = (0.8, 0.0)
# Of the link's rate for whole tensors: a miss is a copy of a few MiB that waits for the router. A cautious estimate.
SMALL_UPLOAD_RATE = 0.7


def hit_rate(job: Job, group: CacheGroup) -> float:
    """Return the measured hit rate, or else the assumed one. A cache too small to outlast a token has no hits."""
    assumed = assumed_hit_rate(job.model, group)
    if assumed and job.request.moe_hit_rate is not None:
        return job.request.moe_hit_rate
    return assumed


def expert_cache_changes(costs: OpCosts, group: CacheGroup, cpu_share: float) -> Iterator[tuple[Work, str, Time]]:
    """Yield the time that a cache adds and takes away, by kind of work and device.

    It moves a group's experts from the CPU to its card, but for the misses that the CPU keeps.
    """
    layers = len(group.layers)
    card = group.device
    misses = 1 - hit_rate(costs.job, group)
    on_card = 1 - misses * cpu_share
    uploaded = misses * (1 - cpu_share)
    for tensor in group.tensors:
        yield Work.EXPERTS, HOST, Time(-costs.tensor(tensor, HOST).decode * layers * on_card)
        yield Work.EXPERTS, card, Time(costs.tensor(tensor, card).decode * layers * on_card)
        upload = costs.upload(tensor.size * costs.decode_share(tensor), card) / SMALL_UPLOAD_RATE
        yield Work.UPLOADS, card, Time(upload * layers * uploaded)
        if card == costs.prompt_device:  # a large ubatch reads what this card's cache holds, and changes nothing
            yield Work.EXPERTS, HOST, Time(0.0, -costs.upload_for_prompt(tensor) * layers * group.fraction)
    if cpu_share:
        # The lookup waits for the router's choice. Without a CPU share that replaces the trip to the CPU and back.
        yield Work.SPLITS, "", Time(costs.hop(card, HOST).decode * 2 * layers)


def paged_share(paged_bytes: int, bytes_in_ram: int) -> float:
    """Return the part of the weights on the host that is read from disk whenever it is used."""
    return min(1.0, paged_bytes / max(1, bytes_in_ram))


def pipeline_saving(stages: Sequence[float], settings: Settings, prompt: int | None) -> float:
    """Return the prefill time saved when all but the slowest card's work hides behind that card's."""
    ubatches = math.ceil(min(prompt or settings.batch, settings.batch) / settings.ubatch_tokens)
    return (sum(stages) - max(stages)) * (1 - 1 / ubatches)
