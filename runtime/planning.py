"""Planning against the real world: the files, the engine's dry run, and this machine's state."""

from dataclasses import replace

from fit.codes import Code
from fit.costing import assess
from fit.findings import Finding
from fit.hardware.rig import Rig
from fit.job import Job
from fit.launch import Launch
from fit.llamacpp.engine import Engine
from fit.plan import Plan
from fit.planner import make_plan
from fit.request import Request
from gguf_tools.model import Model
from runtime.engine.bindings import find_bindings
from runtime.engine.dryrun.client import DryRunner
from runtime.engine.install import build_findings
from runtime.models.opening import model_findings, open_model
from runtime.rigs.numa import numa_findings


def prepare_job(source: str | Model, rig: Rig, request: Request, engine: Engine) -> Job:
    return Job(
        model=open_model(source) if isinstance(source, str) else source,
        rig=with_cores(rig, request.threads),
        request=request,
        engine=engine,
        projector=open_model(request.mmproj, "projector") if request.mmproj else None,
        draft=open_model(request.draft) if request.draft else None,
        adapters=tuple(open_model(path, "adapter") for path in request.loras),
    )


def with_cores(rig: Rig, threads: int | None) -> Rig:
    """Where the cores are only assumed, the user's thread count is the better evidence."""
    if not rig.cores_assumed or not threads or threads <= rig.host.cores:
        return rig
    note = Finding(
        Code.CORES_FROM_THREADS, f"{threads} threads were asked for, so {threads} cores are assumed instead."
    )
    return replace(rig, host=replace(rig.host, cores=threads), findings=(*rig.findings, note))


def plan_job(job: Job, *, remedies: bool = True) -> Plan:
    with DryRunner(find_bindings()) as counter:
        return _with_local_findings(make_plan(job, counter, remedies=remedies))


def assess_launch(job: Job, launch: Launch, depth: int | None = None) -> Plan:
    with DryRunner(find_bindings()) as counter:
        return _with_local_findings(assess(job, launch, counter, depth))


def _with_local_findings(plan: Plan) -> Plan:
    job, launch = plan.job, plan.launch
    local = (*model_findings(job.model), *build_findings(job, launch), *numa_findings(job, launch))
    return replace(plan, findings=(*plan.findings, *local))
