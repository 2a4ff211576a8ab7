"""Several models planned for one rig, and which to take."""

from collections.abc import Sequence
from dataclasses import dataclass

from fit.findings import Finding
from fit.plan import Plan
from gguf_tools.summary import bits_per_weight, parameters, quant_name

_LOSSLESS_BITS = 8  # a quant this wide loses next to nothing, so more bits only cost speed
_MUCH_FASTER = 1.5


@dataclass(frozen=True)
class Compared:
    source: str
    plan: Plan
    largest_context: int | None  # None: none fits

    @property
    def size(self) -> int:
        return self.plan.job.model.size

    @property
    def shortfall(self) -> int:
        return sum(device.shortfall_bytes for device in self.plan.devices)


@dataclass(frozen=True)
class Comparison:
    candidates: tuple[Compared, ...]  # the smallest first
    skipped: tuple[Finding, ...] = ()  # files that could not be planned

    @property
    def recommended(self) -> Compared | None:
        """The most faithful that fits, taking size for quality. One that must page from disk is the last resort."""
        fitting = [candidate for candidate in self.candidates if candidate.plan.fits]
        in_memory = [each for each in fitting if not any(device.paged_bytes for device in each.plan.devices)]
        if not in_memory:
            return next(iter(fitting), None)
        return next((each for each in in_memory if _as_good(each, in_memory[-1])), in_memory[-1])

    @property
    def faster(self) -> Compared | None:
        """The largest that decodes much faster than the recommended one."""
        best = self.recommended
        floor = _MUCH_FASTER * best.plan.speed.decode_tps if best else 0
        quick = [each for each in self.candidates if each.plan.fits and each.plan.speed.decode_tps > floor]
        return quick[-1] if quick else None

    def to_dict(self) -> dict[str, object]:
        best, faster = self.recommended, self.faster
        return {
            "format": 1,
            "models": [_row(candidate, candidate is best) for candidate in self.candidates],
            "recommended": best and best.source,
            "faster": faster and faster.source,
            "findings": [finding.to_dict() for finding in self.skipped],
        }


def compared(candidates: Sequence[Compared], skipped: Sequence[Finding]) -> Comparison:
    return Comparison(tuple(sorted(candidates, key=lambda each: (each.size, each.source))), tuple(skipped))


def _as_good(candidate: Compared, largest: Compared) -> bool:
    model = candidate.plan.job.model
    return parameters(model) == parameters(largest.plan.job.model) and bits_per_weight(model) >= _LOSSLESS_BITS


def _row(candidate: Compared, recommended: bool) -> dict[str, object]:
    plan, model = candidate.plan, candidate.plan.job.model
    whole = plan.to_dict()
    return {
        "source": candidate.source,
        "name": model.name,
        "quant": quant_name(model),
        "bytes": model.size,
        "shards": len(model.shards),
        "bits_per_weight": bits_per_weight(model),
        "fits": plan.fits,
        "verified": plan.verified,
        "shortfall_bytes": candidate.shortfall,
        "context": whole["context"],
        "max_context": candidate.largest_context,
        "speed": whole["speed"] if plan.fits else None,
        "recommended": recommended,
        "findings": whole["findings"],
    }
