"""Splitting shell text into commands and words. Quoting is kept, for `expansion` to undo."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gguf_tools.errors import InputError

MOST_DEPTH = 30
_CLOSERS = {"(": ")", "{": "}", '"': '"'}
_GAP = re.compile(r"(?:[^\S\n]|\\\n)*(?:#[^\n]*)?")
_SEPARATOR = re.compile(r"[\n;|()]|&(?!>)")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*\\?["']?(\w+)["']?""")
_REDIRECTION = re.compile(r"(?:[0-9]?|&)(?:<<<|>>|[<>])&?[ \t]*")
_ARRAY = re.compile(r"[A-Za-z_]\w*\+?=\(")


@dataclass(frozen=True)
class Word:
    text: str
    items: tuple[str, ...] | None = None  # for `NAME=(...)`, whose text is then `NAME=`


@dataclass(frozen=True)
class Statement:
    line: int
    words: tuple[Word, ...]


def end_of_quoted(text: str, start: int, depth: int = 0) -> int:
    """Return the index after the quotation, `$(...)` or `${...}` at `start`, or after the one character there."""
    first = text[start]
    if first == "\\":
        return min(start + 2, len(text))
    if first in "'`":
        return text.index(first, start + 1) + 1
    opener = text[start + 1 : start + 2] if first == "$" else first
    if opener not in _CLOSERS or (first == "$" and opener == '"') or (first in "({" and not depth) or first == "{":
        return start + 1
    if depth > MOST_DEPTH:
        raise ValueError("nested too deeply")
    at = start + (2 if first == "$" else 1)
    while text[at] != _CLOSERS[opener]:
        at = at + 1 if opener == '"' and text[at] in "'(" else end_of_quoted(text, at, depth + 1)
    return at + 1


class _Lexer:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._line, self._counted = 1, 0

    def statements(self) -> Iterator[Statement]:
        words: list[Word] = []
        line, terminator = 1, None
        while self._take(_GAP) and self._at < len(self._text):
            if document := self._take(_HERE_DOCUMENT):
                terminator = document[1]
            elif self._take(_REDIRECTION):
                self._word()
            elif separator := self._take(_SEPARATOR):
                if words:
                    yield Statement(line, tuple(words))
                words = []
                if terminator and separator[0] == "\n":
                    self._take(re.compile(rf"(?:.*\n)*?[ \t]*{terminator}$|[\s\S]*", re.MULTILINE))
                    terminator = None
            else:
                line = line if words else self._line_here()
                array = self._take(_ARRAY)
                words.append(Word(array[0][:-1], self._items()) if array else Word(self._word()))
        if words:
            yield Statement(line, tuple(words))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _line_here(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _word(self) -> str:
        text, start = self._text, self._at
        try:
            while self._at < len(text) and not text[self._at].isspace() and text[self._at] not in ";|&()<>":
                self._at = end_of_quoted(text, self._at)
        except (ValueError, IndexError):
            raise InputError(f"line {self._line_here()}: a quote or a bracket is not closed.") from None
        return text[start : self._at]

    def _items(self) -> tuple[str, ...]:
        items, line = [], self._line_here()
        while self._take(_GAP) and not self._text.startswith(")", self._at):
            if self._at >= len(self._text):
                raise InputError(f"line {line}: a list is not closed.")
            if item := self._word():
                items.append(item)
            else:
                self._at += 1
        self._at += 1
        return tuple(items)


def statements(text: str) -> Iterator[Statement]:
    return _Lexer(text).statements()
