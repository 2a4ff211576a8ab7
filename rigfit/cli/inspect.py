"""`rigfit inspect`."""

from typing import Annotated

import typer

from gguf_tools.summary import summarize
from rigfit.cli.options import Json, ModelArgument
from rigfit.views.console import print_json
from rigfit.views.inspect import show_metadata, show_summary, show_tensors
from runtime.models.opening import model_findings, read_files

Tensors = Annotated[bool, typer.Option("--tensors", help="Also list each tensor's type, shape, size and role.")]
Metadata = Annotated[bool, typer.Option("--metadata", help="Also list the header's keys.")]


def inspect(model: ModelArgument, tensors: Tensors = False, metadata: Metadata = False, as_json: Json = False) -> None:
    """Show what a GGUF holds, from its headers alone."""
    files = read_files(model)
    facts, findings = summarize(files), model_findings(files.model)
    if as_json:
        print_json({"format": 1, **facts, "findings": [finding.to_dict() for finding in findings]})
        return
    show_summary(facts, findings)
    if metadata:
        show_metadata(facts)
    if tensors:
        show_tensors(facts)


def register(app: typer.Typer) -> None:
    app.command()(inspect)
