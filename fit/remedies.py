"""What would make a plan fit. Each remedy changes one thing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fit.codes import Code
from fit.context import longest_context
from fit.findings import Finding
from fit.job import Job
from fit.llamacpp.flash_attention import cache_type_problem
from fit.plan import Plan
from fit.search.feedback import Feedback
from fit.search.solver import can_fit, solve
from fit.units import GIB, round_up, show_size

_RAM_SIZES_TRIED = 4


def remedies(plan: Plan, feedback: Feedback) -> Iterator[Finding]:
    """Yield the changes with which a launch fits, by the estimate as the engine has corrected it."""
    feedback = feedback.cautious()
    if _context_could_help(plan):
        yield from _smaller_caches(plan, feedback)
    job, context = plan.job, _context(plan)
    if job.request.cpu_moe and can_fit(_asking(job, cpu_moe=None), context, feedback):
        yield Finding(
            Code.REMEDY_CPU_MOE, "It fits if the planner places the experts.", "Leave out --cpu-moe and --n-cpu-moe."
        )
    if plan.devices[-1].shortfall_bytes:
        yield from _more_ram(plan, feedback)


def _context(plan: Plan) -> int:
    return plan.launch.settings.context // plan.launch.settings.n_parallel


def _asking(job: Job, **changes: Any) -> Job:
    return replace(job, request=replace(job.request, **changes))


def _context_could_help(plan: Plan) -> bool:
    return plan.shortfall_bytes <= sum(use.needed_bytes - use.weights_bytes for use in plan.devices)


def _smaller_caches(plan: Plan, feedback: Feedback) -> Iterator[Finding]:
    job, settings, context = plan.job, plan.launch.settings, _context(plan)
    tokens = longest_context(lambda tokens: tokens < context and can_fit(job, tokens, feedback), context)
    if tokens:
        yield Finding(Code.REMEDY_CONTEXT, f"It fits with a context of {tokens}.", f"--ctx {tokens}")
    may_quantize = not cache_type_problem(job.model, "q8_0", flash_attention=bool(settings.flash_attention))
    is_wider = settings.cache_k in ("f32", "f16", "bf16")
    if may_quantize and is_wider and can_fit(_asking(job, cache_type="q8_0"), context, feedback):
        message = "It fits with a q8_0 cache, at a small cost in quality."
        yield Finding(Code.REMEDY_CACHE_TYPE, message, "--cache-type q8_0")
    if job.request.moe_cache and can_fit(_asking(job, moe_cache=0), context, feedback):
        yield Finding(Code.REMEDY_MOE_CACHE, "It fits without the expert cache.", "--moe-cache 0")


def _more_ram(plan: Plan, feedback: Feedback) -> Iterator[Finding]:
    job, context = plan.job, _context(plan)
    host = job.rig.host
    size = round_up(host.ram_bytes + plan.devices[-1].shortfall_bytes, GIB)
    for step in range(_RAM_SIZES_TRIED):
        if can_fit(replace(job, rig=replace(job.rig, host=replace(host, ram_bytes=size))), context, feedback):
            message = f"It fits with {show_size(size - host.ram_bytes)} more RAM."
            yield Finding(Code.REMEDY_RAM, message, f"--ram {size // GIB}GiB")
            break
        size += 2**step * GIB
    if not job.request.allow_disk:
        paging = solve(_asking(job, allow_disk=True), context, feedback, counted=False)
        if paging.fits:
            message = f"It runs with weights paged from disk, at about {paging.speed.decode_tps:.2g} t/s (modelled)."
            yield Finding(Code.REMEDY_DISK, message, "--allow-disk")
