"""Trying a plan's nearest alternatives, one setting at a time, and keeping those that measure faster."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from fit.hardware.numa import choose_numa, reach
from fit.hardware.rig import HOST
from fit.launch import NumaPolicy
from fit.plan import Plan
from fit.speed.workload import workload_for
from fit.units import MIB, show_size
from gguf_tools.errors import EngineError, InputError
from gguf_tools.model import Role
from runtime.bench.measure import measure
from runtime.bench.workload import BenchWork, Measurement
from runtime.planning import assess_launch, plan_job
from runtime.rigs.detect.host import usable_cores

WORTHWHILE = 1.03  # a smaller gain is within the noise of one measurement
LEAST_UBATCH = 64
LEAST_CPU_SHARE = 0.05  # of a token's time, below which threads and NUMA cannot matter


@dataclass(frozen=True)
class Change:
    """One or more settings that differ from the plan's."""

    ubatch: int | None = None
    moe_cache: int | None = None
    threads: int | None = None
    numa: NumaPolicy | None = None

    def then(self, other: "Change") -> "Change":
        return replace(self, **{name: value for name, value in vars(other).items() if value is not None})

    def __str__(self) -> str:
        parts = [
            f"ubatch {self.ubatch}" if self.ubatch else "",
            "" if self.moe_cache is None else f"expert cache {show_size(self.moe_cache) if self.moe_cache else 'off'}",
            f"threads {self.threads}" if self.threads else "",
            " ".join(["NUMA", self.numa.memory, *map(str, self.numa.nodes)]) if self.numa else "",
        ]
        return ", ".join(filter(None, parts)) or "as planned"


@dataclass(frozen=True)
class Trial:
    change: Change
    plan: Plan | None = None
    measured: Measurement | None = None
    problem: str = ""  # why it was not measured


def changes_to_try(plan: Plan) -> list[Change]:
    """Return each setting's likeliest alternative first, then the others. What the user set is left alone."""
    knobs = (_threads(plan), _ubatches(plan), _expert_caches(plan), _numa_policies(plan))
    return [change for change in chain.from_iterable(zip_longest(*knobs)) if change]


def _threads(plan: Plan) -> Iterator[Change]:
    """Decoding is bound by RAM, which fewer threads than cores often saturate."""
    settings = plan.launch.settings
    cores = min(reach(plan.job.rig.host, settings.numa).cores, usable_cores())
    if plan.job.request.threads is None and plan.speed.cpu_share_decode >= LEAST_CPU_SHARE:
        counts = dict.fromkeys((cores, cores * 3 // 4, cores // 2, cores - 1))
        yield from (Change(threads=count) for count in counts if count > 0 and count != settings.threads)


def _ubatches(plan: Plan) -> Iterator[Change]:
    settings = plan.launch.settings
    if plan.job.request.ubatch is None:
        sizes = (max(LEAST_UBATCH, settings.ubatch_tokens * 2), settings.ubatch_tokens // 2)
        yield from (Change(ubatch=size) for size in sizes if LEAST_UBATCH <= size < settings.n_ctx_seq // 2)


def _expert_caches(plan: Plan) -> Iterator[Change]:
    placement, size = plan.launch.placement, plan.launch.settings.moe_cache
    experts = [tensor for tensor in plan.job.model.tensors if tensor.role is Role.EXPERT]
    on_cards = sum(tensor.size for tensor in experts if placement.device_of(tensor) != HOST)
    in_ram = sum(tensor.size for tensor in experts) - on_cards
    if plan.job.request.moe_cache is None and placement.devices and in_ram and plan.job.engine.has_expert_cache:
        room = size + on_cards + sum(device.spare_bytes for device in plan.devices[:-1])
        sizes = dict.fromkeys(int(room * share) // MIB * MIB for share in (0, 0.8, 0.4))
        yield from (Change(moe_cache=other) for other in sizes if other != size)


def _numa_policies(plan: Plan) -> Iterator[Change]:
    rig, devices = plan.job.rig, plan.launch.placement.devices
    working = [node.id for node in rig.host.nodes if node.cores and node.ram_bytes]
    if len(working) > 1 and plan.speed.cpu_share_decode >= LEAST_CPU_SHARE:
        first = rig.gpu(devices[0]) if devices else None
        near = first.numa_node if first and first.numa_node in working else working[0]
        spread = choose_numa(rig, first, sum(node.ram_bytes for node in rig.host.nodes)).policy
        policies = (spread, NumaPolicy("bind", (near or 0,), "numactl"), NumaPolicy())
        yield from (Change(numa=policy) for policy in policies if policy != plan.launch.settings.numa)


def changed(plan: Plan, change: Change) -> Plan:
    """Return the plan with this change, at the same context, and counted again."""
    job, launch = plan.job, plan.launch
    if change.ubatch or change.moe_cache is not None:  # these move weights too
        request = replace(
            job.request,
            context=launch.settings.n_ctx_seq,
            ubatch=change.ubatch or launch.settings.ubatch,
            moe_cache=launch.settings.moe_cache if change.moe_cache is None else change.moe_cache,
        )
        placed = plan_job(replace(job, request=request)).launch
        kept = {name: getattr(launch.settings, name) for name in ("threads", "batch_threads", "numa")}
        launch = replace(launch, placement=placed.placement, settings=replace(placed.settings, **kept))
    settings = launch.settings
    if change.numa:
        threads = job.request.threads or reach(job.rig.host, change.numa).cores
        # Pages in the page cache stay where an earlier trial left them, so a policy needs its own copy.
        mode = settings.load_mode if plan.devices[-1].paged_bytes else "none"
        settings = replace(settings, numa=change.numa, threads=threads, batch_threads=threads, load_mode=mode)
    if change.threads:
        settings = replace(settings, threads=min(change.threads, reach(job.rig.host, settings.numa).cores))
    return assess_launch(job, replace(launch, settings=settings), plan.speed.depth)


def tune(
    first: Trial, program: Path | None, work: BenchWork, deadline: float, on_start: Callable[[Change], None]
) -> tuple[list[Trial], Trial]:
    """Return every trial, and the best. `first` is the plan, as measured. `deadline` is by `time.monotonic()`."""
    assert first.plan is not None
    plan, trials, best = first.plan, [first], first
    turn = workload_for(plan.job.request.goal, plan.launch.settings.n_ctx_seq)

    def seconds(trial: Trial) -> float:
        speed = trial.measured
        return turn.seconds(1 / speed.decode_tps, 1 / speed.prefill_tps) if speed else float("inf")

    for step in changes_to_try(plan):
        change = best.change.then(step)
        on_start(change)
        trials.append(_try(plan, change, program, work, deadline))
        if seconds(trials[-1]) * WORTHWHILE < seconds(best):
            best = trials[-1]
    return trials, best


def _try(plan: Plan, change: Change, program: Path | None, work: BenchWork, deadline: float) -> Trial:
    if time.monotonic() >= deadline:
        return Trial(change, problem="out of time")
    if change.ubatch and min(change.ubatch, plan.launch.settings.ubatch_tokens) >= work.prompt:
        return Trial(change, problem="needs a larger --budget")  # the timed prompt is one ubatch either way
    try:
        candidate = changed(plan, change)
        if not candidate.fits:
            return Trial(change, problem="does not fit")
        _, measured = measure(candidate, program, work, deadline)
        return Trial(change, candidate, measured)
    except TimeoutError:
        return Trial(change, problem="out of time")
    except (EngineError, InputError) as error:
        return Trial(change, problem=str(error).splitlines()[0])
