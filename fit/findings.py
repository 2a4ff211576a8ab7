"""A reason, warning or remedy, as data."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    code: str  # stable, in kebab-case: programs match on it
    message: str
    remedy: str = ""
    severity: Severity = Severity.NOTE


def warning(code: str, message: str, remedy: str = "") -> Finding:
    return Finding(code, message, remedy, Severity.WARNING)


def error(code: str, message: str, remedy: str = "") -> Finding:
    return Finding(code, message, remedy, Severity.ERROR)
