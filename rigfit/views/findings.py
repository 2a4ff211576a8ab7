"""Findings as a list with hanging indents."""

import re
from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from fit.findings import Finding, Severity
from rigfit.views.console import plain

_MARKS = {Severity.NOTE: ("-", "dim"), Severity.WARNING: ("!", "bold yellow"), Severity.ERROR: ("x", "bold red")}
_COMMAND_WIDTH = 74  # with the indent and a backslash, it fits 80 columns


def _continued(remedy: str) -> str:
    """Break a shell command with backslashes, so that it can still be pasted. Sentences end in a full stop."""
    if remedy.endswith(".") or remedy.startswith(("$env:", "& ")):  # PowerShell has no such continuation
        return remedy
    lines = [""]
    for word in re.findall(r"(?:'[^']*'|\S)+", remedy):
        if lines[-1] and len(lines[-1]) + len(word) >= _COMMAND_WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return " \\\n".join(lines)


def findings_list(findings: Iterable[Finding]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for finding in findings:
        text = Text(plain(finding.message))
        if finding.remedy:
            text.append(f"\n{_continued(plain(finding.remedy))}", style="cyan")
        grid.add_row(Text(*_MARKS[finding.severity]), text)
    return grid
