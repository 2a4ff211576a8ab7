"""A layout turned into a launch that the engine can be given."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fit.hardware.numa import choose_numa
from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Launch, Settings
from fit.llamacpp.overrides import rules_for
from fit.placement import Placement
from fit.search.layout import Board, Layout
from fit.speed.prediction import workload_seconds
from fit.speed.shared_work import CPU_SHARES
from fit.speed.workload import Workload
from gguf_tools.model import Role


@dataclass(frozen=True)
class Candidate:
    launch: Launch
    overflow: int
    seconds: float  # of a turn, by the whole speed model
    assumed: Mapping[str, int]  # the bytes on each device by the search's own sums
    order: tuple[str, ...]  # the cards that were on offer
    shares: tuple[int, ...]

    @property
    def score(self) -> tuple[int, float]:
        return self.overflow, self.seconds


def candidate(job: Job, board: Board, layout: Layout, turn: Workload) -> Candidate:
    placement = _placement(job, board, layout)
    in_ram = layout.used[HOST] + board.correction.extra.get(HOST, 0)
    launch = Launch(placement, with_host_settings(job, board.settings, placement.devices, in_ram))
    paged = max(0, in_ram - job.rig.host.ram_bytes) if job.request.allow_disk else 0
    launch = replace(launch, settings=_with_load_mode(job, launch, paged=bool(paged)))
    if launch.settings.moe_cache:
        ways = (replace(launch, settings=replace(launch.settings, moe_cpu_share=share)) for share in CPU_SHARES)
        launch = min(ways, key=lambda way: workload_seconds(job, way, turn))
    return Candidate(
        launch, layout.overflow, workload_seconds(job, launch, turn, paged), layout.used, board.order, layout.shares
    )


def with_host_settings(job: Job, settings: Settings, devices: tuple[str, ...], in_ram: int) -> Settings:
    first = job.rig.prefill_gpu(devices)
    numa = choose_numa(job.rig, job.rig.gpu(first) if first else None, in_ram)
    threads = job.request.threads or numa.cores
    return replace(settings, numa=numa.policy, threads=threads, batch_threads=threads)


def _with_load_mode(job: Job, launch: Launch, *, paged: bool) -> Settings:
    """Without a mapping, weights in RAM are pinned for fast uploads, and land where the NUMA policy says."""
    placement, settings = launch.placement, launch.settings
    if paged:
        return replace(settings, load_mode="mmap", repack=False)
    in_ram = HOST in placement.layer_devices or HOST in placement.moved.values()
    uploads = in_ram and job.rig.prefill_gpu(placement.devices)
    one_pool = any(job.rig.gpu(name).shares_ram for name in placement.devices)  # a mapping would be a second copy
    copies = uploads or one_pool or (in_ram and settings.numa.memory != "default")
    return replace(settings, load_mode="none" if copies else "mmap", repack=True)


def _placement(job: Job, board: Board, layout: Layout) -> Placement:
    slots = tuple(name for name, count in zip(board.devices, layout.shares, strict=True) for _ in range(count))
    # Chains of a kind are interchangeable. Handing them out in order gives runs of blocks, and so short rules.
    waiting: dict[tuple[int, str], list[tuple[str, ...]]] = defaultdict(list)
    for (kind, home, devices), count in sorted(
        layout.spreads.items(), key=lambda item: _away(*item[0][1:]), reverse=True
    ):
        waiting[kind, home] += [devices] * count
    moved: dict[str, str] = {}
    for chain in board.stock.chains:
        home = slots[chain.layer]
        for part, device in zip(chain.parts, waiting[chain.kind, home].pop(), strict=True):
            if device != home:
                moved |= dict.fromkeys((tensor.name for tensor in part), device)
    cards = tuple(name for name in board.order if name in layout.used)
    if len(cards) > 1 and not (moved or layout.pipelined or HOST in slots or board.settings.moe_cache):
        moved = _pipeline_switch(job, Placement(cards, slots))
    return Placement(cards, slots, rules_for(moved), moved)


def _away(home: str, devices: tuple[str, ...]) -> tuple[int, int, tuple[str, ...]]:
    return devices.count(HOST), len(devices) - devices.count(home), devices


def _pipeline_switch(job: Job, placement: Placement) -> dict[str, str]:
    """Any rule turns off pipelining, whose copies do not fit. This one moves a tensor to where it already is."""
    inside = (tensor for tensor in job.model.tensors if tensor.layer is not None)
    tensor = next(inside, None) or next(t for t in job.model.tensors if t.role is not Role.EMBEDDING)
    return {tensor.name: placement.home(tensor)}
