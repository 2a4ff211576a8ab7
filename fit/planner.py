"""From a job to a plan: the context length, the reasons, and remedies when nothing fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fit.codes import Code
from fit.costing import MemoryCounter
from fit.explain import choice_findings, launch_findings, unverified_finding
from fit.findings import Finding
from fit.job import Job
from fit.launch import CELL_STEP
from fit.llamacpp.flash_attention import cache_type_problem
from fit.memory.breakdown import NoCountError
from fit.plan import Plan
from fit.search.choices import flash_attention_for
from fit.search.solver import solve
from fit.speed.workload import default_context
from fit.units import GIB, round_up, show_size

_LEAST_DEFAULT_CONTEXT = 4096
_CONTEXT_PRECISION = 0.02  # how near `--ctx max` comes to the true largest


def make_plan(job: Job, counter: MemoryCounter, *, remedies: bool = True) -> Plan:
    try:
        return _make_plan(job, counter if job.request.verify else None, None, remedies=remedies)
    except NoCountError as problem:
        return _make_plan(job, None, problem, remedies=remedies)


def _make_plan(job: Job, counter: MemoryCounter | None, problem: NoCountError | None, *, remedies: bool) -> Plan:
    plan = _solve(job, counter)
    advice = _remedies(plan, counter) if remedies and not plan.fits else ()
    reasons = choice_findings(plan) if plan.fits else ()
    findings = (*unverified_finding(plan, problem), *launch_findings(plan), *advice, *reasons)
    return replace(plan, findings=findings)


def _solve(job: Job, counter: MemoryCounter | None) -> Plan:
    def at(context: int) -> Plan:
        return solve(job, context, counter, flash_attention=flash_attention_for(job))

    asked = job.request.context
    trained = job.model.context_length or default_context(job.request.goal)
    if isinstance(asked, int):
        return at(asked)
    if asked == "max":
        longest = at(trained)
        return longest if longest.fits else _longest(at, longest)
    context = min(trained, default_context(job.request.goal))
    while not (plan := at(context)).fits and context > _LEAST_DEFAULT_CONTEXT:
        # If the weights alone are too much, go straight to the shortest.
        context = max(_LEAST_DEFAULT_CONTEXT, context // 2 if _context_could_help(plan) else 0)
    return plan


def _context_could_help(plan: Plan) -> bool:
    return plan.shortfall_bytes <= sum(use.needed_bytes - use.weights_bytes for use in plan.devices)


def _longest(at: Callable[[int], Plan], too_long: Plan) -> Plan:
    """Return the plan with the longest context that fits, or the shortest one if none does."""
    best = at(CELL_STEP)
    low, high = CELL_STEP, too_long.launch.settings.n_ctx_seq
    while best.fits and high - low > max(CELL_STEP, low * _CONTEXT_PRECISION):
        middle = (low + high) // 2 if high < 4 * low else int((low * high) ** 0.5)
        context = max(low + CELL_STEP, middle // CELL_STEP * CELL_STEP)
        if (plan := at(context)).fits:
            best, low = plan, context
        else:
            high = context
    return best


def _remedies(plan: Plan, counter: MemoryCounter | None) -> Iterator[Finding]:
    """Yield changes of one thing each, with which a whole new plan was made and did fit."""
    job, settings = plan.job, plan.launch.settings
    context = settings.context // settings.n_parallel

    def attempt(ram: int = job.rig.host.ram_bytes, **changes: Any) -> Plan:
        rig = replace(job.rig, host=replace(job.rig.host, ram_bytes=ram))
        request = replace(job.request, **{"context": context, **changes})
        try:
            return _solve(replace(job, rig=rig, request=request), counter)
        except NoCountError:  # what the engine cannot count is no remedy
            return plan

    if _context_could_help(plan):
        if context > CELL_STEP and (shorter := _longest(lambda tokens: attempt(context=tokens), plan)).fits:
            tokens = shorter.launch.settings.n_ctx_seq
            yield Finding(Code.REMEDY_CONTEXT, f"It fits with a context of {tokens}.", f"--ctx {tokens}")
        smaller = not cache_type_problem(job.model, "q8_0", flash_attention=bool(settings.flash_attention))
        if smaller and settings.cache_k in ("f32", "f16", "bf16") and attempt(cache_type="q8_0").fits:
            yield Finding(
                Code.REMEDY_CACHE_TYPE, "It fits with a q8_0 cache, at a small cost in quality.", "--cache-type q8_0"
            )
        if job.request.moe_cache and attempt(moe_cache=0).fits:
            yield Finding(Code.REMEDY_MOE_CACHE, "It fits without the expert cache.", "--moe-cache 0")
    if job.request.cpu_moe and attempt(cpu_moe=None).fits:
        yield Finding(
            Code.REMEDY_CPU_MOE, "It fits if the planner places the experts.", "Leave out --cpu-moe and --n-cpu-moe."
        )
    if short := plan.devices[-1].shortfall_bytes:
        enough = round_up(job.rig.host.ram_bytes + short, GIB)
        if ram := next((size for size in range(enough, enough + 3 * GIB, GIB) if attempt(size).fits), 0):
            more = show_size(ram - job.rig.host.ram_bytes)
            yield Finding(Code.REMEDY_RAM, f"It fits with {more} more RAM.", f"--ram {ram // GIB}GiB")
        if not job.request.allow_disk and (paging := attempt(allow_disk=True)).fits:
            message = f"It runs with weights paged from disk, at about {paging.speed.decode_tps:.2g} t/s (modelled)."
            yield Finding(Code.REMEDY_DISK, message, "--allow-disk")
