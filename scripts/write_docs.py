"""Write the reference pages from the code, and with --picture the README's picture of a plan.

python -m scripts.write_docs [--picture]
"""

import inspect
import io
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from enum import EnumMeta
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

import typer.main
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from fit.codes import Code
from rigfit.cli.app import build_app

DOCS = Path(__file__).resolve().parent.parent / "docs"
PICTURED = ("plan", "example:kimi-k2.5", "--gpu", "8xP40", "--ram", "256GB")
_INTRODUCTION = """# Commands

<!-- Written by `python -m scripts.write_docs`. Change the commands' help, not this page. -->

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | It does not fit (JSON is still printed), or the engine failed |
| 2 | Bad input |

`rigfit --version` prints the version, and `rigfit --install-completion` sets up shell completion. `RIGFIT_HOME` moves
all that rigfit stores. [Models](models.md) has the forms of MODEL, and [Rigs](rigs.md) how sizes are read.
"""
_FINDINGS_INTRODUCTION = """# Finding codes

<!-- Written by `python -m scripts.write_docs`. Change fit/codes.py, not this page. -->

A finding is a reason, a warning or a remedy. Its `code` stays the same in every release, so a program can match on it.
Its message may change.
"""
_SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" xml:space="preserve">
<style>
.{unique_id}-matrix {{ font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace; font-size: {char_height}px }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


def commands(group: Any = None, path: str = "rigfit") -> Iterator[tuple[str, Any]]:
    if group is None:
        group = cast(Any, typer.main.get_command(build_app()))
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, EnumMeta):
        return [str(member) for member in cast(Iterable[object], annotation)]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _value(command: Any, parameter: Any) -> str:
    if getattr(parameter, "is_flag", False):
        return ""
    choices = _choices(inspect.signature(command.callback).parameters[parameter.name].annotation)
    return str(parameter.metavar or "|".join(choices) or parameter.name.upper())


def _table(command: Any, parameters: list[Any]) -> str:
    rows = ["| Argument | Meaning |", "|---|---|"]
    for parameter in parameters:
        name = ", ".join(word for word in parameter.opts if word.startswith("-"))
        cells = (f"`{f'{name} {_value(command, parameter)}'.strip()}`", parameter.help or "")
        rows.append("| {} | {} |".format(*(cell.replace("|", "\\|") for cell in cells)))
    return "\n".join(rows) + "\n"


def _panel(parameter: Any) -> str:
    return str(getattr(parameter, "rich_help_panel", None) or "")


def commands_page() -> str:
    """A group of options that several commands share is listed once, at the end."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for name, command in commands():
        for panel in dict.fromkeys(map(_panel, command.params)):
            table = _table(command, [one for one in command.params if _panel(one) == panel and not one.hidden])
            groups.setdefault(name, []).append((panel, table))
    every = [group for listed in groups.values() for group in listed]
    shared = dict.fromkeys(group for group in every if group[0] and every.count(group) > 1)
    parts = [_INTRODUCTION]
    for name, command in commands():
        parts += [f"## {name}\n", f"{' '.join(command.help.split())}\n"]
        for panel, table in groups.get(name, []):
            if (panel, table) not in shared:
                parts += [f"{panel}:\n", table] if panel else [table]
        if also := [panel.partition(" (")[0] for panel, table in groups.get(name, []) if (panel, table) in shared]:
            parts.append(f"It also takes the shared options: {', '.join(also)}.\n")
    parts.append("## Shared options\n")
    parts += [f"### {panel}\n\n{table}" for panel, table in shared]
    return "\n".join(parts)


def findings_page() -> str:
    rows = "".join(f"| `{code}` | {code.meaning} |\n" for code in sorted(Code))
    return f"{_FINDINGS_INTRODUCTION}\n| Code | Meaning |\n|---|---|\n{rows}"


def picture() -> str:
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env |= {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
    shown = subprocess.run([sys.executable, "-m", "rigfit", *PICTURED], env=env, capture_output=True, check=True)
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi("\n\n".join(shown.stdout.decode().split("\n\n")[:4])))  # down to the speed
    return console.export_svg(title=f"rigfit {' '.join(PICTURED)}", theme=MONOKAI, code_format=_SVG, unique_id="plan")


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(commands_page(), encoding="utf-8")
    (DOCS / "findings.md").write_text(findings_page(), encoding="utf-8")
    if "--picture" in sys.argv:
        (DOCS / "plan.svg").write_text(picture(), encoding="utf-8")
