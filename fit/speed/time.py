"""The unit of the speed model."""

from collections.abc import Iterable
from typing import NamedTuple


class Time(NamedTuple):
    """Seconds per token of each kind."""

    decode: float = 0.0
    prefill: float = 0.0

    def times(self, factor: float) -> "Time":
        return Time(self.decode * factor, self.prefill * factor)


def total_time(times: Iterable[Time]) -> Time:
    decode = prefill = 0.0
    for time in times:
        decode += time.decode
        prefill += time.prefill
    return Time(decode, prefill)
