"""From a job to a plan with its findings: why it is as it is, or what would make it fit."""

from dataclasses import replace

from fit.context import plan_at_best_context
from fit.costing import MemoryCounter
from fit.explain import choice_findings, launch_findings, unverified_finding
from fit.job import Job
from fit.memory.breakdown import NoCountError
from fit.plan import Plan
from fit.remedies import remedies as remedies_for
from fit.search.feedback import Feedback
from fit.validity import require_valid_request


def make_plan(job: Job, counter: MemoryCounter | None, *, remedies: bool = True) -> Plan:
    """Return the best plan. If the counter fails, the estimate takes its place."""
    require_valid_request(job)
    try:
        return _make_plan(job, Feedback(counter if job.request.verify else None), None, remedies=remedies)
    except NoCountError as problem:
        return _make_plan(job, Feedback(None), problem, remedies=remedies)


def _make_plan(job: Job, feedback: Feedback, problem: NoCountError | None, *, remedies: bool) -> Plan:
    plan = plan_at_best_context(job, feedback)
    findings = [*unverified_finding(plan, problem), *launch_findings(plan)]
    if plan.fits:
        findings += choice_findings(plan)
    elif remedies:
        findings += remedies_for(plan, feedback)
    return replace(plan, findings=tuple(findings))
