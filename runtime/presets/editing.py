"""Writing new values into a TOML file that someone may have commented."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping, MutableMapping
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT

from runtime.userfile import plain_key

_STRINGS = (r'"""(?:\\.|[^\\])*?"""', r"'''.*?'''", r'"(?:\\.|[^"\\\n])*"', r"'[^'\n]*'")
_STRING_OR_COMMENT = re.compile("|".join([*_STRINGS, r"(#[^\n]*)"]), re.DOTALL)


def edited(old: str, new: str) -> str:
    """Return the text `old`, with the values of `new`. A comment whose line is gone moves to the end."""
    wanted = tomllib.loads(new)
    try:
        document = tomlkit.parse(old)
        _update(document, wanted, tomlkit.parse(new))
        text = tomlkit.dumps(document)
        if _folded(tomllib.loads(text)) != _folded(wanted):
            text = new
    except (TOMLKitError, ValueError):  # some layouts, such as an inline table, take no new tables
        text = new
    lost = _comments(old) - _comments(text)
    return "\n".join([text, *lost.elements(), ""]) if lost else text


def _update(table: MutableMapping[str, Any], wanted: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """`written` is `wanted` with its layout."""
    keys = {plain_key(key): key for key in table}
    for key, value in wanted.items():
        own_key = keys.pop(plain_key(key), key)
        old = table.get(own_key)
        if old is not None and _folded(old) == _folded(value):
            continue
        if isinstance(old, MutableMapping) and isinstance(value, dict):
            _update(old, value, written[key])
        elif isinstance(old, AoT) and isinstance(value, list) and _names(old) == _names(value)[: len(old)]:
            for tables in zip(old, value, written[key], strict=False):
                _update(*tables)
            old.extend(written[key][len(old) :])
        else:
            table[own_key] = written[key]
    for key in keys.values():
        del table[key]


def _names(tables: list[Any]) -> list[object]:
    return [table.get("name") for table in tables]


def _folded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {plain_key(key): _folded(inner) for key, inner in value.items()}
    return list(map(_folded, value)) if isinstance(value, list) else value


def _comments(text: str) -> Counter[str]:
    return Counter(comment.rstrip() for comment in _STRING_OR_COMMENT.findall(text) if comment)
