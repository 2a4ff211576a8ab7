"""`-ot` patterns: std::regex's ECMAScript, rewritten where Python would read it otherwise, and checked for hangs."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from gguf_tools.errors import InputError

MOST_CHARACTERS, MOST_DEPTH = 20_000, 40
MOST_STEPS = 200_000  # for one name; a model has about a thousand
_CLASSES = {
    "digit": "0-9",
    "d": "0-9",
    "alpha": "A-Za-z",
    "alnum": "A-Za-z0-9",
    "lower": "a-z",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
    "space": r"\s",
    "s": r"\s",
    "w": r"\w",
    "punct": r"!-/:-@\[-`{-~",
}
_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|[1-9][0-9]?|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\[:[a-z]+:\]|\\.|[^\]\\])*+\]|\(\?.?|\{{[0-9]{{1,4}}\}}\??|[*+?]\??|.", re.DOTALL)
_IN_CLASS = re.compile(rf"\[:[a-z]+:\]|{_ESCAPE}|.", re.DOTALL)
_SAME_ESCAPES = "dDsSwWbBfnrtv"
_UNBOUNDED = 10**6


@dataclass(frozen=True)
class _Node:
    """One character, or else a choice between sequences."""

    character: str | None = None  # as a pattern
    choices: tuple[tuple["_Node", ...], ...] = ()
    least: int = 1
    most: int = 1
    looks_ahead: bool = False


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._tokens = _TOKEN.findall(pattern)[::-1]

    def whole(self) -> tuple[str, _Node]:
        text, node = self._choices(0)
        if self._tokens:
            raise ValueError("a bracket is closed that was not opened")
        return text, node

    def _choices(self, depth: int) -> tuple[str, _Node]:
        if depth > MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        text, choices = "", list[list[_Node]]([[]])
        while self._tokens and self._tokens[-1] != ")":
            token = self._tokens.pop()
            if token == "|":
                choices.append([])
            else:
                token, node = self._repeated(*self._atom(token, depth), depth)
                choices[-1].append(node)
            text += token
        return text, _Node(choices=tuple(map(tuple, choices)))

    def _atom(self, token: str, depth: int) -> tuple[str, _Node]:
        if token in ("(", "(?:", "(?!"):
            text, node = self._choices(depth + 1)
            if not self._tokens:
                raise ValueError("a bracket is not closed")
            return token + text + self._tokens.pop(), _Node(choices=node.choices, looks_ahead=token == "(?!")
        if token[0] in "*+?{(" or token in ("[", "\\"):
            raise ValueError(f"std::regex does not take {token!r} there")
        if token in ("^", "$", r"\b", r"\B"):
            return token, _Node(choices=((),))
        if re.fullmatch(r"\\[1-9][0-9]?", token):  # a back reference matches some run of characters
            return token, _Node(".", least=0, most=_UNBOUNDED)
        text = _character_class(token) if token[0] == "[" else _escape(token)
        return text, _Node(text)

    def _repeated(self, text: str, node: _Node, depth: int) -> tuple[str, _Node]:
        start = depth
        while self._tokens and self._tokens[-1][0] in "*+?{" and self._tokens[-1] != "{":
            token = self._tokens.pop()
            count = int(token.strip("{}?")) if token[0] == "{" else 0
            least, most = {"*": (0, _UNBOUNDED), "+": (1, _UNBOUNDED), "?": (0, 1)}.get(token[0], (count, count))
            # `a*+` repeats a repeat here, where Python would make it possessive.
            text = (f"(?:{text})" if depth > start else text) + token
            node, depth = _Node(choices=((node,),), least=least, most=most), depth + 1
            if depth > MOST_DEPTH:
                raise ValueError("it is nested too deeply")
        return text, node


def _escape(token: str) -> str:
    """An escaped letter with no meaning stands for itself. Python refuses those, or has meanings such as \\Z."""
    meaningless = len(token) == 2 and token[0] == "\\" and token[1].isalpha() and token[1] not in _SAME_ESCAPES
    return token[1] if meaningless else token


def _character_class(token: str) -> str:
    if token in ("[]", "[^]"):
        return r"[^\s\S]" if token == "[]" else r"[\s\S]"
    parts = []
    for part in _IN_CLASS.findall(token[1:-1]):
        if part.startswith("[:"):
            if part[2:-2] not in _CLASSES:
                raise ValueError(f"rigfit does not know the class {part}")
            parts.append(_CLASSES[part[2:-2]])
        else:
            doubled = part in "&|~-" and parts[-1:] == [part]  # Python reserves these for set operations
            parts.append(f"\\{part}" if part == "[" or doubled else _escape(part))
    return f"[{''.join(parts)}]"


def portable_pattern(pattern: str) -> str:
    """Return a pattern that means in both dialects what `pattern` means to the engine: nearly always the same text."""
    try:
        if len(pattern) > MOST_CHARACTERS:
            raise ValueError("it is too long")
        text = _Parser(pattern).whole()[0]
        re.compile(text, re.ASCII)
    except (ValueError, re.error, OverflowError, FutureWarning) as problem:
        raise InputError(f"-ot: {pattern[:80]!r} is not a valid pattern: {problem}.") from None
    return text


def require_quick(pattern: str, names: Iterable[str]) -> None:
    """Refuse a pattern on which a backtracking matcher, the engine's or Python's, would take minutes."""
    if not re.search(r"[*+?{|]", pattern):
        return
    tree = _Parser(pattern).whole()[1]
    for name in names:
        try:
            _Walk(name).step(tree, Counter(range(len(name) + 1)))
        except OverflowError:
            raise InputError(
                f"-ot: {pattern[:80]!r} can match a name in so many ways that the search would hang. "
                "Take out the repeat within a repeat, such as (.*)*."
            ) from None


class _Walk:
    """Counts the paths that a backtracking matcher can try in one name, without trying them."""

    def __init__(self, name: str) -> None:
        self._name, self._steps = name, 0

    def step(self, node: _Node, paths: Counter[int]) -> Counter[int]:
        """Take the number of paths that reach each position, and return the same after this node."""
        ends = Counter(paths) if node.least == 0 else Counter[int]()
        for turn in range(1, min(node.most, max(node.least, len(self._name))) + 1):
            paths = self._once(node, paths)
            if not paths:
                break
            if turn >= node.least:
                ends.update(paths)
        return ends

    def _once(self, node: _Node, paths: Counter[int]) -> Counter[int]:
        self._steps += paths.total()
        if self._steps > MOST_STEPS:
            raise OverflowError
        if node.character is not None:
            places = _places(node.character, self._name)
            return Counter({place + 1: count for place, count in paths.items() if place in places})
        ends = Counter[int]()
        for sequence in node.choices:
            reached = paths
            for item in sequence:
                if not (reached := self.step(item, reached)):
                    break
            ends.update(reached)
        return paths if node.looks_ahead else ends


@lru_cache(maxsize=4096)
def _places(character: str, name: str) -> frozenset[int]:
    """Return where one character of a pattern matches. Any digit counts, so one name stands for every block's."""
    matches = re.compile(character, re.ASCII).match
    any_digit = any(map(matches, "0123456789"))
    return frozenset(at for at, letter in enumerate(name) if (any_digit if letter.isdigit() else matches(letter)))
