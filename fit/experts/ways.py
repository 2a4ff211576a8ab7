"""The three ways to run experts that are in RAM, side by side."""

from collections.abc import Mapping
from dataclasses import replace

from fit.experts.cache import smallest_cache
from fit.launch import Launch
from fit.plan import ExpertWay, Plan, Way
from fit.search.candidate import Candidate
from fit.speed.prediction import predict

_ORDER: tuple[Way, ...] = ("cpu", "stream", "cache")


def compare_ways(plan: Plan, searched: Mapping[Way, Candidate]) -> tuple[ExpertWay, ...]:
    """Return nothing if no block on a card has all its experts in RAM."""
    job, chosen = plan.job, plan.launch
    launches = {name: (found.launch, not found.overflow) for name, found in searched.items()}
    for name, (launch, _) in launches.items():
        if launch.settings.moe_cache == chosen.settings.moe_cache:
            launches[name] = chosen, plan.fits
            break
    # If the user fixed the cache's size, the other ways are shown for the chosen placement.
    on_cpu, fits = launches.setdefault("cpu", (_with_cache(chosen, 0), plan.fits))
    if not (least := smallest_cache(job.model, on_cpu.placement, on_cpu.settings)):
        return ()
    launches.setdefault("stream", (_with_cache(on_cpu, least), fits))

    def way(name: Way, launch: Launch, fits: bool) -> ExpertWay:
        speed = predict(job, launch, plan.speed.depth)
        return ExpertWay(
            name, plan.speed if launch is chosen else speed, launch.settings.moe_cache, fits, launch is chosen
        )

    return tuple(way(name, *launches[name]) for name in _ORDER if name in launches)


def _with_cache(launch: Launch, size: int) -> Launch:
    return replace(launch, settings=replace(launch.settings, moe_cache=size, moe_cpu_share=0.0))
