"""A preset for other tools. Each format has its own quoting, and refuses a word that it cannot hold."""

import json
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from fit.llamacpp.options import Given, from_arguments
from fit.llamacpp.sampling import sampling_flags
from fit.plan import Plan
from fit.quoting import Shell, ShellCommand, command_text
from gguf_tools.errors import InputError
from runtime.presets.preset import Preset

# Control characters, what YAML and Python take for line ends, and the bytes of a path that are not UTF-8.
_UNWRITABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Format(StrEnum):
    SHELL = "shell"
    INI = "ini"
    LLAMA_SWAP = "llama-swap"
    SYSTEMD = "systemd"
    PYTHON = "python"
    POWERSHELL = "powershell"
    BAT = "bat"


SCRIPT_FORMATS = {Shell.POSIX: Format.SHELL, Shell.POWERSHELL: Format.POWERSHELL, Shell.CMD: Format.BAT}


@dataclass(frozen=True)
class _Command:
    name: str
    env: Mapping[str, str]
    start: tuple[str, ...]  # the program, after numactl and its options if there are any
    flags: tuple[Given, ...]
    unset: tuple[str, ...]
    on_windows: bool

    def for_shell(self) -> ShellCommand:
        return ShellCommand(self.start, [word for flag in self.flags for word in flag.words], self.env, self.unset)

    def lines(self, quote: Callable[[str], str]) -> list[str]:
        return [" ".join(map(quote, words)) for words in (self.start, *(flag.words for flag in self.flags))]


def with_sampling(plan: Plan, sampling: Mapping[str, float | int]) -> Plan:
    """Return the plan with the sampling settings among llama-server's flags."""
    extra_args = (*sampling_flags(sampling), *plan.launch.extra_args)
    return replace(plan, launch=replace(plan.launch, extra_args=extra_args))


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
    argv = with_sampling(plan, preset.sampling).argv
    if form is not Format.INI:  # a router gives each model an address of its own
        argv += ["--host", "127.0.0.1"]
    if port is not None and form in (*SCRIPT_FORMATS.values(), Format.SYSTEMD):
        argv += ["--port", str(port)]
    # A preset's file may have any name, and the name goes into comments and headers.
    name = re.sub(r"[^\w.+-]", "_", preset.name)
    on_windows = form in (Format.POWERSHELL, Format.BAT) or (form is Format.LLAMA_SWAP and shell is not Shell.POSIX)
    wrapper = () if on_windows else plan.prefix  # numactl is Linux's
    start = (*wrapper, program, *plan.job.engine.subcommand)
    command = _Command(name, plan.env, start, tuple(from_arguments(argv)), tuple(plan.unset), on_windows)
    for word in (*command.env.values(), *command.start, *argv):
        if _UNWRITABLE.search(word):
            raise _cannot_hold(form, word, "a control character, a line break or a byte that is not UTF-8")
    writers = {
        Format.SHELL: _shell,
        Format.POWERSHELL: _powershell,
        Format.BAT: _bat,
        Format.INI: _ini,
        Format.LLAMA_SWAP: _llama_swap,
        Format.SYSTEMD: _systemd,
    }
    line_end = "\r\n" if form is Format.BAT else "\n"
    return "".join(line + line_end for line in writers[form](command))


def _cannot_hold(form: Format, word: str, what: str) -> InputError:
    return InputError(f"The {form} format cannot hold {word[:200]!r}, which has {what}. Rename it or link to it.")


def _shell(command: _Command) -> list[str]:
    return [
        "#!/bin/sh",
        f"# The rigfit preset {command.name}. Arguments are passed on to llama-server.",
        *(f"export {name}={shlex.quote(value)}" for name, value in command.env.items()),
        "exec " + " \\\n  ".join([*command.lines(shlex.quote), '"$@"']),
    ]


