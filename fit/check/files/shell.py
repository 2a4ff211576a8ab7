"""The reader of shell scripts."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from tree_sitter import Node

from fit.check.files.arithmetic import holds
from fit.check.files.process import Process, Started, joined
from fit.check.files.reading import Reading, cannot_know
from fit.check.files.shell_syntax import descendants, line_of, parsed, text_of, words_after_redirections, words_of
from fit.check.files.shell_tests import negated, outcome_of, simple_test
from fit.check.files.shell_words import Words
from fit.check.files.unknown import is_unknown, unknown
from fit.check.files.wrappers import FOR_THE_SERVER
from fit.codes import Code
from fit.findings import Finding, error, warning

Outcome = bool | None  # whether a command succeeds; None if only running it would tell

_SPACE_AFTER_BACKSLASH = re.compile(r"\\[^\S\n]+$", re.MULTILINE)
_INLINE_COMMENT = re.compile(r"(?<=\s)` *#[^`\n]*`")  # the way to comment on a line that is continued
# A branch with nothing but these leaves the launch as it is, so its condition need not be known.
_BYSTANDERS = re.compile(r"echo|printf|cat|true|false|:|exit|sleep|mkdir|rm|touch|curl|wget|hf|huggingface-cli|logger")
# These set up a compiler's or Python's paths, and choose neither cards nor options.
_TOOLCHAIN_SCRIPT = re.compile(r"(^|/)(activate|setvars\.sh|oneapi-vars\.sh|conda\.sh|setup-env\.sh)$")


class _Exit(Exception):
    pass


class _Return(Exception):
    pass


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


_JUMPS = {"exit": _Exit, "return": _Return, "break": _Break, "continue": _Continue}


def read_shell(text: str, parent: Process, reading: Reading) -> Started:
    """Return the commands that a script would run. `parent.words` are its `$0` and its arguments."""
    findings = tuple(_layout_findings(text))
    shell = _Shell(replace(parent, findings=(*parent.findings, *findings)), reading)
    with suppress(_Exit, _Return, _Break, _Continue):
        shell.run(text)
    return Started(tuple(shell.processes))


def _unix(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text)


def _layout_findings(text: str) -> Iterator[Finding]:
    if "\r" in text:
        message = "The script has Windows line ends (CRLF), on which a Unix shell breaks continued lines."
        yield warning(Code.SCRIPT_CRLF, message, "Convert it with dos2unix. It is read here as if you had.")
    if match := _SPACE_AFTER_BACKSLASH.search(_unix(text)):
        line = match.string.count("\n", 0, match.start()) + 1
        message = f"Line {line} has a space after its backslash, so the command ends there."
        yield error(Code.BROKEN_CONTINUATION, message, "Take the space out. It is read here as if you had.")


class _Shell:
    def __init__(self, parent: Process, reading: Reading) -> None:
        self.processes: list[Process] = []
        self._parent = parent  # what the next process is like, but for its words, variables and directory
        self._reading = reading
        self._words = Words(parent, reading)
        self._exported = set(parent.variables)
        self._exports_all = False
        self._functions: dict[str, Node] = {}
        self._shadowed: dict[str, list[str] | None] = {}  # what the running function's `local` has covered
        self._optional_files: set[str] = set()  # those that the script has tested for

    def run(self, text: str) -> Outcome:
        root = parsed(_INLINE_COMMENT.sub("", _SPACE_AFTER_BACKSLASH.sub(r"\\", _unix(text))))
        for node in descendants(root):
            self._reading.step()
            if node.type == "variable_assignment" and (name := node.child_by_field_name("name")):
                value = node.child_by_field_name("value")
                if value is None or text_of(name) not in text_of(value):  # A="$A -x" adds to one from outside
                    self._words.own.add(text_of(name))
        return self._sequence(root.children)

    def _sequence(self, nodes: Sequence[Node]) -> Outcome:
        outcome: Outcome = True
        for node in nodes:
            if not node.is_named or node.type == "comment":
                continue
            if node.next_sibling and node.next_sibling.type == "&":
                with self._subshell(background=True):
                    outcome = self._statement(node)
            else:
                outcome = self._statement(node)
        return outcome

    def _statement(self, node: Node) -> Outcome:
        handlers: dict[str, Callable[[Node], Outcome]] = {
            "command": self._command,
            "variable_assignment": self._assignment,
            "declaration_command": self._declaration,
            "unset_command": self._unset,
            "function_definition": self._definition,
            "list": self._list,
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "c_style_for_statement": self._counted_loop,
            "while_statement": self._while,
            "test_command": self._test,
        }
        with self._reading.nested():
            if node.type in handlers:
                return handlers[node.type](node)
            if node.type == "negated_command":
                return negated(self._sequence(node.children))
            if node.type == "redirected_statement":
                return self._sequence(node.children_by_field_name("body"))
            if node.type in ("subshell", "pipeline"):
                with self._subshell(background=self._parent.background):
                    return self._sequence(node.children)
                return None
            if text_of(node).startswith("(("):
                self._forget(re.findall(r"(\w+) *(?:[-+*/]?=(?!=)|\+\+|--)", text_of(node)[:200]), node)
                return holds(self._words.formula(text_of(node)[2:-2]), self._words.get)
            return self._sequence(node.children)

    @contextmanager
    def _subshell(self, *, background: bool) -> Iterator[None]:
        before = self._parent, dict(self._words.variables), set(self._exported)
        self._parent = replace(self._parent, background=background)
        with suppress(_Exit):
            yield
        self._parent, self._words.variables, self._exported = before

    # Variables

    def _assignment(self, node: Node) -> Outcome:
        name = text_of(node.children[0])
        values = node.children_by_field_name("value")
        if "[" in name:
            return self._forget([name.partition("[")[0]], node)
        old = self._words.variables.get(name, []) if node.children[1].type == "+=" else []
        if values and values[0].type == "array":
            new = [*old, *self._words.split(words_of(values[0], values[0].named_children))]
        else:
            new = ["".join(old[:1]) + self._words.value(values), *old[1:]]
        self._reading.charged(" ".join(new))
        self._words.variables[name] = new
        if self._exports_all:
            self._exported.add(name)
        return None if any(map(is_unknown, new)) else True

    def _declaration(self, node: Node) -> Outcome:
        keyword = node.children[0].type
        options = "".join(text_of(child) for child in node.named_children if text_of(child).startswith("-"))
        for child in node.named_children:
            if child.type == "variable_assignment":
                names = [text_of(child.children[0])]
                self._shadow(names[0], keyword)
                self._assignment(child)
            else:
                names = [self._declared(word) for word in self._words.split([[child]]) if not word.startswith("-")]
            if keyword == "export" and "n" in options:
                self._exported.difference_update(names)
            elif keyword == "export" or "x" in options:
                self._exported.update(names)
        return True

    def _declared(self, word: str) -> str:
        """Follow `export "NAME=value"`, and return the name."""
        name, has_value, value = word.partition("=")
        if is_unknown(name):
            raise cannot_know(name, "sets variables")
        if has_value:
            self._words.variables[name] = [value]
        return name

    def _shadow(self, name: str, keyword: str) -> None:
        if keyword == "local":
            self._shadowed.setdefault(name, self._words.variables.get(name))

    def _unset(self, node: Node) -> Outcome:
        for name in map(text_of, node.named_children):
            self._words.variables.pop(name, None)
            self._words.own.add(name)
            self._exported.discard(name)
        return True

    def _forget(self, names: Sequence[str], node: Node) -> Outcome:
        for name in names:
            self._words.variables[name] = [unknown(f"${name} (set on line {line_of(node)})")]
        return None

    # Conditions and loops

    def _holds(self, condition: Sequence[Node]) -> bool:
        return self._decide(self._sequence(condition), condition[0]) if condition else True

    def _decide(self, outcome: Outcome, node: Node, suffix: str = "") -> bool:
        return self._reading.decide(outcome, f"`{text_of(node)[:80]}`{suffix} on line {line_of(node)}")

    def _matters(self, nodes: Sequence[Node]) -> bool:
        for node in (inner for outer in nodes for inner in descendants(outer)):
            self._reading.step()
            if node.type in ("variable_assignment", "declaration_command", "unset_command"):
                return True
            if node.type == "command_name" and not _BYSTANDERS.fullmatch(text_of(node)):
                return True
        return False

    def _test(self, node: Node) -> Outcome:
        with self._testing():
            return outcome_of(node, self._words, self._exists)

    @contextmanager
    def _testing(self) -> Iterator[None]:
        self._words.testing = True
        yield
        self._words.testing = False

    def _exists(self, path: str) -> Outcome:
        """A file that is not here may be on the machine that the script is for."""
        self._optional_files.add(path)
        here = self._process(()).host_path(path)
        return True if here and self._reading.files.exists(here) else None

    def _list(self, node: Node) -> Outcome:
        left, *_, right = node.named_children
        needs = any(child.type == "&&" for child in node.children)
        outcome = self._statement(left)
        if outcome is None and not self._matters([right]):
            return None
        if self._decide(outcome, left) != needs:
            return not needs
        return self._statement(right)

    def _if(self, node: Node) -> Outcome:
        if not self._matters([node]):
            return True
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        for clause in (node, *clauses):
            parts = [child for child in clause.children if child not in clauses]
            then = next((place for place, part in enumerate(parts) if part.type == "then"), 0)
            if self._holds(parts[1:then]):
                return self._sequence(parts[then:])
        return True

    def _case(self, node: Node) -> Outcome:
        with self._testing():
            subject = self._words.value(node.children_by_field_name("value"))
        items = [child for child in node.named_children if child.type == "case_item"]
        labels = {item: [self._words.value([part]) for part in item.children_by_field_name("value")] for item in items}
        if any(self._reading.entry in patterns for patterns in labels.values()):
            subject = self._reading.entry or ""
        for item, patterns in labels.items():
            matches: Outcome = any(fnmatchcase(subject, pattern) for pattern in patterns)
            if is_unknown(subject) and "*" not in patterns:
                matches = None
            if self._decide(matches, node.named_children[0], f" being {'|'.join(patterns)[:40]}"):
                label = subject if subject in patterns else "".join(patterns[:1])
                if re.fullmatch(r"\w[\w.:-]*", label):
                    self._parent = replace(self._parent, name=label)
                values = item.children_by_field_name("value")
                return self._sequence([child for child in item.children if child not in values])
        return True

    def _for(self, node: Node) -> Outcome:
        listed = node.children_by_field_name("value")
        values = self._words.split(words_of(node, listed)) if listed else list(self._words.arguments)
        if node.children[0].type == "select":
            values = [unknown(f"The choice on line {line_of(node)}")]
        if not self._matters(node.children_by_field_name("body")):
            return True
        with suppress(_Break):
            for value in values:
                self._words.variables[text_of(node.named_children[0])] = [value]
                self._turn(node, repeats=is_unknown(value))
        return True

    def _counted_loop(self, node: Node) -> Outcome:
        self._forget(re.findall(r"(\w+) *=", text_of(node)[:80].partition(";")[0]), node)
        with suppress(_Break):
            self._turn(node, repeats=True)
        return True

    def _while(self, node: Node) -> Outcome:
        """Follow one turn: such a loop restarts the server, waits for it, or reads a script's options."""
        outcome = self._sequence(node.children_by_field_name("condition"))
        if node.children[0].type == "until":
            outcome = negated(outcome)
        if outcome is not False:
            with suppress(_Break):
                self._turn(node, repeats=outcome is None or "true" not in text_of(node.named_children[0]))
        return True

    def _turn(self, loop: Node, *, repeats: bool) -> None:
        """Follow a loop's body once. If it `repeats` an unknown number of times, what it changes becomes unknown."""
        before, started = dict(self._words.variables), len(self.processes)
        with suppress(_Continue):
            self._sequence(loop.children_by_field_name("body"))
        if not repeats:
            return
        self._forget([name for name, value in self._words.variables.items() if before.get(name) != value], loop)
        for place, process in enumerate(self.processes[started:], started):
            if process.background:
                turns = unknown(f"The loop on line {line_of(loop)}")
                self.processes[place] = replace(process, words=(*process.words, turns))

    # Commands

    def _definition(self, node: Node) -> Outcome:
        self._functions[text_of(node.named_children[0])] = node.children_by_field_name("body")[0]
        return True

    def _command(self, node: Node) -> Outcome:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self._words.split([*words_of(node, parts), *words_after_redirections(node)])
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        if not assignments:
            return self._simple_command(words, node)
        with self._subshell(background=self._parent.background):
            for assignment in assignments:
                self._assignment(assignment)
                self._exported.add(text_of(assignment.children[0]))
            return self._simple_command(words, node)
        return None

    def _simple_command(self, words: list[str], node: Node) -> Outcome:
        program, *arguments = words or [":"]
        if program in self._functions:
            return self._call(self._functions[program], arguments)
        if program in _JUMPS:
            raise _JUMPS[program]
        if program in ("true", ":", "false", "echo", "printf"):
            return program != "false"
        if program == "test":
            return simple_test(arguments, self._exists)
        if program in ("source", ".", "eval"):
            return self._include(program, arguments)
        if program in ("read", "mapfile", "readarray", "let", "getopts"):
            return self._read(program, arguments, node)
        if program in ("cd", "pushd", "popd", "set", "shift"):
            return self._builtin(program, arguments)
        self._start(words, node)
        if program == "exec" and arguments:
            raise _Exit
        return None

    def _read(self, program: str, arguments: list[str], node: Node) -> Outcome:
        if program == "getopts" and not self._words.arguments and not self._reading.needs_arguments:
            return False
        names = [name[0] for word in arguments if (name := re.match(r"[A-Za-z_]\w*", word))]
        return self._forget(names, node)

    def _builtin(self, program: str, arguments: list[str]) -> Outcome:
        words = self._words
        if program in ("cd", "pushd") and arguments:
            words.variables["OLDPWD"] = [words.directory]
            words.variables["PWD"] = [joined(words.directory, arguments[-1])]
        elif program == "popd":
            words.variables["PWD"] = [words.get("OLDPWD")]
        elif program == "shift":
            count = "".join(arguments)
            words.arguments = words.arguments[int(count[:4]) if count.isdecimal() else 1 :]
        elif program == "set" and arguments[:1] == ["--"]:
            words.arguments = arguments[1:]
        elif program == "set" and (option := re.search(r"([-+])(\w*a|o allexport)", " ".join(arguments)[:200])):
            self._exports_all = option[1] == "-"
        return True

    def _call(self, body: Node, arguments: list[str]) -> Outcome:
        outer = self._words.arguments, self._shadowed
        self._words.arguments, self._shadowed = arguments, {}
        outcome = None
        with suppress(_Return):
            outcome = self._statement(body)
        for name, value in self._shadowed.items():
            self._words.variables[name] = value or []
        self._words.arguments, self._shadowed = outer
        return outcome

    def _include(self, program: str, arguments: list[str]) -> Outcome:
        if program == "eval":
            text = " ".join(arguments)
            if text.startswith(unknown("$(conda")[:-1]):
                return True
            if is_unknown(text[:1]):
                raise cannot_know(text, "is run by eval")
            return self.run(text)
        path = "".join(arguments[:1])
        here = self._process(())
        if _TOOLCHAIN_SCRIPT.search(path):
            return True
        if path in self._optional_files and self._reading.file_for(here, path) is None:
            return False
        with suppress(_Return):
            self.run(self._reading.needed_file(here, path, "sourced file"))
        return True

    def _start(self, words: list[str], node: Node) -> None:
        if not words[0].startswith("-"):
            self.processes.append(self._process(words))
        elif self.processes:
            message = f"The flags on line {line_of(node)} never reach llama-server: the command has ended before them."
            remedy = "End each line above with a backslash, and move comments out. It is read here as if you had."
            last = self.processes[-1]
            findings = (*last.findings, error(Code.BROKEN_CONTINUATION, message, remedy))
            self.processes[-1] = replace(last, words=(*last.words, *words), findings=findings)

    def _process(self, words: Sequence[str]) -> Process:
        self._reading.step(len(self._words.variables) // 100)
        names = self._words.variables.keys()
        findings = list(self._parent.findings)
        for name in sorted(names - self._exported):
            if name.startswith(FOR_THE_SERVER) and not any(word.startswith(name) for word in words):
                message = f"{name} is not exported, so llama-server never sees it."
                findings.append(warning(Code.DEAD_VARIABLE, message, f"Write `export {name}=...`."))
        return replace(
            self._parent,
            words=tuple(words),
            variables={name: self._words.get(name) for name in names if name in self._exported},
            directory=self._words.directory,
            findings=tuple(findings),
        )
