"""Batch and PowerShell launch scripts, reworded as shell scripts line for line."""

import re

_BATCH = re.compile(r'^(@echo off|[ \t]*set "?\w+=)|\^[ \t]*$', re.IGNORECASE | re.MULTILINE)
_POWERSHELL = re.compile(r"^[ \t]*\$(env:)?\w+[ \t]*=| `[ \t]*$", re.IGNORECASE | re.MULTILINE)
_BATCH_SET = re.compile(r'\s*set\s+(?:"(\w+)=(.*)"|(\w+)=(.*))', re.IGNORECASE)
_BATCH_REMARK = re.compile(r"\s*@?(rem\b|:|echo\b|title\b)", re.IGNORECASE)


def as_shell(text: str) -> str | None:
    """Return the shell script that a Windows script amounts to; None if it is not one."""
    if text.startswith("#!") and "pwsh" not in text.partition("\n")[0]:
        return None
    reword = _batch_line if _BATCH.search(text) else _powershell_line if _POWERSHELL.search(text) else None
    return reword and "\n".join(reword(line.rstrip().replace("\\", "\\\\")) for line in text.split("\n"))


def _batch_line(line: str) -> str:
    if _BATCH_REMARK.match(line):
        return ""
    line = re.sub(r"[$`]", r"\\\g<0>", line).replace("%~dp0", "${0%/*}/").replace("%*", "")
    line = re.sub(r"%(\w+)%", lambda match: f"${{{match[1].upper()}}}", line)
    if match := _BATCH_SET.fullmatch(line):
        value = (match[2] or match[4] or "").replace('"', "")
        return f'export {(match[1] or match[3]).upper()}="{value}"'
    return re.sub(r"\^$", r"\\", line.lstrip("@"))


def _powershell_line(line: str) -> str:
    line = re.sub(r"'[^']*'", lambda match: match[0].replace("\\\\", "\\"), line)
    line = re.sub(r"^\s*\$(env:)?(\w+)\s*=\s*@?", lambda match: f"{'export ' * bool(match[1])}{match[2]}=", line)
    line = re.sub(r"(?<=\s)@(\w+)", r'"${\1[@]}"', line.replace("$env:", "$").replace("$PSScriptRoot", "${0%/*}"))
    line = re.sub(r"(?<=\s)\$\w+(?=[\s,)]|$)", r'"\g<0>"', line)  # PowerShell does not split a value at its spaces
    line = re.sub(r"""(?<=["']),(?=\s|$|["'])""", " ", line)  # between the items of a list
    return re.sub(r"`$", r"\\", re.sub(r"^\s*&\s*", "", line))