def _powershell(command: _Command) -> list[str]:
    text = command_text(command.for_shell(), Shell.POWERSHELL, width=0)
    comment = f"# The rigfit preset {command.name}. Arguments are passed on to llama-server."
    mark = "" if (comment + text).isascii() else "\ufeff"  # without it, Windows PowerShell reads the ANSI code page
    return [mark + comment, *f"{text} @args".split("\n"), "exit $LASTEXITCODE"]


def _bat(command: _Command) -> list[str]:
    text = command_text(command.for_shell(), Shell.CMD, width=0, batch_file=True)
    code_page = [] if text.isascii() else ["chcp 65001 >nul"]  # cmd reads the lines after it as UTF-8
    return [
        "@echo off",
        "setlocal DisableDelayedExpansion",
        *code_page,
        f"rem The rigfit preset {command.name}. Arguments are passed on to llama-server.",
        *f"{text} %*".split("\n"),
    ]


def _ini(command: _Command) -> list[str]:
    """There is no quoting, `;` and `#` start a comment anywhere, and a repeated key replaces (common/preset.cpp)."""
    values: dict[str, str] = {}
    for flag in command.flags:
        names = (flag.option.names if flag.positive else flag.option.negations) if flag.option else (flag.spelling,)
        key, value = names[0].lstrip("-"), flag.value if flag.values else "true"
        if re.search(r"[;#]|^ | $", value):
            raise _cannot_hold(Format.INI, value, "a ; or a #, or a space at one end")
        if key in values and key in ("override-tensor", "lora"):
            value = f"{values[key]},{value}"
        elif key in values and values[key] != value:
            raise InputError(f"A router INI cannot hold {flag.spelling} twice. Export the preset in another format.")
        values[key] = value
    start = [*(f"{name}={shlex.quote(value)}" for name, value in command.env.items()), *map(shlex.quote, command.start)]
    return [
        f"; The rigfit preset {command.name}. It was planned with the cards to itself, so start the router with:",
        f";   {' '.join(start)} --models-max 1 --models-preset THIS-FILE",
        f"[{command.name}]",
        *(f"{key} = {value}" for key, value in values.items()),
    ]


def _llama_swap(command: _Command) -> list[str]:
    """It expands ${...} wherever it stands, then splits as its system does (its internal/config/commands.go)."""

    def quote(word: str) -> str:
        if "${" in word:
            raise _cannot_hold(Format.LLAMA_SWAP, word, "a ${, where a macro begins")
        return subprocess.list2cmdline([word]) if command.on_windows else shlex.quote(word)

    env = [f"      - {json.dumps(f'{name}={value}')}" for name, value in command.env.items()]
    return [
        f"# The rigfit preset {command.name}, for llama-swap's config.yaml.",
        "models:",
        f"  {json.dumps(command.name, ensure_ascii=False)}:",
        "    cmd: |",
        *(f"      {line}" for line in command.lines(quote)),
        "      --port ${PORT}",
        *(["    env:", *env] if env else []),
    ]


def _unit_word(word: str) -> str:
    """Quote as systemd.syntax(7) asks. A specifier is expanded even within quotes."""
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return word if re.fullmatch(r"[\w/.,:=+-]+", word) else f'"{escaped}"'


def _systemd(command: _Command) -> list[str]:
    # `env` looks the program up on PATH, and takes a path with characters that systemd refuses in an executable's.
    if "=" in command.start[0]:
        raise _cannot_hold(Format.SYSTEMD, command.start[0], "a =")
    lines = command.lines(lambda word: _unit_word(word.replace("$", "$$")))
    return [
        f"# Save as ~/.config/systemd/user/{command.name}.service, then: systemctl --user enable --now {command.name}",
        "[Unit]",
        f"Description=llama-server with the rigfit preset {command.name}",
        "",
        "[Service]",
        *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in command.env.items()),
        "ExecStart=/usr/bin/env " + " \\\n  ".join(lines),
        "Restart=on-failure",
        "RestartSec=10",
        "",
        "[Install]",
        "WantedBy=default.target",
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
