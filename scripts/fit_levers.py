"""Fit what drafting, tensor split and the expert cache cost to published pairs of runs. fit_speed.py runs this."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from fit.hardware.rig import Family
from fit.launch import Launch
from fit.speed.constants import COLUMN_PRIORS, Constants, Levers
from fit.speed.prediction import predict
from fit.speed.processors import kernel_family
from scripts.speed_runs import Pair

# Standard deviations, in natural logarithms: of a gain around the model's, and of a constant around its prior.
DECODE_NOISE, PREFILL_NOISE = 0.08, 0.20
LEVER_SPREAD, COLUMN_SPREAD = 0.6, 0.3


@dataclass(frozen=True)
class Gain:
    """Predicted over published gain."""

    pair: Pair
    decode: float
    prefill: float | None


def gain_of(pair: Pair, constants: Constants) -> Gain:
    def decode(launch: Launch) -> float:
        return predict(pair.job, launch, pair.depth, constants=constants).decode_tps

    def prefill(launch: Launch) -> float:
        depth = pair.depth + max(0, pair.prompt - launch.settings.ubatch) // 2
        return predict(pair.job, launch, depth, prompt=pair.prompt, constants=constants).prefill_tps

    return Gain(
        pair,
        decode(pair.after) / decode(pair.before) / pair.decode_gain,
        pair.prefill_gain and prefill(pair.after) / prefill(pair.before) / pair.prefill_gain,
    )


def fit_levers(pairs: Sequence[Pair], base: Constants) -> Constants:
    """Return `base` with the most probable levers and columns, given their priors and these pairs."""
    priors = np.array([*Levers(), *COLUMN_PRIORS.values()])
    levers = len(Levers._fields)
    spreads = np.array([LEVER_SPREAD] * levers + [COLUMN_SPREAD] * len(COLUMN_PRIORS))
    alike = Counter((pair.rig_name, pair.lever) for pair in pairs)  # a rig's many pairs share its quirks

    def constants_at(logs: NDArray[np.float64]) -> Constants:
        values = [float(value) for value in priors * np.exp(logs)]
        columns = dict(zip(COLUMN_PRIORS, values[levers:], strict=True))
        return replace(base, levers=Levers(*values[:levers]), columns=columns)

    @lru_cache(maxsize=4096)  # most steps change a family that this pair does not have
    def misses(pair: Pair, own: Levers, columns: frozenset[tuple[Family, float]]) -> list[float]:
        gain = gain_of(pair, replace(base, levers=own, columns=dict(columns)))
        ratios = ((gain.decode, DECODE_NOISE), (gain.prefill, PREFILL_NOISE))
        weight = alike[pair.rig_name, pair.lever] ** -0.5
        return [weight * math.asinh(math.log(ratio) / noise) for ratio, noise in ratios if ratio]

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        constants = constants_at(logs)
        found = []
        for pair in pairs:
            families = {kernel_family(gpu.card) for gpu in pair.job.rig.gpus}
            found += misses(pair, constants.levers, frozenset((name, constants.columns[name]) for name in families))
        return np.concatenate([found, logs / spreads])

    return constants_at(least_squares(residuals, np.zeros(len(priors)), ftol=1e-2).x)


def errors(ratios: Sequence[float | None]) -> list[float]:
    return [abs(ratio - 1) for ratio in ratios if ratio]


def report_gains(title: str, gains: Sequence[Gain]) -> None:
    print(f"\n{title}: error of the predicted gain, median and worst (pairs)")
    for lever in ("all levers", *sorted({gain.pair.lever for gain in gains})):
        own = [gain for gain in gains if lever in ("all levers", gain.pair.lever)]
        columns = (errors([gain.decode for gain in own]), errors([gain.prefill for gain in own]))
        decode, prefill = (f"{statistics.median(one):4.0%} {max(one):4.0%} ({len(one)})" for one in columns)
        print(f"  {lever:18} decode {decode:16} prefill {prefill}")


def show_gains(gains: Sequence[Gain]) -> None:
    print("\ndecode prefill  gain  (predicted over published gain; held out)")
    for gain in gains:
        pair = gain.pair
        cells = (f"{ratio:6.2f}" if ratio else " " * 6 for ratio in (gain.decode, gain.prefill, pair.decode_gain))
        print(*cells, f" {pair.label[:110]} at {pair.depth}")
