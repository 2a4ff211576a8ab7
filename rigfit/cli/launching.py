"""What `run`, `serve` and `bench` share: their options for the engine, and what they show before a load."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from fit.findings import Severity
from gguf_tools.errors import InputError
from rigfit.cli.options import RequestOptions, RigOptions
from rigfit.views.download import download_with_progress
from rigfit.views.plan import show_plan
from rigfit.views.progress import progress
from rigfit.views.serve import show_findings
from runtime.launch import EngineChoice, Launchable, Wanted, prepare_launch, with_files_on_disk
from runtime.presets.folder import names_preset
from runtime.presets.store import open_preset

SourceArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL|PRESET", help="A model, as `plan` takes it, or a preset's name or file."),
]
_ECHO_S = 0.5  # a shell or a launcher may pass on a signal that has come already, which must not cut the way out short
_ENGINE_HELP = (
    "auto: the preset's llama-server, else the one on PATH, else llama-cpp-python. "
    "`run` takes llama-cpp-python before the one on PATH, if it can drive the cards."
)


@dataclass(frozen=True)
class LaunchOptions:
    engine: Annotated[EngineChoice, typer.Option("--engine", help=_ENGINE_HELP)] = EngineChoice.AUTO
    llama_server: Annotated[
        str | None, typer.Option("--llama-server", metavar="PATH", help="The llama-server to run, or its folder.")
    ] = None
    replan: Annotated[bool, typer.Option("--replan", help="Plan a preset afresh, for this machine as it is now.")] = (
        False
    )

    def wanted(self, source: str, rig: RigOptions, request: RequestOptions) -> Wanted:
        """Return all that the command line asks for, with the preset read if `source` names one."""
        preset = open_preset(source) if names_preset(source) else None
        return Wanted(
            source,
            preset,
            request.resolve(preset.request if preset else None),
            rig.resolve if rig.given else None,
            self.engine,
            self.llama_server,
            self.replan,
        )


@contextlib.contextmanager
def exit_on_signals(status: Callable[[int], int]) -> Iterator[None]:
    """Exit by an exception, with the `status` for the signal's number, so that a child is stopped on the way out.

    It is not for an engine in this process, whose callbacks would swallow the exception.
    """
    first_heard = None

    def leave(number: int, _: object) -> None:
        nonlocal first_heard
        if first_heard is None:
            first_heard = time.monotonic()
        elif time.monotonic() - first_heard < _ECHO_S:
            return
        sys.exit(status(number))

    with contextlib.ExitStack() as handlers:
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK"):
            number = getattr(signal, name, None)
            if number is None:  # no system has all four
                continue
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                before = signal.signal(number, leave)
                handlers.callback(signal.signal, number, before)
        yield


def ready_to_launch(wanted: Wanted, *, python_first: bool = False, needs_replies: bool = False) -> Launchable:
    """Return a plan that fits, with its files on disk. Show one that does not fit, and exit."""
    with progress("Planning"):
        launchable = prepare_launch(wanted, python_first=python_first)
    plan = launchable.plan
    if needs_replies and plan.launch.settings.embeddings:
        raise InputError(f"{plan.job.model.name} gives embeddings or scores, and no replies. Use `rigfit serve`.")
    if not plan.fits:
        show_plan(plan, command=False, stderr=True)
        raise typer.Exit(1)
    plan = with_files_on_disk(plan, download_with_progress)
    show_findings([finding for finding in plan.findings if finding.severity is not Severity.NOTE])
    return replace(launchable, plan=plan)
