"""Where a token's time goes."""

from collections import defaultdict
from enum import Enum

from fit.hardware.rig import HOST
from fit.speed.time import Time

_LEAST_SECONDS = 1e-9  # a file with no weights still has a finite speed


class Work(Enum):
    """A kind of work, as it is described on a card and on the CPU."""

    WEIGHTS = ("reading dense weights on {}", "reading dense weights from RAM")
    EXPERTS = ("reading experts on {}", "reading experts from RAM")
    LAYERS = ("attention and small kernels on {}", "attention and small operations on the CPU")
    UPLOADS = ("uploading experts to {}", "")
    SPLITS = ("passing activations between devices", "")
    DISK = ("reading weights from disk", "")


class TimeBreakdown:
    def __init__(self, prompt_device: str) -> None:
        self._prompt_device = prompt_device
        self._decode: defaultdict[tuple[Work, str], float] = defaultdict(float)
        self._prefill: defaultdict[tuple[Work, str], float] = defaultdict(float)

    def add(self, work: Work, device: str, time: Time, times: float = 1) -> None:
        self._decode[work, device] += time.decode * times
        self._prefill[work, device] += time.prefill * times

    def total(self) -> Time:
        return Time(*(max(_LEAST_SECONDS, sum(part.values())) for part in (self._decode, self._prefill)))

    def on(self, device: str) -> Time:
        parts = (self._decode, self._prefill)
        return Time(*(sum(seconds for (_, place), seconds in part.items() if place == device) for part in parts))

    def cpu_time(self) -> Time:
        host = self.on(HOST)
        return Time(host.decode, host.prefill if self._prompt_device == HOST else 0.0)

    def bottleneck(self) -> str:
        """Name the largest part of a decoded token. Cards that do the same work count together."""
        seconds: defaultdict[tuple[Work, bool], float] = defaultdict(float)
        for (work, device), spent in self._decode.items():
            seconds[work, device == HOST] += spent
        if not seconds:
            return "the model has no weights to read"
        (work, on_cpu), spent = max(seconds.items(), key=lambda item: item[1])
        cards = [device for kind, device in self._decode if kind is work and device != HOST]
        doing = work.value[on_cpu].format(cards[0] if len(cards) == 1 else f"{len(cards)} GPUs")
        return f"{spent / self.total().decode:.0%} of each token is {doing}"
