"""A shell's variables, and how it turns a word into arguments."""

import codecs
import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tree_sitter import Node

from fit.check.files.arithmetic import calculated
from fit.check.files.process import Process, base_name, folder_of, joined
from fit.check.files.reading import Reading
from fit.check.files.shell_syntax import between, text_of, words_of
from fit.check.files.unknown import is_unknown, unknown

_BREAK = "\ufdd3"  # between the arguments that one word becomes
_QUOTED = "\ufdd4"  # where quotes stood, so that "" stays an argument
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_PARAMETER = re.compile(r"\$\{?(#(?=\w))?(\w+|[@*#?$!-])(?:\[([^]]*)\])?(:?[-=+?]|%%?|##?|//?)?")
_PLAIN_DEFAULT = re.compile(r"""\$\{(\w+):-([^$`"'{}]*)\}""")  # the parser fails on a pattern's ( or | there
_SPACES = " \t\n"
_LONGEST_TRIMMED = 1000


class Words:
    def __init__(self, parent: Process, reading: Reading) -> None:
        self._reading = reading
        script, *arguments = parent.words or ("sh",)
        self.variables = {name: [value] for name, value in parent.variables.items()}  # each is an array, as in bash
        self.variables |= {"0": [script], "BASH_SOURCE": [script], "-": ["hB"], "PWD": [parent.directory]}
        self.arguments = arguments
        self.own: set[str] = set()  # the names that the script sets somewhere, and that are empty until it does
        self.testing = False  # in a condition, where a script allows for a variable that is not set

    @property
    def directory(self) -> str:
        return self.get("PWD")

    def get(self, name: str) -> str:
        return "".join(self.variables.get(name, [])[:1])

    def split(self, words: Sequence[Sequence[Node]]) -> list[str]:
        """Return the arguments that these words give. A variable without quotes is split at its spaces."""
        text = _BREAK.join(self._word(word, splits=True) for word in words)
        return [part.replace(_QUOTED, "") for part in text.split(_BREAK) if part]

    def value(self, word: Sequence[Node]) -> str:
        """Return what a word gives where it is not split, as in an assignment."""
        return self._word(word, splits=False).replace(_BREAK, " ").replace(_QUOTED, "")

    def formula(self, text: str) -> str:
        """Return arithmetic with bare names for `$NAME`, and with the value of each `${NAME:-1}`."""
        text = re.sub(r"\$\{(\w+):-([0-9]+)\}", lambda found: self.get(found[1]) or found[2], text[:1000])
        return re.sub(r"\$\{?([A-Za-z_]\w*)\}?", r"\1", text)

    def _word(self, word: Sequence[Node], *, splits: bool) -> str:
        text = "".join(self._piece(node, splits) for node in word)
        if word and re.match(r"~(/|$)", text_of(word[0])):
            text = (self.get("HOME") or "~") + text[1:]
        return self._reading.charged(text)

    def _piece(self, node: Node, splits: bool) -> str:
        text = text_of(node)
        with self._reading.nested():
            if node.type in _EXPANSIONS:
                return self._expansion(node, splits)
            if node.type in ("concatenation", "command_name", "translated_string"):
                return "".join(self._piece(child, splits) for child in node.children if child.type != "$")
            if node.type == "string":
                return self._string(node)
        if node.type == "raw_string":
            return _QUOTED + text[1:-1]
        if node.type == "ansi_c_string":
            return _QUOTED + _unescaped(text[2:-1])
        if node.type == "brace_expression" and (ends := re.fullmatch(r"\{(\d{1,3})\.\.(\d{1,3})\}", text)):
            return _BREAK.join(map(str, range(int(ends[1]), int(ends[2]) + 1)))
        if node.named_child_count:
            return unknown(text)
        return re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))

    def _string(self, node: Node) -> str:
        pieces, at = [], node.start_byte + 1
        for child in node.named_children:
            if child.type in _EXPANSIONS:
                start = child.end_byte - len((child.text or b"").lstrip())  # the parser may take in spaces before it
                pieces += [_in_quotes(between(node, at, start)), self._expansion(child, splits=False)]
                at = child.end_byte
        text = "".join([*pieces, _in_quotes(between(node, at, node.end_byte - 1))])
        if not text and "@" in text_of(node):  # "$@" of nothing is no argument
            return ""
        return _QUOTED + text.replace(_BREAK, _BREAK + _QUOTED)

    def _expansion(self, node: Node, splits: bool) -> str:
        source = text_of(node).strip()
        if source.startswith("$((") and source.endswith("))"):
            return calculated(self.formula(source[3:-2]), self.get) or unknown(source)
        if node.has_error and (plain := _PLAIN_DEFAULT.fullmatch(source)) and not splits:
            return self.get(plain[1]) or _in_quotes(plain[2])
        if node.has_error:
            return unknown(source)
        if node.type == "command_substitution":
            text = self._printed(node) or unknown(source)
        else:
            text = self._parameter(node, source, splits)
        self._reading.charged(text)
        if splits and _QUOTED not in text:
            return re.sub(f"[{re.escape(self.get('IFS') or _SPACES)}]+", _BREAK, text)
        return text

    def _items(self, name: str, index: str | None) -> list[str] | None:
        """Return a parameter's values, or None if it is not set."""
        if name in ("@", "*"):
            return self.arguments
        if name == "#":
            return [unknown("$#") if self._reading.needs_arguments else str(len(self.arguments))]
        if name.isdecimal() and name != "0":
            return self.arguments[int(name[:4]) - 1 :][:1] or None
        items = self.variables.get(name)
        if items is None or index in ("@", "*"):
            return items
        place = calculated((index or "0").replace("$", ""), self.get)
        if place is None:
            return [unknown(f"${{{name}[{index}]}}")]
        return items[int(place) :][:1] or None

    def _parameter(self, node: Node, source: str, splits: bool) -> str:
        match = _PARAMETER.match(source)
        if match is None:
            return unknown(source)
        length, name, index, operator = match.groups()
        rest = source[match.end() :].removesuffix("}")
        items = self._items(name, index)
        text = (_BREAK if "@" in (name, index) else " ").join(items or [])
        if operator and operator[-1] in "-=+?":
            is_set = bool(text) if operator.startswith(":") else items is not None
            return self._by_default(node, name, operator[-1], text if is_set else None, splits)
        if items is None:
            return self._unset(name)
        if length:
            return str(len(items) if index else len(text))
        if operator:
            return _trimmed(text, operator, rest) or unknown(source)
        return unknown(source) if rest else text

    def _unset(self, name: str) -> str:
        allowed_for = self.testing and not self._reading.needs_arguments and re.fullmatch(r"\w+", name)
        return "" if name in self.own or allowed_for else unknown(f"${name}")

    def _by_default(self, node: Node, name: str, operator: str, value: str | None, splits: bool) -> str:
        """Return what `${NAME:-word}` and its like give."""
        if operator == "?":
            return unknown(f"${name}") if value is None else value
        if operator == "+" and value is None:
            return ""
        if operator != "+" and value is not None:
            return value
        sign = node.children_by_field_name("operator")
        word = [child for child in node.named_children if sign and child.start_byte >= sign[0].end_byte]
        if operator == "=":
            self.variables[name] = [self.value(word)]
            return self.get(name)
        text = self._word(word, splits=splits)
        if splits and _QUOTED in text:  # the spaces outside its quotes
            return self._split_around_quotes(word)
        return text

    def _split_around_quotes(self, word: Sequence[Node]) -> str:
        pieces = []
        for node in word:
            if node.type == "concatenation":
                pieces.append(self._split_around_quotes(node.children))
            elif node.type == "word":
                pieces.append(re.sub(r"[ \t\n]+", _BREAK, self._piece(node, splits=True)))
            else:
                pieces.append(self._piece(node, splits=True))
        return "".join(pieces)

    def _printed(self, node: Node) -> str | None:
        """Return what `$(seq 0 9)`, `$(dirname "$0")` and the other ways to find a script's folder print."""
        directory, printed = self.directory, None
        for command in _commands_in(node):
            program, *rest = self.split(words_of(command, command.named_children)) or [""]
            path = next((word for word in rest if not word.startswith("-")), "")
            if program == "cd":
                directory = joined(directory, path)
            elif program == "pwd":
                printed = posixpath.normpath(directory)
            elif program == "dirname":
                printed = folder_of(path)
            elif program == "basename" and len(rest) == 1:
                printed = base_name(path)
            elif program in ("realpath", "readlink"):
                printed = posixpath.normpath(joined(directory, path))
            elif program == "seq" and (ends := re.fullmatch(r"([0-9]{1,3}) ([0-9]{1,3})", " ".join(rest))):
                printed = "\n".join(map(str, range(int(ends[1]), int(ends[2]) + 1)))
            else:
                return None
            if is_unknown(path):
                return None
        return printed


