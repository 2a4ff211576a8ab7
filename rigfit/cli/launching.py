"""From MODEL or PRESET to a plan that can be loaded on this machine. `run`, `serve` and `bench` start here."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from fit.findings import Severity
from fit.job import Job
from fit.llamacpp.engine import Engine
from fit.plan import Plan
from gguf_tools.model import Model, Origin
from rigfit.cli.options import RequestOptions, RigOptions
from rigfit.views.console import console
from rigfit.views.plan import show_plan
from rigfit.views.serve import show_findings
from runtime.models.download import ensure_local
from runtime.planning import plan_job, prepare_job
from runtime.presets.drift import require_cards, with_cores_here
from runtime.presets.folder import names_preset
from runtime.presets.restore import plan_from_preset
from runtime.presets.store import open_preset
from runtime.serve.engines import EngineChoice

SourceArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL|PRESET", help="A model, as `plan` takes it, or a preset's name or file."),
]
EngineOption = Annotated[
    EngineChoice, typer.Option("--engine", help="auto: llama-server if there is one, else llama-cpp-python.")
]
Replan = Annotated[bool, typer.Option("--replan", help="Plan a preset afresh, for this machine as it is now.")]


@contextlib.contextmanager
def exit_on_signals(status: Callable[[int], int]) -> Iterator[None]:
    """Exit by an exception, with the `status` for the signal's number, so that a child is stopped on the way out.

    It is not for an engine in this process, whose callbacks would swallow the exception.
    """
    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                before = signal.signal(number, lambda received, _: sys.exit(status(received)))
                handlers.callback(signal.signal, number, before)
        yield


def plan_to_launch(
    source: str,
    rig: RigOptions,
    request: RequestOptions,
    engine: Engine,
    *,
    replan: bool = False,
    llama_server: str | None = None,
) -> tuple[Plan, Mapping[str, float | int]]:
    """Return a plan that fits, with its files on disk, and the preset's sampling settings under `Llama`'s names."""
    sampling: Mapping[str, float | int] = {}
    if names_preset(source):
        preset = open_preset(source)
        sampling = preset.sampling
        plan = plan_from_preset(
            preset,
            engine,
            rig=rig.resolve(llama_server) if rig.given else None,
            request=request.resolve(preset.request),
            replan=replan,
            llama_server=llama_server,
        )
    else:
        plan = plan_job(prepare_job(source, rig.resolve(llama_server), request.resolve(), engine))
    if not plan.fits:
        show_plan(plan, command=False, stderr=True)
        raise typer.Exit(1)
    # The Python engine says what it lacks, but only after a download. llama-server answers with its usage.
    if rig.given and (not engine.python or any(model.origin is Origin.REMOTE for model in _models(plan.job))):
        require_cards(plan, llama_server)
    plan = with_cores_here(dataclasses.replace(plan, job=_on_disk(plan.job)))
    show_findings([finding for finding in plan.findings if finding.severity is not Severity.NOTE])
    return plan, sampling


def _models(job: Job) -> list[Model]:
    return [model for model in (job.model, job.projector, job.draft, *job.adapters) if model]


def _on_disk(job: Job) -> Job:
    return dataclasses.replace(
        job,
        model=_download(job.model),
        projector=job.projector and _download(job.projector),
        draft=job.draft and _download(job.draft),
        adapters=tuple(map(_download, job.adapters)),
    )


def _download(model: Model) -> Model:
    if model.origin is not Origin.REMOTE:
        return ensure_local(model)
    columns = ("Downloading", BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn())
    with Progress(*columns, TimeRemainingColumn(), console=console(stderr=True)) as progress:
        task = progress.add_task("", total=None)
        return ensure_local(model, lambda done, total: progress.update(task, completed=done, total=total))
