"""What the speed model charges for each thing that the search moves, in seconds of a turn."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, combinations, pairwise

from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Settings
from fit.search.knapsack import Offer
from fit.search.movable import Stock, shape_of
from fit.speed.op_costs import OpCosts
from fit.speed.shared_work import pipeline_saving
from fit.speed.workload import Workload
from gguf_tools.model import Tensor

# A chain's kind, its block's device, and the device of each of its parts.
Spread = tuple[int, str, tuple[str, ...]]


class Prices:
    def __init__(self, job: Job, settings: Settings, stock: Stock, turn: Workload, prefill_gpu: str | None) -> None:
        self._pace = OpCosts(job, settings, [prefill_gpu] if prefill_gpu else [], turn.depth, turn.prompt)
        self._job, self._settings, self._stock, self._turn, self._prefill_gpu = job, settings, stock, turn, prefill_gpu
        self._local = {gpu.name for gpu in job.rig.gpus if not gpu.remote}
        self._handicap = 3 * max(0.0, 1 - job.model.size / 2**30) / max(1, job.model.size)
        self._unread = {index for index, layer in enumerate(job.model.layers) if layer.nextn}
        first_alike: dict[tuple[object, ...], int] = {}
        self._alike = [first_alike.setdefault(shape_of(tensors), slot) for slot, tensors in enumerate(stock.fixed)]
        self._slots: dict[str, list[float]] = {}
        self._parts: dict[tuple[int, str], list[float]] = {}
        self._hops: dict[tuple[str, str], float] = {}
        self._chains: dict[Spread, float] = {}
        self._offers: dict[tuple[Spread, str, bool], list[Offer[Spread]]] = {}

    @cached_property
    def _prompt_only(self) -> "Prices":
        return Prices(self._job, self._settings, self._stock, replace(self._turn, reply=0), self._prefill_gpu)

    def overlap(self, held: Mapping[str, range], spreads: Mapping[Spread, int]) -> float:
        """Return what pipelining saves, for cards that each hold whole blocks."""
        prices = self._prompt_only
        stages = {name: prices.slots(name, slots.start, slots.stop) for name, slots in held.items()}
        for spread, count in spreads.items():
            stages[spread[1]] += prices.chain(spread) * count
        return pipeline_saving(list(stages.values()), self._settings, self._turn.prompt)

    @cached_property
    def _from_disk(self) -> tuple[list[float], list[list[float]]]:
        """The time to read from disk the slots before each slot, and each part of each kind of chain."""

        def seconds(tensors: tuple[Tensor, ...]) -> float:
            return sum(self._turn.seconds(*self._pace.from_disk(tensor)) for tensor in tensors)

        parts = [list(map(seconds, kind.parts)) for kind in self._stock.kinds]
        return [0.0, *accumulate(map(seconds, self._stock.fixed))], parts

    def paging(self, host_slots: int, spreads: Mapping[Spread, int], short: int) -> tuple[int, float]:
        """Return how many of the bytes that RAM is short of can be paged, and the time that this adds."""
        slots, parts = self._from_disk
        size, seconds = sum(self._stock.fixed_bytes[:host_slots]), slots[host_slots]
        for (kind, _, devices), count in spreads.items():
            for step in (step for step, device in enumerate(devices) if device == HOST):
                size += count * self._stock.kinds[kind].sizes[step]
                seconds += count * parts[kind][step]
        return min(short, size + self._stock.input_bytes), seconds * min(1.0, short / max(1, size))

    def _tensors(self, tensors: tuple[Tensor, ...], device: str) -> float:
        handicap = 0.0 if device in self._local else self._handicap
        return sum(self._turn.seconds(*self._pace.tensor(one, device)) + handicap * one.size for one in tensors)

    def slots(self, device: str, start: int, end: int) -> float:
        """Return the time of a run of slots, without their chains."""
        if device not in self._slots:
            weights = {slot: self._tensors(self._stock.fixed[slot], device) for slot in set(self._alike)}
            times = (
                0.0 if slot in self._unread else weights[like] + self._turn.seconds(*self._pace.layer(slot, device))
                for slot, like in enumerate(self._alike)
            )
            self._slots[device] = [0.0, *accumulate(times)]
        return self._slots[device][end] - self._slots[device][start]

    def whole_model(self, device: str) -> float:
        """Return the time if the device held everything: its rank among the others."""
        kinds = enumerate(self._stock.kinds)
        chains = sum(sum(self._part_times(number, device)) * kind.running_count[-1] for number, kind in kinds)
        return self.slots(device, 0, len(self._alike)) + chains

    def hop(self, source: str, target: str) -> float:
        if (source, target) not in self._hops:
            self._hops[source, target] = self._turn.seconds(*self._pace.hop(source, target))
        return self._hops[source, target]

    def _part_times(self, kind: int, device: str) -> list[float]:
        if (kind, device) not in self._parts:
            self._parts[kind, device] = [self._tensors(part, device) for part in self._stock.kinds[kind].parts]
        return self._parts[kind, device]

    def chain(self, spread: Spread) -> float:
        if spread not in self._chains:
            kind, home, devices = spread
            work = sum(self._part_times(kind, device)[step] for step, device in enumerate(devices))
            self._chains[spread] = work + sum(self.hop(*pair) for pair in pairwise((home, *devices, home)))
        return self._chains[spread]

    def offers(self, spread: Spread, target: str, *, to_free_ram: bool) -> list[Offer[Spread]]:
        """Return the ways to move some of a chain's parts to `target` that save time, or that free RAM."""
        key = (spread, target, to_free_ram)
        if key not in self._offers:
            self._offers[key] = self._find_offers(*key)
        return self._offers[key]

    def _find_offers(self, spread: Spread, target: str, to_free_ram: bool) -> list[Offer[Spread]]:
        number, home, devices = spread
        kind = self._stock.kinds[number]
        steps = [at for at, device in enumerate(devices) if device == HOST or (device != target and not to_free_ram)]
        by_size: dict[int, Offer[Spread]] = {}
        for count in range(0 if kind.stays_in_ram else len(steps), 0, -1):
            for chosen in combinations(steps, count):
                outcome = (number, home, tuple(target if at in chosen else old for at, old in enumerate(devices)))
                size = max(1, sum(kind.sizes[at] for at in chosen))
                # When RAM is short bytes come first, and time only decides between equal sizes.
                gain = self.chain(spread) - self.chain(outcome) + (size if to_free_ram else 0)
                if gain > (by_size[size].gain if size in by_size else 1e-12):
                    by_size[size] = Offer(size, gain, spread, outcome)
        return list(by_size.values())
