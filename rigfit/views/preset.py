"""Presets, for people and as JSON."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from rich.table import Table
from rich.text import Text

from fit.codes import Code
from fit.findings import error
from fit.plan import Plan
from fit.quoting import Shell
from rigfit.views.console import console, plain
from rigfit.views.findings import findings_list
from rigfit.views.plan import show_plan
from runtime.presets.preset import Preset


def _cards(preset: Preset) -> str:
    counts = Counter(preset.rig.gpu(name).card.name for name in preset.launch.placement.devices)
    return " + ".join(f"{count}×{card}" if count > 1 else card for card, count in counts.items()) or "CPU"


def _summary(preset: Preset) -> dict[str, object]:
    return {
        "name": preset.name,
        "path": str(preset.path),
        "model": preset.model.source,
        "context": preset.launch.settings.n_ctx_seq,
        "gpus": [preset.rig.gpu(name).card.name for name in preset.launch.placement.devices],
        "sampling": dict(preset.sampling),
        "extra_flags": list(preset.launch.extra_args),
    }


def preset_json(preset: Preset, plan: Plan) -> dict[str, object]:
    return {**plan.to_dict(), "preset": _summary(preset)}


def listing_json(folder: Path, presets: Mapping[str, Preset | str]) -> dict[str, object]:
    """A preset that cannot be read is given as the reason."""
    entries = [{"name": name, "error": it} if isinstance(it, str) else _summary(it) for name, it in presets.items()]
    return {"format": 1, "folder": str(folder), "presets": entries}


def show_listing(folder: Path, presets: Mapping[str, Preset | str]) -> None:
    out = console()
    if not presets:
        out.print("No presets yet. Make one with: rigfit plan MODEL --save NAME")
        return
    table = Table(box=None, pad_edge=False)
    table.add_column("Name", style="bold", no_wrap=True)
    for heading in ("Model", "Runs on"):
        table.add_column(heading, overflow="fold")
    table.add_column("Context", justify="right")
    for name, preset in presets.items():
        if isinstance(preset, Preset):
            context = f"{preset.launch.settings.n_ctx_seq:,}"
            table.add_row(name, plain(preset.model.name), plain(_cards(preset)), context)
        else:
            table.add_row(name, Text("cannot be read", style="red"))
    out.print(table)
    if problems := [error(Code.BAD_PRESET, reason) for reason in presets.values() if isinstance(reason, str)]:
        out.print(findings_list(problems))
    out.print(Text(f"In {plain(folder)}", style="dim"), soft_wrap=True)


def show_preset(preset: Preset, plan: Plan, shell: Shell | None = None) -> None:
    console().print(
        Text.assemble((f"Preset {plain(preset.name)}", "bold"), f", in {plain(preset.path)}"), soft_wrap=True
    )
    show_plan(plan, shell=shell)
