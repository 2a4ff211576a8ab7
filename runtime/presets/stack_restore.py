"""From a stored stack back to its plans: as it was saved, or checked against this machine as it is now."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fit.engine import Engine
from fit.hardware.devices import with_only
from fit.hardware.rig import Rig
from fit.memory.breakdown import DeviceMemory
from fit.plan import Plan
from fit.stack import Member, Stack
from gguf_tools.errors import DoesNotFitError
from runtime.presets.drift import this_machine, with_cores_here, within
from runtime.presets.preset import Preset
from runtime.presets.restore import plan_from_preset, require_consent, saved_plan
from runtime.presets.stack import StoredStack


def saved_stack(stored: StoredStack, engine: Engine) -> Stack:
    """Return the stack on its own rig, whether or not that rig or the models are here."""
    plans = [saved_plan(_with_its_ram(preset), engine) for preset in stored.members]
    return _stack(stored, stored.rig, plans)


def held_stack(stored: StoredStack, engine: Engine, program: Path) -> Stack:
    """Return the stack counted again for this machine. Raise DoesNotFitError if it no longer holds."""
    plans = [with_cores_here(plan_from_preset(preset, engine, llama_server=str(program))) for preset in stored.members]
    rig = _shared_rig(plans)
    stack = _stack(stored, rig, [_paging_as_saved(*pair) for pair in zip(stored.members, plans, strict=True)])
    if not stack.fits:
        listed = "".join(f"\n  - {finding.message}" for finding in stack.findings)
        raise DoesNotFitError(
            f"The stack {stored.name} no longer holds, so nothing was loaded:{listed}\n"
            "Pass --replan to plan it afresh for this machine as it is now."
        )
    return stack


def rig_here(stored: StoredStack, program: Path) -> Rig:
    """Return this machine as it is now, within the stack's rig if that was described."""
    for preset in stored.members:
        require_consent(preset)
    placements = [preset.launch.placement for preset in stored.members]
    used = tuple(dict.fromkeys(name for placement in placements for name in placement.devices))
    now = this_machine(stored.rig, replace(placements[0], devices=used), str(program))
    return now if stored.rig.detected else within(stored.rig, now)


def _stack(stored: StoredStack, rig: Rig, plans: Sequence[Plan]) -> Stack:
    return Stack(rig, tuple(Member(preset.name, plan) for preset, plan in zip(stored.members, plans, strict=True)))


def _shared_rig(plans: Sequence[Plan]) -> Rig:
    """Return the rig with every card that a plan may use. Each has looked at the machine, and the least counts."""
    rigs = [plan.job.rig for plan in plans]
    seen = sorted((gpu for rig in rigs for gpu in rig.gpus), key=lambda gpu: -gpu.free_bytes)
    cards = {gpu.name: gpu for gpu in seen}
    rig = min(rigs, key=lambda rig: rig.host.ram_bytes)
    return with_only(rig, sorted(cards.values(), key=lambda gpu: gpu.name))


def _saved_host(preset: Preset) -> DeviceMemory:
    return preset.outcome.devices[-1]


def _with_its_ram(preset: Preset) -> Preset:
    """A model that pages from disk was planned on its share of the RAM."""
    if not _saved_host(preset).paged_bytes:
        return preset
    host = replace(preset.rig.host, ram_bytes=min(preset.rig.host.ram_bytes, _saved_host(preset).free_bytes))
    return replace(preset, rig=replace(preset.rig, host=host))


def _paging_as_saved(preset: Preset, plan: Plan) -> Plan:
    """Return the plan of a model that pages from disk within its share of the RAM, and any other as it is."""
    *cards, host = plan.devices
    if not (_saved_host(preset).paged_bytes and plan.job.request.allow_disk):
        return plan
    over = max(0, host.needed_bytes - _saved_host(preset).needed_bytes)
    return replace(plan, devices=(*cards, replace(host, paged_bytes=min(host.weights_bytes, host.paged_bytes + over))))
