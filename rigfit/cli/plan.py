"""`rigfit plan`."""

from typing import Annotated

import typer

from rigfit.cli.options import (
    Json,
    LlamaServer,
    ModelArgument,
    PlanningOptions,
    RigOptions,
    SamplingOptions,
    ShellOption,
    grouped,
)
from rigfit.cli.preset_options import SaveOptions
from rigfit.views.console import console, plain, print_json
from rigfit.views.progress import progress
from runtime.engine.llama_server import find_llama_server, read_engine
from runtime.planning import plan_job, prepare_job

Explain = Annotated[
    bool, typer.Option("--explain", help="Also show what takes the memory, each -ot rule, and every reason.")
]


def plan(
    model: ModelArgument,
    rig: RigOptions,
    request: PlanningOptions,
    saving: SaveOptions,
    sampling: SamplingOptions,
    llama_server: LlamaServer = None,
    explain: Explain = False,
    shell: ShellOption = None,
    as_json: Json = False,
) -> None:
    """Fit a model to a rig, and print llama-server's command."""
    saving.check(sampling.resolve())
    with progress("Planning"):
        engine = read_engine(find_llama_server(llama_server))
        result = plan_job(prepare_job(model, rig.resolve(llama_server), request.resolve(), engine), advice=True)
    # Saved before anything is printed, so that a reader who stops early, such as `head`, loses no preset.
    saved = saving.store(result, sampling.resolve()) if saving.save and result.fits else None
    if as_json:
        print_json(result.to_dict())
    else:
        from rigfit.views.plan import show_plan  # its tables are slow to import, and JSON does without

        show_plan(result, explain=explain, shell=shell)
    if not result.fits:
        raise typer.Exit(1)
    if saved:
        console(stderr=True).print(f"Saved {plain(saved)}", soft_wrap=True)


def register(app: typer.Typer) -> None:
    app.command()(grouped(plan))
