"""A whole launch's speed: `OpCosts` summed over the placement, then what does not add up item by item."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from fit.experts.cache import CacheGroup, assumed_hit_rate, cache_groups
from fit.hardware.rig import HOST, Rig
from fit.launch import Launch, Settings
from fit.placement import Placement
from fit.speed.constants import Constants, fitted
from fit.speed.graph import Graph, graph_of
from fit.speed.op_costs import OpCosts
from fit.speed.time import Time
from fit.speed.time_breakdown import TimeBreakdown, Work
from gguf_tools.model import Model, Role, Tensor

# Time falls in a straight line with the CPU's share, but near 1 too few experts enter the cache to keep it fresh.
CPU_SHARES = (0.0, 0.8)
# Of the link's rate for whole tensors: a miss is a copy of a few MiB that waits for the router. A cautious estimate.
SMALL_UPLOAD_RATE = 0.7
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
    model: Model,
    rig: Rig,
    launch: Launch,
    depth: int,
    hit_rate: float | None = None,
    *,
    prompt: int | None = None,
    paged_bytes: int = 0,
    constants: Constants | None = None,
) -> Speed:
    """Return the speed with `depth` tokens already in the context. `paged_bytes` of weights do not fit in RAM."""
    placement, graph = launch.placement, graph_of(model)
    constants = constants or fitted()
    costs = OpCosts(model, rig, launch.settings, rig.prefill_gpu(placement.devices), depth, prompt, constants)
    breakdown = TimeBreakdown(costs.prompt_device)

    weights = _weights(graph, placement)
    for tensor, device, count in weights:
        breakdown.add(_work(tensor), device, costs.tensor(tensor, device), count)
    for index in graph.blocks:
        breakdown.add(Work.LAYERS, placement.layer_devices[index], costs.layer(index, placement.layer_devices[index]))
    for (source, target), count in Counter(pairwise(_route(graph, placement))).items():
        if source != target:
            breakdown.add(Work.SPLITS, "", costs.hop(source, target), count)

    groups = [group for group in cache_groups(model, placement, launch.settings) if group.slots]
    rates = [assumed_hit_rate(model, group) for group in groups]
    if hit_rate is not None:  # but a cache too small to outlast a token has no hits, whatever was measured
        rates = [hit_rate if rate else 0.0 for rate in rates]
    for group, rate in zip(groups, rates, strict=True):
        _use_cache(breakdown, costs, group, rate, launch.settings.moe_cpu_share)
    if paged_bytes:
        _page(breakdown, costs, weights, paged_bytes)

    total = breakdown.total()
    prefill = _overlapped(breakdown, launch, prompt) if launch.pipelined else total.prefill
    spread = 1.0 if all(rig.gpu(name).card.known for name in placement.devices) else GUESSED_CARD_SPREAD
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
        hit_rate=_mean_rate(groups, rates),
    )


def best_cpu_share(model: Model, rig: Rig, launch: Launch, hit_rate: float | None = None) -> float:
    """Return the `--moe-cache-cpu-share` that decodes fastest, among those that leave every layer cached."""

    def merit(share: float) -> tuple[int, float]:
        settings = replace(launch.settings, moe_cpu_share=share)
        cached = sum(bool(group.slots) for group in cache_groups(model, launch.placement, settings))
        return cached, predict(model, rig, replace(launch, settings=settings), 0, hit_rate).decode_tps

    return max(CPU_SHARES, key=merit)


def _weights(graph: Graph, placement: Placement) -> list[tuple[Tensor, str, int]]:
    """Return each kind of tensor that a token reads, with a device and how many of them are there."""
    moved, slots = placement.moved, placement.layer_devices
    counts = Counter(
        (kind, moved.get(name, slots[index])) for index, block in graph.blocks.items() for name, kind in block.tensors
    )
    inside = [(graph.kinds[kind], device, count) for (kind, device), count in counts.items()]
    return inside + [(tensor, placement.device_of(tensor), 1) for tensor in graph.outside]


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
    yield from (placement.device_of(tensor) for tensor in graph.outside if len(tensor.shape) > 1)


def _work(tensor: Tensor) -> Work:
    return Work.EXPERTS if tensor.role is Role.EXPERT else Work.WEIGHTS


def _use_cache(breakdown: TimeBreakdown, costs: OpCosts, group: CacheGroup, hit_rate: float, cpu_share: float) -> None:
    """Move a group's experts from the CPU to its card, but for the misses that the CPU keeps."""
    layers, device = len(group.layers), group.device
    on_cpu, uploaded = (1 - hit_rate) * cpu_share, (1 - hit_rate) * (1 - cpu_share)
    for tensor in group.tensors:
        breakdown.add(Work.EXPERTS, HOST, Time(costs.tensor(tensor, HOST).decode), -layers * (1 - on_cpu))
        breakdown.add(Work.EXPERTS, device, Time(costs.tensor(tensor, device).decode), layers * (1 - on_cpu))
        upload = costs.upload(tensor.size * costs.read_share(tensor, 1), device) / SMALL_UPLOAD_RATE
        breakdown.add(Work.UPLOADS, device, Time(upload), layers * uploaded)
        if device == costs.prompt_device:  # a large ubatch reads what this card's cache holds, and changes nothing
            breakdown.add(Work.EXPERTS, HOST, Time(0.0, costs.upload_for_prompt(tensor)), -layers * group.fraction)
    if cpu_share:
        # The lookup waits for the router's choice. Without a CPU share that replaces the trip to the CPU and back.
        breakdown.add(Work.SPLITS, "", Time(costs.hop(device, HOST).decode), 2 * layers)


def _page(breakdown: TimeBreakdown, costs: OpCosts, weights: list[tuple[Tensor, str, int]], paged: int) -> None:
    on_host = [(tensor, count) for tensor, device, count in weights if device == HOST]
    missing = min(1.0, paged / max(1, sum(tensor.size * count for tensor, count in on_host)))
    for tensor, count in on_host:
        breakdown.add(Work.DISK, "", costs.from_disk(tensor), count * missing)


def _overlapped(breakdown: TimeBreakdown, launch: Launch, prompt: int | None) -> float:
    """Return the prefill time when a batch's ubatches follow each other through the cards."""
    stages = [breakdown.on(device).prefill for device in launch.placement.devices]
    return breakdown.total().prefill - pipeline_saving(stages, launch.settings, prompt)


def pipeline_saving(stages: Sequence[float], settings: Settings, prompt: int | None) -> float:
    """Return the time saved when all but the slowest card's work hides behind that card's."""
    ubatches = math.ceil(min(prompt or settings.batch, settings.batch) / settings.ubatch_tokens)
    return (sum(stages) - max(stages)) * (1 - 1 / ubatches)


def _range(seconds: float, factors: tuple[float, float], spread: float) -> tuple[float, float]:
    return factors[0] ** spread / seconds, factors[1] ** spread / seconds


def _mean_rate(groups: list[CacheGroup], rates: list[float]) -> float | None:
    if not groups:
        return None
    weighted = sum(rate * group.host_bytes for group, rate in zip(groups, rates, strict=True))
    return weighted / sum(group.host_bytes for group in groups)
