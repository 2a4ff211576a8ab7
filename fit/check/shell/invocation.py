"""Finding the llama-server command in a script, with the variables and the `numactl` that it runs under."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fit.check.shell.expansion import Shell
from fit.check.shell.lexing import Statement, Word, statements
from fit.check.shell.windows import as_shell
from fit.codes import Code
from fit.findings import Finding, error, warning
from fit.launch import NumaPolicy
from gguf_tools.errors import InputError

MOST_NODES, MOST_STATEMENTS, MOST_VARIABLES = 1024, 3000, 500
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)
_PROGRAM = re.compile(r"(^|[/\\])(llama-(server|cli|bench)[\w.-]*|server(\.exe)?)$|llama\.cpp:server", re.IGNORECASE)
_UNKNOWN = re.compile(r"\$[\w({]|`")
_KEYWORDS = ("if", "then", "elif", "else", "do", "while", "until", "{", "!")
_DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_WRAPPERS = re.compile(
    r"(.*/)?(exec|eval|env|sudo|doas|nohup|setsid|time|nice|ionice|chrt|taskset|numactl|stdbuf|timeout|screen"
    r"|systemd-run|docker|podman|start|call)"
)
_NUMACTL = re.compile(r"(--interleave|-i|--cpunodebind|-N|--membind|-m)[= ]?(all|[0-9,-]+)(?= |$)")


@dataclass(frozen=True)
class Invocation:
    args: tuple[str, ...]  # llama-server's, without the program
    variables: Mapping[str, str] = field(default_factory=dict)  # those that the script gives it
    numa: NumaPolicy = field(default_factory=NumaPolicy)
    directory: str = ""  # where the script has changed to
    findings: tuple[Finding, ...] = ()


def read_words(words: Sequence[str]) -> Invocation:
    """Read a command that a shell has already split: the arguments alone, or with all that comes before them."""
    return _invocation(words) or Invocation(tuple(words))


def read_script(text: str, inherited: Mapping[str, str], folder: str) -> Invocation:
    """Return the first llama-server command of a script that lies in `folder`. Nothing is run, and nothing opened."""
    if "\0" in text:
        raise InputError("it is not a text file.")
    unix = re.sub(r"\r+\n?", "\n", text)
    shell_text = as_shell(unix)
    findings: list[Finding] = []
    if shell_text is None:
        findings += _layout_findings(text, unix)
        shell_text = re.sub(r"\\[^\S\n]+$", r"\\", unix, flags=re.MULTILINE)
    found = _Reader(Shell(inherited, folder)).invocations(shell_text)
    if not found:
        raise InputError("no llama-server command was found in it. Give the arguments after `rigfit check --`.")
    line, first = found[0]
    if len(found) > 1:
        message = f"The script has {len(found)} llama-server commands. This is about the first, on line {line}."
        findings.append(Finding(Code.SEVERAL_COMMANDS, message))
    return replace(first, findings=(*findings, *first.findings))


def _layout_findings(text: str, unix: str) -> Iterator[Finding]:
    if "\r" in text:
        message = "The script has Windows line ends (CRLF), on which a Unix shell breaks continued lines."
        yield warning(Code.SCRIPT_CRLF, message, "Convert it with dos2unix. It is read here as if you had.")
    if match := re.search(r"\\[^\S\n]+$", unix, re.MULTILINE):
        line = unix.count("\n", 0, match.start()) + 1
        message = f"Line {line} has a space after its backslash, so the command ends there."
        yield error(Code.BROKEN_CONTINUATION, message, "Take the space out. It is read here as if you had.")


class _Reader:
    """Follows a script from top to bottom. Conditions are not tested, so every branch counts."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._exported: set[str] = set()
        self._export_all = False
        self._directory = ""
        self._guesses: set[str] = set()  # what the script does that is not followed

    def invocations(self, text: str) -> list[tuple[int, Invocation]]:
        found: list[tuple[int, Invocation]] = []
        for count, statement in enumerate(statements(text)):
            if count >= MOST_STATEMENTS or len(self._shell.variables) > MOST_VARIABLES:
                raise InputError("it is too long to follow. Give the arguments after `rigfit check --`.")
            if found and statement.words[0].text.startswith("-"):
                line, last = found[-1]
                found[-1] = line, replace(last, findings=(*last.findings, _cut_off(statement.line)))
            elif invocation := self._follow(statement):
                found.append((statement.line, invocation))
        return found

    def _follow(self, statement: Statement) -> Invocation | None:
        words = list(statement.words)
        if words[0].text in ("if", "case"):
            self._guesses.add("its conditions are not tested, so the last value set counts")
        start = next((at for at, word in enumerate(words) if word.text not in _KEYWORDS), len(words))
        program = next((at for at in range(start, len(words)) if not _ASSIGNMENT.match(words[at].text)), None)
        if program is None or words[program].text in _DECLARATIONS:
            self._declare(words[start:])
            return None
        arguments = [argument for word in words[start:] for argument in self._shell.arguments(word.text)]
        self._builtin(arguments)
        invocation = _invocation(arguments)
        if invocation is None:
            return None
        exported = {name: " ".join(self._shell.variables[name][:1]) for name in sorted(self._exported)}
        invocation = replace(invocation, variables={**exported, **invocation.variables}, directory=self._directory)
        return replace(invocation, findings=(*invocation.findings, *self._doubts(invocation)))

    def _declare(self, words: Sequence[Word]) -> None:
        exports = self._export_all or any(word.text in ("export", "-x") for word in words[:2])
        for word in words:
            match = _ASSIGNMENT.match(word.text)
            name = match[1] if match else word.text
            if match:
                old = (self._shell.lookup(name) or []) if match[2] else []
                if word.items is None:
                    self._shell.variables[name] = ["".join(old) + self._shell.value(match[3])]
                else:
                    self._shell.variables[name] = old + [
                        new for item in word.items for new in self._shell.arguments(item)
                    ]
            if name in self._shell.variables and (exports or name in self._shell.inherited):
                self._exported.add(name)

    def _builtin(self, arguments: Sequence[str]) -> None:
        name, rest = (arguments[0].lower(), arguments[1:]) if arguments else ("", ())
        if name in ("cd", "pushd") and rest:
            absolute = re.match(r"[/\\]|\w:", rest[-1]) or not self._directory
            self._directory = rest[-1] if absolute else f"{self._directory}/{rest[-1]}"
        elif name == "unset":
            self._exported.difference_update(rest)
            self._shell.variables.update({variable: [] for variable in rest})
        elif name == "set" and rest and re.fullmatch(r"[-+]\w*a\w*", rest[0]):
            self._export_all = rest[0][0] == "-"
        elif name in ("source", "."):
            self._guesses.add("the files that it sources are not read")

    def _doubts(self, invocation: Invocation) -> Iterator[Finding]:
        if self._guesses:
            yield Finding(Code.SCRIPT_NOT_RUN, f"The script is read, not run: {'; '.join(sorted(self._guesses))}.")
        for name in sorted(self._shell.variables.keys() - invocation.variables.keys()):
            if name.startswith(("GGML_", "LLAMA_ARG_", "CUDA_VISIBLE", "CUDA_DEVICE")) and self._shell.variables[name]:
                yield warning(
                    Code.DEAD_VARIABLE, f"{name} is not exported, so llama-server never sees it.", "Export it."
                )


