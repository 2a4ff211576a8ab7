"""Planning a preset again, so that all that no option names stays as it is."""

from collections.abc import Sequence
from dataclasses import replace

from fit.engine import Engine
from fit.hardware.rig import Rig
from fit.launch import Settings
from fit.llamacpp.options import from_arguments
from fit.plan import Plan
from fit.request import Request
from runtime.planning import assess_launch, plan_job, prepare_job
from runtime.presets.preset import Preset

# No option sets these and the planner never changes them, so a preset has them only by an edit.
_BY_HAND = ("unified_cache", "swa_full", "offload_cache", "pinned", "draft_cache_k", "draft_cache_v")


def set_by_hand(preset: Preset) -> dict[str, object]:
    usual = Settings(context=1, threads=1, batch_threads=1)
    settings = preset.launch.settings
    return {name: value for name in _BY_HAND if (value := getattr(settings, name)) != getattr(usual, name)}


def planned_again(preset: Preset, rig: Rig, request: Request, engine: Engine) -> Plan:
    """Return the plan for `request`, which is the preset's with the options laid over it."""
    job = prepare_job(preset.model.source, rig, request, engine)
    plan = plan_job(job.asking(context=request.context or preset.launch.settings.context_per_slot), advice=True)
    plan = replace(plan, job=plan.job.asking(context=request.context))
    if plan.fits and (by_hand := set_by_hand(preset)):
        settings = replace(plan.launch.settings, **by_hand)  # type: ignore[arg-type]
        return assess_launch(plan.job, replace(plan.launch, settings=settings))
    return plan


def with_extra_flags(plan: Plan, *layers: Sequence[str]) -> Plan:
    """Return the plan with these extra flags. One of a later layer takes the place of the same flag before it."""
    kept = from_arguments(())
    for words in layers:
        flags = from_arguments(words)
        kept = [*(flag for flag in kept if flag.name not in {new.name for new in flags}), *flags]
    extra_args = tuple(word for flag in kept for word in flag.words)
    return replace(plan, launch=replace(plan.launch, extra_args=extra_args))
