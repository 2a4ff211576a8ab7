"""What a measurement says: whether something is wrong, and how to correct the speed model for this rig."""

import math

from fit.codes import Code
from fit.experts.cache import assumed_hit_rate, cache_groups, hit_odds
from fit.findings import Finding, warning
from fit.hardware.rig import Calibration
from fit.llamacpp.draft import drafter_of
from fit.plan import Plan
from fit.speed.drafting import drafter_name, first_token_for
from fit.text_rates import TextRates
from runtime.bench.workload import BenchWork, Measurement, predicted
from runtime.rigs.calibration import GREATEST_RATIO, LEAST_RATIO

SHORTFALL = 0.6  # of the prediction: below the range that the speed model gives for a known card
MOST_TELLING_CACHE = 0.8  # of the experts: a larger cache has nearly only hits, whatever the model
BUSY_CPUS = 0.5  # more than a desktop at rest keeps busy

_CPU_CAUSES = (
    "Look for other busy programs, RAM below its rated speed, or a build without AVX2. `rigfit doctor` checks."
)
_GPU_CAUSES = (
    "Look for another program on a card, a throttled card or a slow PCIe slot. A driver that pages VRAM through RAM "
    "does this too: try a larger --margin."
)


def shortfalls(plan: Plan, work: BenchWork, measured: Measurement) -> list[Finding]:
    """The uncalibrated model is asked too, so that calibrating on a faulty rig does not hide the fault."""
    findings = []
    speeds = (predicted(plan, work), predicted(plan, work, calibrated=False))
    for phase in ("decode", "prefill"):
        expected = max(speeds, key=lambda speed: getattr(speed, f"{phase}_tps"))
        share = getattr(measured, f"{phase}_tps") / getattr(expected, f"{phase}_tps")
        if share < SHORTFALL:
            against = "the prediction" if expected is speeds[0] else "the prediction before calibration"
            causes = _CPU_CAUSES if getattr(expected, f"cpu_share_{phase}") >= 0.5 else _GPU_CAUSES
            code = Code.DECODE_SHORTFALL if phase == "decode" else Code.PREFILL_SHORTFALL
            findings.append(warning(code, f"Shortfall: {phase} ran at {share:.0%} of {against}.", causes))
    return findings


def crowded(plan: Plan, other_cpus: float) -> bool:
    """Whether other programs, keeping this many CPUs busy, took cores from the engine."""
    return other_cpus > max(0, plan.job.rig.host.cores - plan.launch.settings.threads) + BUSY_CPUS


def why_not_calibrate(plan: Plan) -> str | None:
    """Name what, if anything, makes this launch's speed say little about the rig."""
    reasons = {
        "weights are paged from disk": plan.devices[-1].paged_bytes,
        "a draft's speed depends on the text": plan.launch.settings.draft_tokens,
        "the expert cache's speed depends on the text": plan.launch.settings.moe_cache,
        "part of the model is on another machine": any(
            plan.job.rig.gpu(d).remote for d in plan.launch.placement.devices
        ),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def calibrated(plan: Plan, work: BenchWork, measured: Measurement) -> Calibration:
    """Return the rig's calibration, corrected so that it would have predicted this measurement."""
    speed, old = predicted(plan, work), plan.job.rig.calibration or Calibration()
    cpu_decode, gpu_decode = _corrections(speed.decode_tps / measured.decode_tps, speed.cpu_share_decode)
    cpu_prefill, gpu_prefill = _corrections(speed.prefill_tps / measured.prefill_tps, speed.cpu_share_prefill)
    return Calibration(
        cpu_decode=_bounded(old.cpu_decode * cpu_decode),
        gpu_decode=_bounded(old.gpu_decode * gpu_decode),
        cpu_prefill=_bounded(old.cpu_prefill * cpu_prefill),
        gpu_prefill=_bounded(old.gpu_prefill * gpu_prefill),
    )


def text_rates(plan: Plan, measured: Measurement) -> TextRates:
    """Return the measured acceptance and hit rate, in the forms that hold for other launches of this model."""
    job, settings = plan.job, plan.launch.settings
    first_token = {}
    if measured.acceptance is not None and (drafter := drafter_of(settings)):
        first_token[drafter_name(job, drafter)] = first_token_for(measured.acceptance, settings.draft_tokens)
    groups = [group for group in cache_groups(job.model, plan.launch.placement, settings) if group.slots]
    if measured.hit_rate is None or not groups or not all(assumed_hit_rate(job.model, group) for group in groups):
        return TextRates(first_token)
    fraction = sum(group.slots for group in groups) / sum(len(group.layers) * group.experts for group in groups)
    return TextRates(first_token, hit_odds(measured.hit_rate, fraction) if fraction <= MOST_TELLING_CACHE else None)


def _corrections(ratio: float, cpu_share: float) -> tuple[float, float]:
    """Split real over predicted time between the CPU and the GPUs.

    One measurement cannot tell two unknowns apart. The side with less of the time is corrected by as much as the
    measurement tells of it: not at all with no share, and in full with half. The other side takes the rest.
    """
    small_share = max(0.0, min(cpu_share, 1 - cpu_share))
    small = math.pow(ratio, 2 * small_share)
    large = max((ratio - small_share * small) / (1 - small_share), ratio / 2)
    return (large, small) if cpu_share >= 0.5 else (small, large)


def _bounded(ratio: float) -> float:
    return min(max(ratio, LEAST_RATIO), GREATEST_RATIO)