def _cut_off(line: int) -> Finding:
    message = f"The flags on line {line} never reach llama-server: the command has ended before them."
    return error(Code.BROKEN_CONTINUATION, message, "End each line above with a backslash, and move comments out.")


def _invocation(words: Sequence[str]) -> Invocation | None:
    start = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), None)
    if start is None or words[start].startswith("-"):
        return None
    last = len(words) if _WRAPPERS.fullmatch(words[start]) else start + 1
    program = next((at for at in range(start, last) if _is_program(words, at)), None)
    if program is None or {"--version", "--help", "-h", "--list-devices"} & set(words[program:]):
        return None
    before = words[:program]
    variables = {match[1]: match[3] for match in map(_ASSIGNMENT.match, before) if match}
    args, findings = _known_arguments(words[program + 1 :])
    return Invocation(args, variables, _numa_policy(before), findings=findings)


def _is_program(words: Sequence[str], at: int) -> bool:
    word, following = words[at], words[at + 1 : at + 2]
    if _ASSIGNMENT.match(word) or word.startswith("-") or (at and words[at - 1] in ("--name", "-S", "-dmS")):
        return False
    if _PROGRAM.search(word[-100:]):
        return bool(following) or "llama" in word
    # A program whose path is not known here, such as "$SERVER", shows itself by its flags.
    return bool(_UNKNOWN.match(word)) and any(flag in ("-m", "--model", "-hf") for flag in following)


def _known_arguments(words: Sequence[str]) -> tuple[tuple[str, ...], tuple[Finding, ...]]:
    """Leave out unknown variables that stand for whole flags. One that is a flag's value stays as it is."""
    lost = {at for at, word in enumerate(words) if _UNKNOWN.match(word) and not (at and words[at - 1].startswith("-"))}
    message = "Some arguments come from a variable or a command whose value is not known here. They are left out."
    findings = (warning(Code.UNKNOWN_VALUE, message, "Set the variable before you run rigfit."),) if lost else ()
    return tuple(word for at, word in enumerate(words) if at not in lost), findings


def _numa_policy(before: Sequence[str]) -> NumaPolicy:
    flags = dict(_NUMACTL.findall(" ".join(before).partition("numactl")[2]))
    if nodes := flags.get("--interleave") or flags.get("-i"):
        return NumaPolicy("interleave", _nodes(nodes))
    nodes = next(iter(flags.values()), "all")
    return NumaPolicy() if nodes == "all" else NumaPolicy("bind", _nodes(nodes))


def _nodes(text: str) -> tuple[int, ...]:
    spans = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", text[:200])
    return tuple(
        sorted({node for low, high in spans for node in range(int(low), min(int(high or low) + 1, MOST_NODES))})
    )
