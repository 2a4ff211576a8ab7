"""`rigfit compare`."""

from typing import Annotated

import typer

from rigfit.cli.options import Json, LlamaServer, PlanningOptions, RigOptions, grouped
from rigfit.views.compare import planning_status, show_comparison
from rigfit.views.console import print_json
from runtime.compare import compare_models
from runtime.engine.llama_server import find_llama_server, read_engine

Models = Annotated[
    list[str],
    typer.Argument(metavar="MODEL...", help="Models, or a folder, hf:owner/repo or example:NAME for all its quants."),
]


def compare(
    models: Models, rig: RigOptions, request: PlanningOptions, llama_server: LlamaServer = None, as_json: Json = False
) -> None:
    """Plan several quants or models for one rig, and recommend one."""
    engine = read_engine(find_llama_server(llama_server))
    with planning_status() as on_model:
        result = compare_models(models, rig.resolve(llama_server), request.resolve(), engine, on_model)
    if as_json:
        print_json(result.to_dict())
    else:
        show_comparison(result)
    if result.recommended is None:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(grouped(compare))
