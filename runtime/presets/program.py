"""The llama-server that a preset was planned for."""

from pathlib import Path

from fit.codes import Code
from fit.findings import Finding, warning
from runtime.engine.findings import engine_findings
from runtime.engine.llama_server import find_llama_server, read_engine
from runtime.presets.folder import preset_folder
from runtime.presets.preset import Preset


def remembered_program(preset: Preset | None, on_path: Path | None) -> tuple[Path | None, list[Finding]]:
    """Return the preset's llama-server if it is still there and may be run, and else why not."""
    if preset is None or not preset.program:
        return None, []
    program = Path(preset.program)
    ours = preset.path is not None and preset.path.parent == preset_folder()
    if not program.is_file():
        problem = "which is no longer there"
    elif ours or program == on_path:
        return program, []
    else:
        problem = "but a file from outside the presets' folder may not choose a program to run"
    message = f"The preset {preset.name} was planned for {program}, {problem}."
    return None, [warning(Code.OTHER_PROGRAM, message, "Name a llama-server with --llama-server PATH.")]


def program_for(preset: Preset, named: str | None) -> tuple[Path | None, list[Finding]]:
    """Return the llama-server that an option names, or else the preset's, or else the one on PATH."""
    if named:
        return find_llama_server(named), []
    on_path = find_llama_server(None)
    remembered, findings = remembered_program(preset, on_path)
    if remembered is None and preset.outcome.verified and (unusable := engine_findings(read_engine(on_path))):
        return None, findings + unusable  # it would not be started, so it is no reason to doubt the count
    return remembered or on_path, findings
