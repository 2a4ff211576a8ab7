"""A preset or a stack for other tools. Each format has its own quoting, and refuses a word that it cannot hold."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from fit.llamacpp.sampling import sampling_flags
from fit.plan import Plan
from fit.quoting import Shell, command_text
from fit.stack import Stack
from gguf_tools.errors import InputError
from runtime.presets.exports.command import Command, Export, Format, address_flags, command_for, safe_name
from runtime.presets.exports.compose import compose_file
from runtime.presets.exports.llama_swap import llama_swap_file
from runtime.presets.exports.router import ini_file
from runtime.presets.exports.systemd import unit_file
from runtime.presets.preset import Preset
from runtime.presets.stack import StoredStack

__all__ = ["SCRIPT_FORMATS", "Format", "export", "export_stack", "with_sampling"]

_FOR_ANY_NUMBER = {
    Format.INI: ini_file,
    Format.LLAMA_SWAP: llama_swap_file,
    Format.SYSTEMD: unit_file,
    Format.COMPOSE: compose_file,
}
SCRIPT_FORMATS = {Shell.POSIX: Format.SHELL, Shell.POWERSHELL: Format.POWERSHELL, Shell.CMD: Format.BAT}


def export(
    preset: Preset,
    plan: Plan,
    form: Format,
    program: str = "llama-server",
    port: int | None = None,
    shell: Shell = Shell.POSIX,
) -> str:
    """Return the file's text. `shell` tells on which system llama-swap will split its command."""
    if form is Format.PYTHON:
        return _python(preset)
    command = command_for(preset.name, with_sampling(plan, preset.sampling), form, program, shell)
    scripts = {Format.SHELL: _shell, Format.POWERSHELL: _powershell, Format.BAT: _bat}
    if form not in scripts:
        return _text(_FOR_ANY_NUMBER[form](Export(command.name, (command,), port)))
    lines = scripts[form](command.with_flags(*address_flags(port)))
    return _text(lines, "\r\n" if form is Format.BAT else "\n")


def export_stack(
    stored: StoredStack,
    stack: Stack,
    form: Format,
    program: str = "llama-server",
    port: int | None = None,
    shell: Shell = Shell.POSIX,
) -> str:
    """Return the text of a file that keeps all the models loaded at once."""
    if form not in _FOR_ANY_NUMBER:
        raise InputError(f"A stack has no {form} format. Give --format one of these: {', '.join(_FOR_ANY_NUMBER)}.")
    commands = tuple(
        command_for(preset.name, with_sampling(member.plan, preset.sampling), form, program, shell)
        for preset, member in zip(stored.members, stack.members, strict=True)
    )
    return _text(_FOR_ANY_NUMBER[form](Export(safe_name(stored.name), commands, port, is_stack=True)))


def with_sampling(plan: Plan, sampling: Mapping[str, float | int]) -> Plan:
    """Return the plan with the sampling settings among llama-server's flags."""
    extra_args = (*sampling_flags(sampling), *plan.launch.extra_args)
    return replace(plan, launch=replace(plan.launch, extra_args=extra_args))


def _text(lines: list[str], line_end: str = "\n") -> str:
    return "".join(line + line_end for line in lines)


def _shell(command: Command) -> list[str]:
    return [
        "#!/bin/sh",
        f"# The rigfit preset {command.name}. Arguments are passed on to llama-server.",
        *(f"export {name}={shlex.quote(value)}" for name, value in command.env.items()),
        "exec " + " \\\n  ".join([*command.lines(shlex.quote), '"$@"']),
    ]


def _powershell(command: Command) -> list[str]:
    text = command_text(command.for_shell(), Shell.POWERSHELL, width=0)
    comment = f"# The rigfit preset {command.name}. Arguments are passed on to llama-server."
    mark = "" if (comment + text).isascii() else "\ufeff"  # without it, Windows PowerShell reads the ANSI code page
    return [mark + comment, *f"{text} @args".split("\n"), "exit $LASTEXITCODE"]


def _bat(command: Command) -> list[str]:
    text = command_text(command.for_shell(), Shell.CMD, width=0, batch_file=True)
    code_page = [] if text.isascii() else ["chcp 65001 >nul"]  # cmd reads the lines after it as UTF-8
    return [
        "@echo off",
        "setlocal DisableDelayedExpansion",
        *code_page,
        f"rem The rigfit preset {command.name}. Arguments are passed on to llama-server.",
        *f"{text} %*".split("\n"),
    ]


def _python(preset: Preset) -> str:
    settings = [f"    {name}={value!r},\n" for name, value in preset.sampling.items()]
    return (
        "import rigfit\n\n"
        f"llama = rigfit.load({str(preset.path)!r})\n"
        "reply = llama.create_chat_completion(\n"
        '    messages=[{"role": "user", "content": "Hello!"}],\n'
        f"    max_tokens=64,\n{''.join(settings)})\n"
        'print(reply["choices"][0]["message"]["content"])\n'
    )
