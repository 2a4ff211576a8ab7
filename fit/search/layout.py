"""What the search tries, and what comes of it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fit.launch import Settings
from fit.memory.roles import DeviceRoles
from fit.search.movable import FfnPlacement

LayerSplit = tuple[int, ...]  # how many layers the host has, then each card in order


@dataclass(frozen=True)
class Options:
    """All that is settled before layers and tensors are placed."""

    settings: Settings
    order: tuple[str, ...]  # of `--device`; a card that is given nothing drops out
    pipelined: bool = False  # every tensor stays with its layer, on a card, so that the engine overlaps ubatches
    cache_share: float = 0.0  # of the largest expert cache that has room; 0: the size is that of the settings

    @property
    def kind(self) -> Literal["plain", "pipelined", "cached"]:
        if self.cache_share:
            return "cached"
        return "pipelined" if self.pipelined else "plain"

    def with_settings(self, settings: Settings) -> "Options":
        return replace(self, settings=settings)


class Score(NamedTuple):
    """Lower is better, and an earlier field outweighs all later ones."""

    idle_cache: int  # bytes of an expert cache that is kept from its work by layers in RAM
    card_shortfall: int
    ram_shortfall: int  # RAM can be bought or paged, so if something must be short, it is RAM
    seconds: float  # for the goal's workload

    @property
    def fits(self) -> bool:
        return not (self.idle_cache or self.card_shortfall or self.ram_shortfall)

    def times(self, factor: float) -> "Score":
        """Return the score with its time multiplied."""
        return self._replace(seconds=self.seconds * factor)


@dataclass(frozen=True)
class Layout:
    """A placement in the search's terms. The mappings have the cards in use and the host."""

    score: Score
    split: LayerSplit
    ffn: Counter[FfnPlacement]
    moe_cache: int
    moe_cpu_share: float
    roles: Mapping[str, DeviceRoles]
    held: Mapping[str, int]  # bytes of weights and caches
    room: Mapping[str, int]  # what is left; negative if the device is short

    @property
    def could_fit(self) -> bool:
        """Whether the devices have enough room between them."""
        return sum(self.room.values()) >= 0


def score_of(layout: Layout) -> Score:
    return layout.score
