"""A whole launch's speed: `OpCosts` summed over the placement, then what does not add up item by item."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from fit.experts.cache import CacheGroup, cache_groups
from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Launch
from fit.placement import Placement
from fit.speed.constants import Constants, fitted
from fit.speed.graph import Graph, graph_of
from fit.speed.op_costs import OpCosts
from fit.speed.shared_work import expert_cache_changes, hit_rate, paged_share, pipeline_saving
from fit.speed.time_breakdown import TimeBreakdown, Work
from fit.speed.workload import Workload
from gguf_tools.model import Role, Tensor

GUESSED_CARD_SPREAD = 2.0  # the power to which the range is raised when a card's figures are guesses


@dataclass(frozen=True)
class Speed:
    """Modelled tokens per second, for one conversation."""

    decode_tps: float
    prefill_tps: float
    decode_range: tuple[float, float]
    prefill_range: tuple[float, float]
    depth: int
    bottleneck: str
    cpu_share_decode: float = 0.0  # the part of the time that is the CPU's
    cpu_share_prefill: float = 0.0
    hit_rate: float | None = None  # of the expert cache, if there is one


def predict(
    job: Job,
    launch: Launch,
    depth: int,
    *,
    prompt: int | None = None,
    paged_bytes: int = 0,
    constants: Constants | None = None,
) -> Speed:
    """Return the speed with `depth` tokens already in the context. `paged_bytes` of weights do not fit in RAM."""
    placement, settings = launch.placement, launch.settings
    constants = constants or fitted()
    costs = OpCosts(job, settings, placement.devices, depth, prompt, constants)
    groups = [group for group in cache_groups(job.model, placement, settings) if group.slots]
    breakdown = _add_up(costs, launch, groups, paged_bytes)

    total = breakdown.total()
    prefill = total.prefill
    if launch.pipelined:
        stages = [breakdown.on(device).prefill for device in placement.devices]
        prefill -= pipeline_saving(stages, settings, prompt)
    all_known = all(job.rig.gpu(name).card.known for name in placement.devices)
    spread = 1.0 if all_known else GUESSED_CARD_SPREAD
    cpu = breakdown.cpu_time()
    return Speed(
        decode_tps=1 / total.decode,
        prefill_tps=1 / prefill,
        decode_range=_range(total.decode, constants.decode_range, spread),
        prefill_range=_range(prefill, constants.prefill_range, spread),
        depth=depth,
        bottleneck=breakdown.bottleneck(),
        cpu_share_decode=cpu.decode / total.decode,
        cpu_share_prefill=cpu.prefill / total.prefill,
        hit_rate=_mean_hit_rate(job, groups),
    )


def workload_seconds(job: Job, launch: Launch, workload: Workload, paged_bytes: int = 0) -> float:
    """Return how long the launch takes over a goal's workload, which is what the search makes short."""
    speed = predict(job, launch, workload.depth, prompt=workload.prompt, paged_bytes=paged_bytes)
    return workload.seconds(1 / speed.decode_tps, 1 / speed.prefill_tps)


def _add_up(costs: OpCosts, launch: Launch, groups: list[CacheGroup], paged_bytes: int) -> TimeBreakdown:
    placement = launch.placement
    graph = graph_of(costs.job.model)
    breakdown = TimeBreakdown(costs.prompt_device)
    weights = _weights(graph, placement)
    for tensor, device, count in weights:
        breakdown.add(_work(tensor), device, costs.tensor(tensor, device), count)
    for index in graph.blocks:
        device = placement.layer_devices[index]
        breakdown.add(Work.LAYERS, device, costs.layer(index, device))
    for (source, target), count in Counter(pairwise(_route(graph, placement))).items():
        if source != target:
            breakdown.add(Work.SPLITS, "", costs.hop(source, target), count)
    for group in groups:
        for work, device, time in expert_cache_changes(costs, group, launch.settings.moe_cpu_share):
            breakdown.add(work, device, time)
    if paged_bytes:
        in_ram = [(tensor, count) for tensor, device, count in weights if device == HOST]
        share = paged_share(paged_bytes, sum(tensor.size * count for tensor, count in in_ram))
        for tensor, count in in_ram:
            breakdown.add(Work.DISK, "", costs.from_disk(tensor), count * share)
    return breakdown


def _weights(graph: Graph, placement: Placement) -> list[tuple[Tensor, str, int]]:
    """Return each kind of tensor that a token reads, with a device and how many of them are there."""
    counts: Counter[tuple[int, str]] = Counter()
    for index, block in graph.blocks.items():
        home = placement.layer_devices[index]
        counts.update((kind, placement.moved.get(name, home)) for name, kind in block.tensors)
    inside = [(graph.kinds[kind], device, count) for (kind, device), count in counts.items()]
    outside = [(tensor, placement.device_of(tensor), 1) for tensor in graph.outside]
    return inside + outside


def _route(graph: Graph, placement: Placement) -> Iterator[str]:
    """Yield the device of each step of the graph, from the embedding lookup to the output."""
    moved = placement.moved
    yield HOST
    for index, block in graph.blocks.items():
        home = placement.layer_devices[index]
        yield home
        for matrices in (block.mixing, block.feed_forward):
            if not moved.keys().isdisjoint(matrices):
                yield from (moved.get(name, home) for name in matrices)
                yield home
    yield placement.layer_devices[-1]
    yield from (placement.device_of(tensor) for tensor in graph.outside if tensor.role is Role.OUTPUT)


def _work(tensor: Tensor) -> Work:
    return Work.EXPERTS if tensor.role is Role.EXPERT else Work.WEIGHTS


def _range(seconds: float, factors: tuple[float, float], spread: float) -> tuple[float, float]:
    low, high = factors
    return low**spread / seconds, high**spread / seconds


def _mean_hit_rate(job: Job, groups: list[CacheGroup]) -> float | None:
    if not groups:
        return None
    weighted = sum(hit_rate(job, group) * group.host_bytes for group in groups)
    return weighted / sum(group.host_bytes for group in groups)
