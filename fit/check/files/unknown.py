"""Values that only running a file would tell. They travel inside words, and matter only if they reach the server."""

import re

# Unicode keeps these code points for a program's own use, so no file holds them.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
RESERVED = re.compile("[\0\ufdd0-\ufdef]")
_UNKNOWN = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}?")
_SPACE = "\ufdd2"  # so that splitting at spaces leaves the name whole
_LONGEST_NAME = 120


def unknown(source: str) -> str:
    """Return a stand-in for the value of this piece of a file, such as `$(nproc)`."""
    name = " ".join(as_written(source).split())[:_LONGEST_NAME]
    return _OPEN + name.replace(" ", _SPACE) + _CLOSE


def is_unknown(word: str) -> bool:
    return _OPEN in word


def first_unknown(word: str) -> str:
    """Return the first piece of a word that is not known, as the file has it."""
    match = _UNKNOWN.search(word)
    return as_written(match[0]) if match else ""


def as_written(word: str) -> str:
    return RESERVED.sub("", word.replace(_SPACE, " "))
