"""The page of commands, from their help."""

import inspect
from collections.abc import Iterable, Iterator
from enum import EnumMeta
from typing import Any, Literal, cast, get_args, get_origin

import typer.main

from rigfit.cli.app import build_app

_INTRODUCTION = """# Commands

<!-- Written by `python -m scripts.write_docs`. Change the commands' help, not this page. -->

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | It does not fit (JSON is still printed), or the engine failed |
| 2 | Bad input |

`rigfit --version` prints the version, and `rigfit --install-completion` sets up shell completion. `RIGFIT_HOME` moves
all that rigfit stores. [Files](files.md#models) has the forms of MODEL, and [Describing a rig](rigs.md#sizes) says how
sizes are read.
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
