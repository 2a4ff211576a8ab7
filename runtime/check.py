"""Checking a hand-written command or launch script, and planning a better one."""

import codecs
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fit.check.command_launch import launch_of
from fit.check.environment import ORDER, VISIBLE, kept_variables, variable_findings, visible_rig
from fit.check.review import review
from fit.check.shell.invocation import Invocation, read_script
from fit.findings import Finding
from fit.hardware.rig import Rig
from fit.job import Job
from fit.llamacpp.engine import Engine
from fit.llamacpp.override_kv import with_keys
from fit.llamacpp.read_args import Command, read_command
from fit.memory.kv_cache import CACHE_TYPES
from fit.plan import Plan
from fit.request import Request
from fit.speed.prediction import Speed, predict
from gguf_tools.errors import InputError
from gguf_tools.types import type_named
from runtime.models.opening import open_model
from runtime.planning import assess_launch, plan_job, prepare_job, with_cores

MOST_SCRIPT_BYTES = 2**18


@dataclass(frozen=True)
class Checked:
    plan: Plan  # of the command as it is written
    command: Command


@dataclass(frozen=True)
class Better:
    """The planner's command for the same model, with the user's other flags."""

    plan: Plan
    before: Speed  # the checked command's, at the same depth


def open_script(path: str) -> Invocation:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_SCRIPT_BYTES + 1)
    except (OSError, ValueError) as problem:
        raise InputError(f"Cannot read the script {path}: {getattr(problem, 'strerror', problem)}.") from None
    if len(data) > MOST_SCRIPT_BYTES:
        raise InputError(f"{path} is too large to be a launch script. To plan for a model, use `rigfit plan`.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace") if wide else data.decode("utf-8-sig", "surrogateescape")
    folder = Path(path).absolute().parent
    try:
        invocation = read_script(text, {"0": str(Path(path).absolute()), **os.environ}, str(folder))
    except InputError as problem:
        raise InputError(f"{path}: {problem}") from None
    return replace(invocation, directory=str(folder / invocation.directory))


def check(
    invocation: Invocation,
    find_rig: Callable[[Sequence[str]], Rig],
    engine: Engine,
    request: Request,
    *,
    model: str | None = None,
    depth: int | None = None,
) -> Checked:
    """Cost a command. `find_rig` takes its RPC servers. `model` stands in for the one that it names."""
    command = read_command(invocation.args, {**os.environ, **invocation.variables}, engine)
    numa = replace(invocation.numa, engine_mode=command.settings.numa.engine_mode)
    command = replace(command, settings=replace(command.settings, numa=numa))
    source = model or _model_source(command, invocation.directory)
    rig = _rig_under(invocation.variables, lambda: find_rig(command.rpc))
    request = _request(command, request, invocation.directory)
    job = prepare_job(with_keys(open_model(source), command.keys), with_cores(rig, command.threads), request, engine)
    plan = assess_launch(job, launch_of(command, job.model, job.rig), depth)
    findings = (*invocation.findings, *variable_findings(invocation.variables, rig), *command.findings)
    return Checked(_with_findings(plan, (*findings, *review(command, plan))), command)


def improve(checked: Checked, depth: int | None = None) -> Better | None:
    """Plan around what the command asks for on purpose. None if no plan fits."""
    old, command = checked.plan, checked.command
    job = _job_for_planning(old, command)
    try:
        plan = plan_job(job, remedies=False)
    except InputError:  # the engine takes settings that the planner does not, and the report on them still stands
        return None
    launch = replace(plan.launch, extra_args=command.extra_args)
    if not (job.rig.detected or job.rig.host.nodes):  # the script knows more of the sockets than the rig does
        launch = replace(launch, settings=replace(launch.settings, numa=command.settings.numa))
    if command.settings.embeddings:
        launch = replace(launch, settings=replace(launch.settings, embeddings=True, batch=launch.settings.ubatch))
    if plan.fits and (depth is not None or command.settings.embeddings):
        plan = assess_launch(plan.job, launch, depth)
    if not plan.fits:
        return None
    return Better(replace(plan, launch=launch), predict(old.job, old.launch, plan.speed.depth))


def _model_source(command: Command, directory: str) -> str:
    if command.model is None:
        raise InputError("The command names no model. Add -m FILE to it, or give rigfit --model MODEL.")
    source = _located(command.model, directory)
    if ":" not in source[2:] and not os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111 (never raise)
        raise InputError(
            f"The command's model, {source[:300]}, is not on this machine. "
            "Give rigfit a stand-in with --model: a file, hf:owner/repo:quant or example:NAME."
        )
    return source


def _located(source: str, directory: str) -> str:
    """Look for a script's file from the script's folder, and then from this one."""
    for spelling in (source, source.replace("\\", "/")):
        if directory and os.path.exists(beside := Path(directory, spelling)):  # noqa: PTH110
            return str(beside)
    return source


def _rig_under(variables: Mapping[str, str], find_rig: Callable[[], Rig]) -> Rig:
    with _environment({name: variables[name] for name in (VISIBLE, ORDER) if name in variables}):
        rig = find_rig()  # detection follows these two by itself
    rig = rig if rig.detected else visible_rig(rig, variables)
    return replace(rig, env=tuple((kept_variables(variables) | dict(rig.env)).items()))


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _request(command: Command, request: Request, directory: str) -> Request:
    return replace(
        request,
        mmproj=command.projector and _located(command.projector, directory),
        draft=command.draft and _located(command.draft, directory),
        mtp=command.mtp,
        loras=tuple(_located(path, directory) for path in command.loras),
    )


def _job_for_planning(old: Plan, command: Command) -> Job:
    settings, model = old.launch.settings, old.job.model
    parallel = settings.n_parallel if command.slots_given else 1
    context = settings.context // parallel if command.context else None
    # The planner uses one type for K and V: the finer of the two, so that no quality is lost.
    kinds = [kind for kind in (settings.cache_k, settings.cache_v) if kind in CACHE_TYPES] or ["q4_0"]
    request = replace(
        old.job.request,
        context=context and min(context, model.context_length or context),
        parallel=parallel,
        cache_type=max(kinds, key=lambda kind: type_named(kind).row_bytes(256)),
        ubatch=settings.ubatch if settings.embeddings else None,  # it limits the length of an input there
        cache_ram=settings.prompt_cache if command.cache_ram_given and settings.prompt_cache >= 0 else None,
    )
    return replace(old.job, request=request)


def _with_findings(plan: Plan, findings: Sequence[Finding]) -> Plan:
    return replace(plan, findings=tuple(dict.fromkeys((*findings, *plan.findings))))
