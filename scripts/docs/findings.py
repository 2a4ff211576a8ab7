"""The page of finding codes."""

from fit.codes import Code
from scripts.docs.markdown import page, table


def findings_page() -> str:
    return page(
        "Finding codes",
        "fit/codes.py",
        "A finding is a reason, a warning or a remedy. Its `code` stays the same in every release, so a program can "
        "match on it.\nIts message may change.",
        table(("Code", "Meaning"), ((f"`{code}`", code.meaning) for code in sorted(Code))),
    )
