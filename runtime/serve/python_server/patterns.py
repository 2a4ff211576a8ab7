"""A JSON schema's regular expression as GBNF, for the text between a string's quotes."""

import importlib
import json
import re
from typing import Any

_MOST_REPEATS = 1000  # the engine refuses a rule that repeats 2000 times (llama-grammar.cpp)
_PARSER: Any = importlib.import_module("re._parser")
_CATEGORIES = {"CATEGORY_DIGIT": "0-9", "CATEGORY_WORD": "a-zA-Z0-9_", "CATEGORY_SPACE": " "}
_NOT_BARE = r'"\\\x00-\x1F'  # JSON has these only as escapes
_BARE_RANGES = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))


def literal(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def repeated(item: str, least: int, most: int | None) -> str:
    """A maximum that the engine would refuse is left out."""
    if least < 0 or (most is not None and most < least):
        raise ValueError(f"nothing has at least {least} and at most {most} parts")
    return f"{item}{{{least},{'' if most is None or most > _MOST_REPEATS else most}}}"


def pattern_rule(pattern: str) -> str | None:
    """Return None if the pattern is not anchored at both ends, or has a part that no grammar can express."""
    if not (pattern.startswith("^") and pattern.endswith("$")):
        return None
    try:
        return _sequence(_PARSER.parse(pattern))
    except (re.error, NotImplementedError):
        return None


def _sequence(parts: Any) -> str:
    return f"({' '.join(_part(str(kind), value) for kind, value in parts)})"


def _part(kind: str, value: Any) -> str:
    match kind:
        case "AT":
            return ""
        case "LITERAL":
            return literal(json.dumps(chr(value), ensure_ascii=False)[1:-1])
        case "ANY" | "NOT_LITERAL":
            return f"[^{_NOT_BARE}{'' if kind == 'ANY' else _range(value, value)}]"
        case "IN":
            return _class([(str(kind), member) for kind, member in value])
        case "SUBPATTERN":
            return _sequence(value[-1])
        case "BRANCH":
            return f"({' | '.join(map(_sequence, value[1]))})"
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, item = value
            return repeated(_sequence(item), int(least), int(most))
    raise NotImplementedError


def _class(members: list[tuple[str, Any]]) -> str:
    negated = members[0][0] == "NEGATE"
    inside = ""
    for kind, value in members[1:] if negated else members:
        if kind in ("LITERAL", "RANGE"):
            inside += _range(*value) if kind == "RANGE" else _range(value, value)
        elif str(value) in _CATEGORIES:
            inside += _CATEGORIES[str(value)]
        else:
            raise NotImplementedError
    if not inside and not negated:
        raise NotImplementedError
    return f"[^{_NOT_BARE}{inside}]" if negated else f"[{inside}]"


def _range(first: int, last: int) -> str:
    """Return those of the characters that JSON takes as they are."""
    overlaps = ((max(first, start), min(last, end)) for start, end in _BARE_RANGES)
    return "".join(rf"\U{start:08X}-\U{end:08X}" for start, end in overlaps if start <= end)
