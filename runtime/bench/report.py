"""All that `rigfit bench` found."""

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path

from fit.codes import Code
from fit.findings import Finding
from fit.hardware.rig import Calibration
from fit.plan import Plan
from fit.speed.prediction import Speed
from runtime.bench.calibrate import calibrated, crowded, shortfalls, why_not_calibrate
from runtime.bench.conversations import ReplayResult
from runtime.bench.measure import cpu_seconds_of_others, measure
from runtime.bench.tune import Trial
from runtime.bench.workload import BenchWork, Measurement, predicted
from runtime.rigs.calibration import store_calibration


@dataclass(frozen=True)
class Report:
    plan: Plan
    engine: str
    work: BenchWork
    measured: Measurement
    predicted: Speed
    findings: tuple[Finding, ...] = ()
    calibration: Calibration | None = None  # if one was stored
    trials: tuple[Trial, ...] = ()
    winner: Trial | None = None
    saved_to: Path | None = None
    replays: tuple[ReplayResult, ...] = ()

    def to_dict(self) -> dict[str, object]:
        return {
            "format": 1,
            "model": self.plan.job.model.source,
            "engine": self.engine,
            "argv": self.plan.argv,
            "context": self.plan.launch.settings.n_ctx_seq,
            "depth": self.work.depth,
            "prompt_tokens": self.work.prompt,
            "measured": dataclasses.asdict(self.measured),
            "predicted": {"decode_tps": self.predicted.decode_tps, "prefill_tps": self.predicted.prefill_tps},
            "calibration": self.calibration and dataclasses.asdict(self.calibration),
            "trials": [self._trial(trial) for trial in self.trials],
            "saved_to": self.saved_to and str(self.saved_to),
            "conversations": [dataclasses.asdict(result) for result in self.replays],
            "findings": [finding.to_dict() for finding in self.findings],
        }

    def _trial(self, trial: Trial) -> dict[str, object]:
        return {
            "change": str(trial.change),
            "argv": trial.plan and trial.plan.argv,
            "measured": trial.measured and dataclasses.asdict(trial.measured),
            "problem": trial.problem or None,
            "winner": trial is self.winner,
        }


def benchmark(plan: Plan, program: Path | None, work: BenchWork, *, calibrate: bool) -> Report:
    """Measure the plan, and store a calibration if it is asked for and would be true of the rig."""
    start, others = time.monotonic(), cpu_seconds_of_others()
    work, measured = measure(plan, program, work)
    other_cpus = (cpu_seconds_of_others() - others) / (time.monotonic() - start)
    findings, reason = shortfalls(plan, work, measured), why_not_calibrate(plan)
    if any(finding.code == Code.DECODE_SHORTFALL for finding in findings) and crowded(plan, other_cpus):
        reason = f"other programs kept {other_cpus:.1f} CPUs busy"
    calibration = None
    if calibrate and reason:
        findings.append(Finding(Code.NOT_CALIBRATED, f"No calibration was stored, because {reason}."))
    elif calibrate:
        calibration = calibrated(plan, work, measured)
        path = store_calibration(plan.job.rig, calibration, plan.job.model.name)
        findings.append(
            Finding(Code.CALIBRATED, f"Later plans on this rig are calibrated. To undo that, delete {path}")
        )
    engine = "llama-server" if program else "python"
    return Report(plan, engine, work, measured, predicted(plan, work), tuple(findings), calibration)
