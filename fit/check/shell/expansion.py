"""Turning a shell word into arguments: variables and quotes. What only running it would tell stays as written."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fit.check.shell.lexing import MOST_DEPTH, end_of_quoted
from gguf_tools.errors import InputError

MOST_CHARACTERS = 2_000_000  # of all expansions together, since a few lines can double a value many times
_NAME = r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*]"
_PLAIN = re.compile(rf"\$({_NAME})")
_BRACED = re.compile(rf"\$\{{({_NAME})(?:\[([@*]|[0-9]{{1,4}})\])?(?:(:?[-=+?])(.*))?\}}", re.DOTALL)
_OWN_FOLDER = re.compile(r"dirname.*(\$\{?0|BASH_SOURCE)|\$\{(0|BASH_SOURCE[^%]*)%/\*\}")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_SUM = r"[-+*/() 0-9]{1,80}"
_BREAK = "\0"  # between the arguments that one word becomes; a script holds no NUL


@dataclass
class Shell:
    """The variables of a script, as far as it has been read."""

    inherited: Mapping[str, str]
    folder: str  # the script's own
    variables: dict[str, list[str]] = field(default_factory=dict)
    _spent: int = 0

    def arguments(self, word: str) -> list[str]:
        """Expand a word of a command, where an unquoted variable is split at its spaces."""
        text = self._expand(word, quoted=False, depth=0)
        found = [part for part in text.split(_BREAK) if part]
        return found or [""] * (word in ('""', "''"))

    def value(self, word: str) -> str:
        """Expand the right side of an assignment."""
        return self._expand(word, quoted=False, depth=0, splits=False).replace(_BREAK, " ")

    def lookup(self, name: str) -> list[str] | None:
        if name in "@*":
            return []
        return self.variables.get(name, [self.inherited[name]] if name in self.inherited else None)

    def _expand(self, word: str, *, quoted: bool, depth: int, splits: bool = True) -> str:
        if depth > MOST_DEPTH:
            raise InputError("its variables are nested too deeply to follow.")
        if not quoted and (word == "~" or word.startswith("~/")):
            word = "$HOME" + word[1:]
        text = "".join(self._pieces(word, quoted, depth, splits))
        return self._charged(text)

    def _charged(self, text: str) -> str:
        self._spent += len(text)
        if self._spent > MOST_CHARACTERS:
            raise InputError("its variables grow too large to follow.")
        return text

    def _pieces(self, word: str, quoted: bool, depth: int, splits: bool) -> Iterator[str]:
        at = 0
        while at < len(word):
            plain = _PLAIN.match(word, at)
            end = plain.end() if plain else at + 1 if quoted and word[at] in "'\"" else _end(word, at)
            piece, at = word[at:end], end
            if len(piece) == 1:
                yield "" if piece == "$" and not quoted and word[at : at + 1] in ("'", '"') else piece
            elif piece[0] == "\\":
                yield "" if piece[1] == "\n" else piece if quoted and piece[1] not in '$`"\\' else piece[1]
            elif piece[0] == "'":
                yield piece[1:-1]
            elif piece[0] == '"':
                yield self._expand(piece[1:-1], quoted=True, depth=depth + 1)
            else:
                yield self._substitute(piece, depth, splits and not quoted)

    def _substitute(self, piece: str, depth: int, splits: bool) -> str:
        if _OWN_FOLDER.search(piece[:200]):
            return self.folder
        if piece.startswith("$(("):
            return self._calculate(piece[3:-2], depth) or piece
        match = _BRACED.fullmatch(f"${{{piece[1:]}}}" if _PLAIN.fullmatch(piece) else piece)
        if match is None:
            return piece
        name, index, test, other = match.groups()
        items = self.lookup(name)
        if items is not None and index not in ("@", "*"):
            items = items[int(index or 0) :][:1]
        missing = items is None or (not any(items) and (test or "").startswith(":"))
        if test and test[-1] != "?" and missing == (test[-1] != "+"):
            text = self._expand(other, quoted=False, depth=depth + 1, splits=False)
            if test[-1] == "=":
                self.variables[name] = [text]
        elif items is None:
            return "" if test and test[-1] == "+" else f"${name}"
        else:
            text = (_BREAK if index == "@" else " ").join(items)
        self._charged(text)
        return re.sub(r"\s+", _BREAK, text) if splits and "$(" not in text else text

    def _calculate(self, formula: str, depth: int) -> str | None:
        text = self._expand(re.sub(r"(?<![\w${])([A-Za-z_]\w*)", r"$\1", formula), quoted=True, depth=depth + 1)
        try:
            return str(_evaluate(ast.parse(text.strip(), mode="eval").body)) if re.fullmatch(_SUM, text) else None
        except (SyntaxError, ValueError, ZeroDivisionError):
            return None


def _end(word: str, at: int) -> int:
    try:
        return end_of_quoted(word, at)
    except (ValueError, IndexError):
        return len(word) if word[at] == "$" else at + 1


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return int(_OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right)))
    raise ValueError("not plain arithmetic")
