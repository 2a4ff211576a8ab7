"""What every export is written from: the command of each model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from fit.llamacpp.options import Given, from_arguments
from fit.plan import Plan
from fit.quoting import Shell, ShellCommand
from gguf_tools.errors import InputError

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
    COMPOSE = "compose"


@dataclass(frozen=True)
class Command:
    name: str
    plan: Plan
    start: tuple[str, ...]  # the program, after numactl and its options if there are any
    flags: tuple[Given, ...]
    on_windows: bool = False

    @property
    def env(self) -> Mapping[str, str]:
        return self.plan.env

    @property
    def words(self) -> list[str]:
        return [word for flag in self.flags for word in flag.words]

    def with_flags(self, *words: str) -> "Command":
        return replace(self, flags=(*self.flags, *from_arguments(words)))

    def with_alias(self) -> "Command":
        """Return it with the name that clients see, which is otherwise the model's file."""
        return self if any(flag.name == "--alias" for flag in self.flags) else self.with_flags("--alias", self.name)

    def for_shell(self) -> ShellCommand:
        return ShellCommand(self.start, self.words, self.env, tuple(self.plan.unset))

    def lines(self, quote: Callable[[str], str]) -> list[str]:
        return [" ".join(map(quote, words)) for words in (self.start, *(flag.words for flag in self.flags))]


@dataclass(frozen=True)
class Export:
    name: str
    commands: tuple[Command, ...]
    port: int | None = None
    is_stack: bool = False

    @property
    def title(self) -> str:
        return f"rigfit {'stack' if self.is_stack else 'preset'} {self.name}"


def safe_name(name: str) -> str:
    """A preset's file may have any name, and the name goes into comments and headers."""
    return re.sub(r"[^\w.+-]", "_", name)


def command_for(name: str, plan: Plan, form: Format, program: str, shell: Shell = Shell.POSIX) -> Command:
    on_windows = form in (Format.POWERSHELL, Format.BAT) or (form is Format.LLAMA_SWAP and shell is not Shell.POSIX)
    wrapper = () if on_windows else plan.prefix  # numactl is Linux's
    start = (*wrapper, program, *plan.job.engine.subcommand)
    for word in (*plan.env.values(), *start, *plan.argv):
        if _UNWRITABLE.search(word):
            raise cannot_hold(form, word, "a control character, a line break or a byte that is not UTF-8")
    return Command(safe_name(name), plan, start, tuple(from_arguments(plan.argv)), on_windows)


def address_flags(port: int | None) -> list[str]:
    return ["--host", "127.0.0.1", *(() if port is None else ("--port", str(port)))]


def cannot_hold(form: Format, word: str, what: str) -> InputError:
    return InputError(f"The {form} format cannot hold {word[:200]!r}, which has {what}. Rename it or link to it.")
