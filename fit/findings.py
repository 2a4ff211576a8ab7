"""A reason, warning or remedy, as data."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    code: str  # one of fit.codes.Code
    message: str
    remedy: str = ""
    severity: Severity = Severity.NOTE

    def to_dict(self) -> dict[str, str]:
        """Return it as `--json` prints it.

        - `code`: one of the finding codes. Match on this, since wording may change.
        - `message`, `remedy`: what was found, and what to do about it.
        - `severity`: "note", "warning" or "error".
        """
        return {"code": str(self.code), "message": self.message, "remedy": self.remedy, "severity": str(self.severity)}


def warning(code: str, message: str, remedy: str = "") -> Finding:
    return Finding(code, message, remedy, Severity.WARNING)


def error(code: str, message: str, remedy: str = "") -> Finding:
    return Finding(code, message, remedy, Severity.ERROR)
