"""Fit the speed model's constants to published runs, and report its error on rigs that the fit did not see.

python -m scripts.fit_speed [--rows] [--write]
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from fit.hardware.rig import HOST, Family
from fit.job import Job
from fit.speed.constants import FITTED_FILE, KERNEL_PRIORS, PRIORS, Constants, Kernels, Shared
from fit.speed.prediction import predict
from fit.speed.processors import kernel_family
from fit.units import GIB
from scripts.speed_runs import Run, read_runs

Vector = NDArray[np.float64]

FOLDS = 6
# Standard deviations, in natural logarithms: of a rig's speeds around the model's, and of a constant around its prior.
DECODE_NOISE, PREFILL_NOISE = 0.10, 0.20
WITHIN_A_RIG = 0.5  # of that noise
FAMILY_SPREAD = Kernels(bandwidth=0.10, unpack=0.25, kernel_us=0.30, matmul=0.30, attention=0.30)
SHARED_SPREAD, SHARE_SPREAD = 0.35, 0.12
SHARES = ("bandwidth", "ram_bandwidth", "expert_reads", "link_bandwidth")  # of a peak, so never above MOST_SHARE
MOST_SHARE = 0.97
RANGE = (10, 90)  # percentiles of the held-out errors


@dataclass(frozen=True)
class Result:
    """Predicted over published speed."""

    run: Run
    decode: float | None
    prefill: float | None


def constants_at(logs: Vector) -> Constants:
    """Scale each prior by the exponential of its entry: first the shared ones, then each family's."""
    factors = iter(np.exp(logs))
    shared = Shared(*(float(prior * next(factors)) for prior in PRIORS.shared))
    kernels = {name: Kernels(*(float(prior * next(factors)) for prior in own)) for name, own in KERNEL_PRIORS.items()}
    return Constants(kernels, shared)


def score(run: Run, constants: Constants) -> Result:
    families = {kernel_family(gpu.card) for gpu in run.rig.gpus}
    return _score(run, constants.shared, frozenset((family, constants.kernels[family]) for family in families))


@lru_cache(maxsize=8192)  # most steps of the fit change a family that this run does not have
def _score(run: Run, shared: Shared, kernels: frozenset[tuple[Family, Kernels]]) -> Result:
    constants, given = Constants(dict(kernels), shared), (Job(run.model, run.rig), run.launch)
    decode = run.decode_tps and predict(*given, run.depth, constants=constants).decode_tps / run.decode_tps
    prefill = run.prefill_tps and (
        predict(*given, run.prompt_depth, prompt=run.prompt, constants=constants).prefill_tps / run.prefill_tps
    )
    return Result(run, decode, prefill)


def _misses(ratios: Sequence[float | None], noise: float) -> list[float]:
    """Count a rig's common error once, and then how its runs differ, which is known better. asinh tames outliers."""
    logs = [math.log(ratio) for ratio in ratios if ratio]
    if not logs:
        return []
    common = statistics.fmean(logs)
    return [math.asinh(common / noise), *(math.asinh((log - common) / (noise * WITHIN_A_RIG)) for log in logs)]


def fit_constants(runs: Sequence[Run]) -> Constants:
    """Return the most probable constants, given their priors and these runs."""
    by_rig = {name: [run for run in runs if run.rig_name == name] for name in sorted({run.rig_name for run in runs})}
    names = [*Shared._fields, *Kernels._fields * len(KERNEL_PRIORS)]
    priors = [*PRIORS.shared, *(prior for kernels in KERNEL_PRIORS.values() for prior in kernels)]
    shared_spreads = [SHARE_SPREAD if name in SHARES else SHARED_SPREAD for name in Shared._fields]
    spreads = np.array([*shared_spreads, *FAMILY_SPREAD * len(KERNEL_PRIORS)])
    most = [math.log(MOST_SHARE / prior) if name in SHARES else 5 for name, prior in zip(names, priors, strict=True)]

    def residuals(logs: Vector) -> Vector:
        constants = constants_at(logs)
        misses = []
        for own in by_rig.values():
            results = [score(run, constants) for run in own]
            misses += _misses([result.decode for result in results], DECODE_NOISE)
            misses += _misses([result.prefill for result in results], PREFILL_NOISE)
        return np.concatenate([misses, logs / spreads])

    return constants_at(least_squares(residuals, np.zeros(len(names)), bounds=(-5, most), ftol=1e-3).x)


