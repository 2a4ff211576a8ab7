"""The docs are current, and their walk-throughs run."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.write_docs import commands, commands_page, findings_page

ROOT = Path(__file__).parent.parent
WALK_THROUGHS = sorted(page for page in (ROOT / "examples").glob("*.md") if page.stem != "README")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_commands_page_is_current():
    assert (ROOT / "docs" / "commands.md").read_text() == commands_page(), "run: python -m scripts.write_docs"


def test_the_findings_page_is_current():
    assert (ROOT / "docs" / "findings.md").read_text() == findings_page(), "run: python -m scripts.write_docs"


def test_every_released_flag_is_still_there():
    promised = json.loads((ROOT / "tests" / "samples" / "public-surface.json").read_text())["commands"]
    present = {name: {flag for one in command.params for flag in one.opts} for name, command in commands()}
    assert {name: set(flags) - present[name] for name, flags in promised.items()} == {name: set() for name in promised}


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", WALK_THROUGHS, ids=lambda page: page.stem)
def test_a_walk_through_runs(page, cli, smollm, tmp_path):
    """In a console block, each `$ rigfit` line must succeed and print the lines below it. `...` skips text."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "smollm.gguf").symlink_to(smollm)
    steps = [step for block in blocks(page, "console") for step in block.replace("\\\n", "").split("$ rigfit ")[1:]]
    programs = blocks(page, "python")
    assert steps or programs
    for step in steps:
        command, *expected = step.splitlines()
        result = cli(*shlex.split(command), cwd=tmp_path, env={"COLUMNS": "200"})
        assert result.returncode == 0, result.stderr
        for piece in (piece for line in expected for piece in line.split("...")):
            assert " ".join(piece.split()) in " ".join(result.stdout.split())
    if programs:
        result = subprocess.run(
            [sys.executable, "-c", "\n".join(programs)], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "Paris" in result.stdout
