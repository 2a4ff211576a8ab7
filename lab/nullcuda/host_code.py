"""Turns preprocessed CUDA C++ into plain C++ whose host code is as it was."""

import re

_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_BRACKETS = {"(": re.compile(rf"{_LITERAL}|[()]"), "{": re.compile(rf"{_LITERAL}|[{{}}]")}
_DEVICE_CODE = re.compile(r"\b__(global|device)__\b")
_END_OF_HEAD = re.compile("[;{]")
_ALSO_FOR_HOST = re.compile(r"\b(constexpr|__host__)\b")
_LAUNCH = re.compile(r"<<<(.*?)>>>\s*(?=\()", re.DOTALL)


def host_code(source: str) -> str:
    """Return the source with empty kernels, and with each `kernel<<<shape>>>(args)` as `nullcuda_launch(shape)`."""
    plain = re.sub(r"\b__(global|device|host)__\b", "", _without_device_code(source))
    return _with_plain_launches(plain)


def _after_bracket(source: str, start: int) -> int:
    """Return the position after the bracket that closes the one at `start`."""
    depth = 0
    for token in _BRACKETS[source[start]].finditer(source, start):
        if token[0] in ("(", "{"):
            depth += 1
        elif token[0] in (")", "}"):
            depth -= 1
        if depth == 0:
            return token.end()
    raise ValueError(f"unclosed bracket: {source[start : start + 80]}")


def _without_device_code(source: str) -> str:
    pieces, done = [], 0
    for mark in _DEVICE_CODE.finditer(source):
        if mark.start() < done:
            continue
        end = _END_OF_HEAD.search(source, mark.end())
        if end is None or end[0] == ";" or "(" not in source[mark.end() : end.start()]:
            continue  # a declaration or a variable
        start = max(source.rfind(delimiter, 0, mark.start()) for delimiter in ";{}") + 1
        if _ALSO_FOR_HOST.search(source, start, end.start()):
            continue
        body = "{}" if mark[1] == "global" else "{ __builtin_trap(); }"
        pieces += [source[done : end.start()], body]
        done = _after_bracket(source, end.start())
    return "".join(pieces) + source[done:]


def _with_plain_launches(source: str) -> str:
    """The call to the kernel stays, since its arguments are host code."""
    pieces, done = [], 0
    for launch in _LAUNCH.finditer(source):
        end = _after_bracket(source, launch.end())
        arguments = source[launch.end() : end]
        pieces += [source[done : launch.start()], arguments, f", nullcuda_launch({launch[1]})"]
        done = end
    return "".join(pieces) + source[done:]