def _commands_in(node: Node) -> list[Node]:
    if node.type in ("command_substitution", "list", "redirected_statement"):
        parts = [child for child in node.named_children if child.type != "file_redirect"]
        return [command for part in parts for command in _commands_in(part)] or [node]
    return [node]


def _in_quotes(text: str) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', lambda match: match[1] or "", text)


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return codecs.decode(escape[0], "unicode_escape").replace("\0", "")

    return re.sub(r"""\\([abfnrtv\\'"]|x[0-9a-fA-F]{2}|[0-3][0-7]{2})""", character, text)


def _trimmed(text: str, operator: str, pattern: str) -> str | None:
    """Return what `${NAME%.gguf}` and its like give, or None if the pattern is not a plain one."""
    if is_unknown(text) or len(text) > _LONGEST_TRIMMED or re.search(r"""[$`'"\\]""", pattern):
        return None
    if operator.startswith("/"):
        old, _, new = pattern.partition("/")
        if not old or re.search(r"[*?\[#%]", old):
            return None
        return text.replace(old, new, -1 if operator == "//" else 1)
    lengths = sorted(range(len(text) + 1), reverse=len(operator) == 2)
    for length in lengths:
        if operator.startswith("#") and fnmatchcase(text[:length], pattern):
            return text[length:]
        if operator.startswith("%") and fnmatchcase(text[len(text) - length :], pattern):
            return text[: len(text) - length]
    return text
