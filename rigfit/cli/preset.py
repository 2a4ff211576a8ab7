"""`rigfit preset list|show|export|remove`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fit.findings import Severity
from fit.plan import Plan
from gguf_tools.atomic import write_atomically
from gguf_tools.errors import InputError
from rigfit.cli.options import Json, LlamaServer, ShellOption
from rigfit.views.console import plain, print_json
from rigfit.views.plan import SYSTEM_SHELL
from rigfit.views.preset import listing_json, preset_json, show_listing, show_preset
from rigfit.views.serve import show_findings
from runtime.engine.llama_server import read_engine
from runtime.presets.export import SCRIPT_FORMATS, Format, export, with_sampling
from runtime.presets.folder import preset_folder, preset_names, remove_preset
from runtime.presets.preset import Preset
from runtime.presets.program import program_for
from runtime.presets.restore import saved_plan
from runtime.presets.store import open_preset

PresetArgument = Annotated[str, typer.Argument(metavar="PRESET", help="A preset's name or file.")]


def _opened(name: str) -> Preset | str:
    """One damaged file must not hide the others."""
    try:
        return open_preset(name)
    except (InputError, OSError) as error:
        return str(error)


def _plan_of(preset: Preset, llama_server: str | None) -> Plan:
    program, findings = program_for(preset, llama_server)
    plan = saved_plan(preset, read_engine(program))
    return replace(plan, findings=(*findings, *plan.findings))


def list_presets(as_json: Json = False) -> None:
    """List the saved presets."""
    presets = {name: _opened(name) for name in preset_names()}
    if as_json:
        print_json(listing_json(preset_folder(), presets))
    else:
        show_listing(preset_folder(), presets)


def show(
    source: PresetArgument, llama_server: LlamaServer = None, shell: ShellOption = None, as_json: Json = False
) -> None:
    """Show a preset's plan, on the rig that it was made for."""
    preset = open_preset(source)
    plan = with_sampling(_plan_of(preset, llama_server), preset.sampling)
    if as_json:
        print_json(preset_json(preset, plan))
    else:
        show_preset(preset, plan, shell)
    if not plan.fits:
        raise typer.Exit(1)


def export_preset(
    source: PresetArgument,
    form: Annotated[
        Format | None, typer.Option("--format", case_sensitive=False, help="What to write. Default: a script.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=1, max=65535, help="For a script or a unit.")
    ] = None,
    llama_server: LlamaServer = None,
    shell: ShellOption = None,
) -> None:
    """Write a preset as a script, a batch file, a router INI, a llama-swap entry, a systemd unit or Python."""
    shell = shell or SYSTEM_SHELL
    form = form or SCRIPT_FORMATS[shell]
    preset = open_preset(source)
    plan = _plan_of(preset, llama_server)
    data = export(preset, plan, form, plan.job.engine.command[0], port, shell).encode()
    show_findings([finding for finding in plan.findings if finding.severity is not Severity.NOTE])
    if not plan.fits and (plan.verified or not preset.outcome.verified):  # room left for doubt is no disproof
        sys.stderr.write(f"rigfit: {plain(preset.name)} does not fit its own rig. `rigfit preset show` says why.\n")
        raise typer.Exit(1)
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        write_atomically(output.expanduser(), data, overwrite=force, mode=0o777 if form is Format.SHELL else 0o666)
    except FileExistsError:
        raise InputError(f"{output} exists. Pass --force to replace it.") from None


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A saved preset's name.")]) -> None:
    """Delete a saved preset."""
    remove_preset(name)
    sys.stderr.write(f"Removed the preset {name}.\n")


def register(app: typer.Typer) -> None:
    presets = typer.Typer(no_args_is_help=True, help="List, show, export and remove presets. `plan --save` makes them.")
    presets.command("list")(list_presets)
    presets.command("show")(show)
    presets.command("export")(export_preset)
    presets.command("remove")(remove)
    app.add_typer(presets, name="preset")
