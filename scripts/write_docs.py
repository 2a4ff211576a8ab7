"""Write the reference pages from the code, and the output of the commands that other pages show.

python -m scripts.write_docs [PAGE...]
"""

import sys
from pathlib import Path

from scripts.docs.commands import commands_page
from scripts.docs.console import ROOT, pages_with_commands, with_output
from scripts.docs.files import files_page
from scripts.docs.findings import findings_page
from scripts.docs.json_keys import json_page
from scripts.docs.limits import limits_page
from scripts.docs.python_api import python_page

REFERENCE = {
    ROOT / "docs" / "commands.md": commands_page,
    ROOT / "docs" / "files.md": files_page,
    ROOT / "docs" / "findings.md": findings_page,
    ROOT / "docs" / "json.md": json_page,
    ROOT / "docs" / "limits.md": limits_page,
    ROOT / "docs" / "python.md": python_page,
}


def main() -> None:
    for page in [Path(name).resolve() for name in sys.argv[1:]] or [*REFERENCE, *pages_with_commands()]:
        text = REFERENCE[page]() if page in REFERENCE else with_output(page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
