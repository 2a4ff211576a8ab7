"""Measuring a plan's alternatives until the budget is spent, and keeping the fastest.

One setting changes at a time, and a change is kept if a turn of the goal gets at least 3% faster. When no new neighbour
is left, the plan and its three nearest rivals are measured again, and their medians decide. Each candidate is counted
before it is loaded. Every trial does the same work, which is sized to the budget, and only the first is sure to finish.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fit.launch import Launch
from fit.plan import Plan
from fit.speed.workload import workload_for
from gguf_tools.errors import EngineError, InputError
from runtime.bench.changes import Change, changed, changes_to_try
from runtime.bench.measure import measure
from runtime.bench.workload import BenchWork, Measurement

WORTHWHILE = 1.03  # a smaller gain is within the noise of one measurement
FINALISTS = 3


@dataclass(frozen=True)
class Trial:
    change: Change
    plan: Plan | None = None
    samples: tuple[Measurement, ...] = ()
    problem: str = ""  # why it was not measured

    @property
    def measured(self) -> Measurement | None:
        """The median speeds."""
        if not self.samples:
            return None
        return replace(
            self.samples[0],
            decode_tps=statistics.median(sample.decode_tps for sample in self.samples),
            prefill_tps=statistics.median(sample.prefill_tps for sample in self.samples),
        )

    @property
    def seconds(self) -> float:
        """The measured time of one turn of the plan's goal."""
        if not (self.plan and self.measured):
            return float("inf")
        turn = workload_for(self.plan.job.request.goal, self.plan.launch.settings.n_ctx_seq)
        return turn.seconds(1 / self.measured.decode_tps, 1 / self.measured.prefill_tps)


def tunes_on_text(plan: Plan) -> bool:
    """Return whether some trial's speed would depend on the text, so that all must be timed on real text."""
    return not plan.job.engine.python and any(one.draft_tokens or one.moe_cache for one in changes_to_try(plan))


def tune(
    first: Trial, program: Path | None, work: BenchWork, deadline: float, on_start: Callable[[Change], None]
) -> tuple[list[Trial], Trial]:
    """Return every trial, and the best. `first` is the plan, as measured. `deadline` is by `time.monotonic()`."""
    assert first.plan is not None
    tuning = _Tuning(first.plan, [first], lambda plan: measure(plan, program, work, deadline)[1], deadline, on_start)
    tuning.climb(work.prompt)
    tuning.repeat_the_finalists()
    return tuning.trials, tuning.best()


@dataclass
class _Tuning:
    plan: Plan
    trials: list[Trial]  # the plan's own comes first
    measure: Callable[[Plan], Measurement]
    deadline: float
    on_start: Callable[[Change], None]

    def best(self) -> Trial:
        fastest = min(self.trials, key=lambda trial: trial.seconds)
        return fastest if fastest.seconds * WORTHWHILE < self.trials[0].seconds else self.trials[0]

    def climb(self, prompt: int) -> None:
        """Try the neighbours of the best so far, and then those of the new best, until none is new."""
        start = None
        while (best := self.best()) is not start and best.plan:
            start = best
            for step in changes_to_try(best.plan):
                change = self.best().change.then(step)
                if all(trial.change != change for trial in self.trials) and (trial := self._try(change, prompt)):
                    self.trials.append(trial)

    def repeat_the_finalists(self) -> None:
        """Spend the rest of the budget on the plan and its nearest rivals, in turns, so that noise picks no winner."""
        while time.monotonic() < self.deadline:
            ranked = sorted((trial for trial in self.trials[1:] if trial.samples), key=lambda trial: trial.seconds)
            if not ranked:
                return
            trial = min([self.trials[0], *ranked[:FINALISTS]], key=lambda trial: len(trial.samples))
            assert trial.plan is not None
            self.on_start(trial.change)
            try:
                again = replace(trial, samples=(*trial.samples, self.measure(trial.plan)))
            except (TimeoutError, EngineError):
                return
            self.trials = [again if one is trial else one for one in self.trials]

    def _try(self, change: Change, prompt: int) -> Trial | None:
        """Return None if the change leads back to a launch that was measured."""
        if time.monotonic() >= self.deadline:
            return Trial(change, problem="out of time")
        if change.ubatch and min(change.ubatch, self.plan.launch.settings.ubatch_tokens) >= prompt:
            return Trial(change, problem="needs a larger --budget")  # the timed prompt is one ubatch either way
        try:
            candidate = changed(self.plan, change)
            if not candidate.fits:
                return Trial(change, problem="does not fit")
            if candidate.launch in self._measured_launches():
                return None
            self.on_start(change)
            return Trial(change, candidate, (self.measure(candidate),))
        except TimeoutError:
            return Trial(change, problem="out of time")
        except (EngineError, InputError) as error:
            return Trial(change, problem=str(error).splitlines()[0])

    def _measured_launches(self) -> list[Launch]:
        return [trial.plan.launch for trial in self.trials if trial.plan]
