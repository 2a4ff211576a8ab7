"""`rigfit plan` for a preset, and for several models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fit.codes import Code
from fit.engine import Engine
from fit.findings import Finding
from fit.llamacpp.sampling import Sampling
from fit.plan import Plan
from fit.stack import Stack
from rigfit.cli.options import PlanningOptions, RigOptions
from rigfit.cli.preset_options import SaveOptions
from runtime.engine.llama_server import find_llama_server, read_engine
from runtime.presets.export import with_sampling
from runtime.presets.folder import names_preset
from runtime.presets.preset import Preset
from runtime.presets.program import program_for
from runtime.presets.replanning import planned_again, with_extra_flags
from runtime.presets.restore import saved_plan
from runtime.presets.stack import StoredStack
from runtime.presets.stacking import Named, rig_of_presets, stacked
from runtime.presets.store import open_stored, save_stack


@dataclass(frozen=True)
class PlanOptions:
    rig: RigOptions
    request: PlanningOptions
    saving: SaveOptions
    sampling: Sampling
    llama_server: str | None


def plan_and_save(sources: Sequence[str], options: PlanOptions) -> tuple[Plan | Stack, Path | None]:
    """Return the plan or the stack, and where it was saved, if it was."""
    named = [open_stored(source) if names_preset(source) else source for source in sources]
    engine, findings = _engine(named, options.llama_server)
    if len(named) == 1 and isinstance(named[0], Preset):
        plan, path = _preset(named[0], engine, options)
        return replace(plan, findings=(*findings, *plan.findings)), path
    stack, path = _stack(named, engine, options)
    return replace(stack, notes=(*findings, *stack.notes)), path


def _engine(named: Sequence[Named], llama_server: str | None) -> tuple[Engine, list[Finding]]:
    """Return the llama-server that an option names, or else the first that a preset was planned for."""
    presets = [one.members[0] if isinstance(one, StoredStack) else one for one in named if not isinstance(one, str)]
    preset = next((preset for preset in presets if preset.program), None)
    program, findings = program_for(preset, llama_server) if preset else (find_llama_server(llama_server), [])
    return read_engine(program), findings


def _preset(preset: Preset, engine: Engine, options: PlanOptions) -> tuple[Plan, Path | None]:
    saving = options.saving
    plan = _unchanged_launch(preset, engine, options)
    if plan is None:
        rig = options.rig.resolve(engine.program, base=preset.rig)
        plan = planned_again(preset, rig, options.request.resolve(preset.request), engine)
    path = saving.store(plan, options.sampling, preset) if saving.save and plan.fits else None
    plan = with_extra_flags(plan, preset.launch.extra_args, saving.extra_flags())
    return with_sampling(plan, {**preset.sampling, **options.sampling}), path


def _unchanged_launch(preset: Preset, engine: Engine, options: PlanOptions) -> Plan | None:
    """Return the saved plan if only sampling or flags are to change: it may have been tuned, or placed by hand."""
    changes_launch = options.rig.given or options.request.given or options.llama_server
    if changes_launch or not (options.sampling or options.saving.extra):
        return None
    plan = saved_plan(preset, engine)
    return None if any(finding.code == Code.MODEL_NOT_AT_HAND for finding in plan.findings) else plan


def _stack(named: Sequence[Named], engine: Engine, options: PlanOptions) -> tuple[Stack, Path | None]:
    base, owner = rig_of_presets(named) or (None, "")
    rig = options.rig.resolve(engine.program, base=base)
    result = stacked(named, rig, options.request.resolve, engine)
    stack, saving = result.stack, options.saving
    if base and not options.rig.given:
        note = Finding(Code.RIG_OF_PRESET, f"The rig is that of {owner}.", "--rig FILE or --gpu names another.")
        stack = replace(stack, notes=(*stack.notes, note))
    members = [
        replace(one, plan=with_extra_flags(one.plan, one.plan.launch.extra_args, saving.extra_flags()))
        for one in stack.members
    ]
    sampling = {one.name: {**result.sampling.get(one.name, {}), **options.sampling} for one in members}
    path = None
    if saving.save and stack.fits:
        edits = named[0].path if isinstance(named[0], StoredStack) else None
        path = save_stack(
            saving.save, replace(stack, members=tuple(members)), sampling, force=saving.force, edits=edits
        )
    shown = [replace(one, plan=with_sampling(one.plan, sampling[one.name])) for one in members]
    return replace(stack, members=tuple(shown)), path
