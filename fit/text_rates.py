"""What `rigfit bench` measured of a model on real text. It holds on any rig."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TextRates:
    """Each is kept in a form that holds for any draft length or size of cache."""

    first_token: Mapping[str, float] = field(default_factory=dict, hash=False)  # its chance of acceptance, by drafter
    hit_odds: float | None = None  # of the expert cache: see fit/experts/cache.py

    def updated(self, newer: "TextRates") -> "TextRates":
        return TextRates({**self.first_token, **newer.first_token}, newer.hit_odds or self.hit_odds)