def held_out(runs: Sequence[Run], folds: int = FOLDS) -> list[Result]:
    """Predict every run with constants that were fitted without its rig."""
    rigs = sorted({run.rig_name for run in runs})
    results = []
    for fold in range(folds):
        constants = fit_constants([run for run in runs if run.rig_name not in rigs[fold::folds]])
        results += [score(run, constants) for run in runs if run.rig_name in rigs[fold::folds]]
    return sorted(results, key=lambda result: runs.index(result.run))


def median_error(ratios: Sequence[float | None]) -> float:
    return statistics.median(abs(ratio - 1) for ratio in ratios if ratio)


def _range(ratios: Sequence[float | None]) -> tuple[float, float]:
    low, high = np.percentile([1 / ratio for ratio in ratios if ratio], RANGE)
    return round(float(low), 2), round(float(high), 2)


def _uses_ram(run: Run) -> bool:
    placement = run.launch.placement
    return HOST in (*placement.layer_devices, *placement.moved.values())


def _report(title: str, results: Sequence[Result]) -> None:
    kinds: dict[str, Callable[[Run], bool]] = {
        "all runs": lambda run: True,
        "all on GPUs": lambda run: not _uses_ram(run),
        "GPUs and RAM": lambda run: _uses_ram(run) and bool(run.rig.gpus),
        "CPU only": lambda run: not run.rig.gpus,
    }
    print(f"\n{title}: median error (runs)")
    for kind, belongs in kinds.items():
        own = [result for result in results if belongs(result.run)]
        columns = ([result.decode for result in own], [result.prefill for result in own])
        decode, prefill = (f"{median_error(ratios):4.0%} ({sum(map(bool, ratios))})" for ratios in columns)
        print(f"  {kind:14} decode {decode:12} prefill {prefill}")


def _show_rows(results: Sequence[Result]) -> None:
    print("decode prefill  size  (predicted over published; held out)")
    for result in results:
        run = result.run
        size = run.published_gib and run.model.size / GIB / run.published_gib
        cells = (f"{ratio:6.2f}" if ratio else " " * 6 for ratio in (result.decode, result.prefill, size))
        print(*cells, f" {run.label[:80]} at {run.depth}")


def _write(constants: Constants) -> None:
    def rounded(values: Kernels | Shared) -> dict[str, float]:
        return {name: float(f"{value:.3g}") for name, value in values._asdict().items()}

    stored = {
        "format": 1,
        "shared": rounded(constants.shared),
        "kernels": {family.value: rounded(kernels) for family, kernels in constants.kernels.items()},
        "decode_range": constants.decode_range,
        "prefill_range": constants.prefill_range,
    }
    FITTED_FILE.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="show every run's held-out error")
    parser.add_argument("--write", action="store_true", help=f"store the constants in {FITTED_FILE.name}")
    options = parser.parse_args()
    runs = read_runs()
    results = held_out(runs)
    decode_range, prefill_range = _range([r.decode for r in results]), _range([r.prefill for r in results])
    constants = replace(fit_constants(runs), decode_range=decode_range, prefill_range=prefill_range)
    if options.rows:
        _show_rows(results)
    _report("Held out by rig", results)
    _report("In the fit", [score(run, constants) for run in runs])
    print(f"\nFour held-out runs in five: decode {decode_range}, prefill {prefill_range} times the prediction")
    if options.write:
        _write(constants)


if __name__ == "__main__":
    main()
