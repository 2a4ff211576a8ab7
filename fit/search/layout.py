"""Given how many slots each device holds, where every other tensor goes, and how long a turn then takes."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise

from fit.hardware.rig import HOST, Family
from fit.job import Job
from fit.launch import Settings
from fit.memory.breakdown import Breakdown
from fit.memory.budget import device_need
from fit.memory.compute_bound import compute_bytes, mask_bytes
from fit.memory.host import host_allowance
from fit.memory.roles import DeviceRoles, uploaded_weights
from fit.memory.widths import widths
from fit.search.costs import Prices, Spread
from fit.search.feedback import Correction
from fit.search.knapsack import pack
from fit.search.movable import Stock

Shares = tuple[int, ...]  # slots on the host, then on each card in order
_CARD_OVERFLOW_WEIGHT = 1000  # RAM can be bought or paged, so if something must overflow, it is RAM


@dataclass(frozen=True)
class Layout:
    overflow: int
    seconds: float
    shares: Shares
    spreads: Counter[Spread]
    used: dict[str, int]  # bytes on each device in use, allowances included and corrections left out
    pipelined: bool

    @property
    def score(self) -> tuple[int, float]:
        return self.overflow, self.seconds


def _served(spreads: Iterable[Spread]) -> set[str]:
    """Return the devices with a block whose experts are all in RAM. The expert cache serves no others."""
    return {home for _, home, devices in spreads if set(devices) == {HOST}}


class Board:
    """One order of cards and one set of settings. A card that is given nothing drops out."""

    def __init__(
        self, job: Job, settings: Settings, order: tuple[str, ...], stock: Stock, prices: Prices, correction: Correction
    ) -> None:
        self.settings, self.order, self.stock, self.prices = settings, order, stock, prices
        self.correction = correction
        self.devices = (HOST, *order)
        self.fastest_first = sorted(order, key=lambda name: (prices.whole_model(name), -job.rig.gpu(name).free_bytes))
        self.effort = 0  # grows with the work done, so that a search can stop at the same point on any machine
        self._prefill_gpu = job.rig.prefill_gpu(order)
        self._job, self._blocks = job, frozenset(job.model.layers)
        self._feed_forward = max(widths(job.model).feed_forward.values(), default=0)
        self._masks = mask_bytes(self._blocks, settings)
        self._staged: dict[tuple[object, ...], int] = {}
        self._all_in_ram = [(number, HOST, (HOST,) * len(kind.parts)) for number, kind in enumerate(stock.kinds)]
        self._largest_chain = max((sum(kind.sizes) for kind in stock.kinds), default=0)
        self._shares_ram = [name for name in order if job.rig.gpu(name).shares_ram]
        cache = correction.cache(job, settings)
        self.slot_bytes = (0, *accumulate(map(sum, zip(stock.fixed_bytes, cache, strict=True))))
        ram = job.rig.host.ram_bytes
        self._allowance = {
            name: device_need(
                job, settings, name, DeviceRoles(self._blocks, outputs=True), Breakdown(), 0
            ).allowance_bytes
            for name in order
        }
        self._allowance[HOST] = host_allowance(ram) + stock.input_bytes + max(0, settings.prompt_cache)
        free = {name: job.rig.gpu(name).free_bytes for name in order} | {HOST: ram}
        self._limit = {name: size - correction.extra.get(name, 0) for name, size in free.items()}
        # What a card holds cannot be paged. So one that shares too small a RAM takes no chains. Metal is left out:
        # it keeps a mapped file whole, from its first tensor there to its last (llama-model.cpp, load_tensors).
        whole = self.slot_bytes[-1] + stock.movable_bytes + self._allowance[HOST]
        pages = job.request.allow_disk and whole > self._limit[HOST]
        self._slots_only = {
            name for name in self._shares_ram if pages and job.rig.gpu(name).card.family is not Family.APPLE
        }
        self._smallest_part = min((size for kind in stock.kinds for size in kind.sizes), default=0)
        self._layouts: dict[Shares, Layout] = {}
        self._whole_chains = False
        self._own: dict[tuple[object, ...], tuple[Counter[Spread], int]] = {}
        self._overheads: dict[DeviceRoles, int] = {}

    def capacity(self, name: str) -> int:
        """Return roughly what a card that runs blocks has for weights and cache."""
        return max(
            0, self._limit[name] - self._allowance[name] - self._compute(DeviceRoles(self._blocks, self._feed_forward))
        )

    def lay_out(self, shares: Shares) -> Layout:
        if shares not in self._layouts:
            self._layouts[shares] = self._lay_out(shares)
        return self._layouts[shares]

    def polished(self, layout: Layout) -> Layout:
        """A card is filled before the next is looked at, so a chain that it cuts may cost more splits than it saves."""
        if len(self.order) < 2:
            return layout
        uncut = copy(self)
        uncut._own, uncut._whole_chains = {}, True
        return min(layout, uncut._lay_out(layout.shares), key=lambda one: one.score)

    def _lay_out(self, shares: Shares) -> Layout:
        """The room kept for staging depends on what stays in RAM, and that depends on the room: so try a few sizes."""
        on_cards = self.slot_bytes[-1] - self.slot_bytes[shares[0]] + self.stock.movable_bytes
        if on_cards <= sum(self._limit[name] for name in self.order):
            layout = self._fill(shares, 0)
            if not self._staging(shares, layout.spreads):
                return layout
        most = self._staging(shares, self._all_in_ram)
        layout = self._fill(shares, most)
        if (needed := self._staging(shares, layout.spreads)) < most:
            tighter = self._fill(shares, needed)
            if self._staging(shares, tighter.spreads) <= needed:
                return tighter
        return layout

    def _staging(self, shares: Shares, spreads: Iterable[Spread]) -> int:
        early = next(name for name, count in zip(self.devices, shares, strict=True) if count) in (
            HOST,
            self._prefill_gpu,
        )
        return max(
            (self._staged_chain(kind, devices, early) for kind, _, devices in spreads if HOST in devices), default=0
        )

    def _staged_chain(self, kind: int, devices: tuple[str, ...], runs_first_block: bool) -> int:
        key = (kind, devices, runs_first_block)
        if key not in self._staged:
            parts = zip(self.stock.kinds[kind].parts, devices, strict=True)
            matrices = [max(part, key=lambda tensor: tensor.size) for part, device in parts if device == HOST]
            self._staged[key] = uploaded_weights(self._job.model, matrices, runs_first_block=runs_first_block)
        return self._staged[key]

    def _compute(self, roles: DeviceRoles) -> int:
        if roles not in self._overheads:
            self._overheads[roles] = compute_bytes(
                self._job.model, self.settings, self._job.outputs(self.settings), roles
            )
        return self._overheads[roles]

    def _overhead(self, name: str, held: dict[str, range], staged: int, *, pipelined: bool = False) -> int:
        """Return what a device needs besides weights and its layers' cache."""
        holders = list(held)
        if name == HOST:
            alone = self._prefill_gpu is None
            roles = DeviceRoles(
                self._blocks if alone else frozenset(), self._feed_forward * alone, True, name == holders[-1]
            )
            return self._allowance[name] + self._compute(roles) + self._masks * (not alone)
        stages_blocks = name == self._prefill_gpu and HOST in held
        embeds = stages_blocks or name == holders[0]
        blocks = self._blocks if name in held or stages_blocks else frozenset()
        staged *= name == self._prefill_gpu
        roles = DeviceRoles(blocks, self._feed_forward, embeds, name == holders[-1], staged, stages_blocks, pipelined)
        return self._allowance[name] + self._compute(roles)

    def _fill(self, shares: Shares, staged: int) -> Layout:
        """The expert cache is split by slots, among the cards that turn out to have a block for it to serve."""
        holders = {name: count for name, count in zip(self.order, shares[1:], strict=True) if count}
        layout = self._pour(shares, staged, holders)
        if self.settings.moe_cache and (served := _served(layout.spreads) - {HOST}) and served != set(holders):
            return self._pour(shares, staged, {name: holders[name] for name in served})
        return layout

    def _pour(self, shares: Shares, staged: int, cache_split: dict[str, int]) -> Layout:
        self.effort += len(shares)
        bounds = zip(self.devices, pairwise((0, *accumulate(shares))), strict=True)
        held = {name: range(start, end) for name, (start, end) in bounds if end > start}
        room = {name: self._limit[name] - self._overhead(name, held, staged) for name in self.devices}
        for name, count in cache_split.items() if self.settings.moe_cache else ():
            room[name] -= self.settings.moe_cache * count // sum(cache_split.values())
        seconds = sum(self.prices.hop(*pair) for pair in pairwise((HOST, *held)))
        spreads: Counter[Spread] = Counter()
        for name, slots in held.items():
            room[name] -= self.slot_bytes[slots.stop] - self.slot_bytes[slots.start]
            seconds += self.prices.slots(name, slots.start, slots.stop)
            counts = tuple(
                kind.running_count[slots.stop] - kind.running_count[slots.start] for kind in self.stock.kinds
            )
            own, taken = self._keep_own(name, counts, room[name])
            spreads.update(own)
            room[name] -= taken
            room[HOST] -= (
                sum(count * sum(kind.sizes) for count, kind in zip(counts, self.stock.kinds, strict=True)) - taken
            )
        for name in self.fastest_first:
            self._take(spreads, room, name)
        for name in self.fastest_first:
            if room[HOST] < 0 and name not in self._shares_ram:
                self._take(spreads, room, name, to_free_ram=True)
        seconds += sum(self.prices.chain(spread) * count for spread, count in spreads.items())
        return self._close(shares, held, spreads, room, seconds, staged)

    def _close(
        self,
        shares: Shares,
        held: dict[str, range],
        spreads: Counter[Spread],
        room: dict[str, int],
        seconds: float,
        staged: int,
    ) -> Layout:
        storing = {device for _, _, devices in spreads for device in devices}
        stages = HOST in storing or HOST in held
        cards = [
            name for name in self.order if name in held or name in storing or (stages and name == self._prefill_gpu)
        ]
        whole = HOST not in held and all(set(devices) == {home} for _, home, devices in spreads)
        pipelined = False
        if whole and len(cards) > 1 and not self.settings.moe_cache:
            copies = {
                name: self._overhead(name, held, 0, pipelined=True) - self._overhead(name, held, staged)
                for name in cards
            }
            if pipelined := all(room[name] >= size for name, size in copies.items()):
                room |= {name: room[name] - size for name, size in copies.items()}
                seconds -= self.prices.overlap(held, spreads)
        room[HOST] -= sum(self._limit[name] - room[name] for name in cards if name in self._shares_ram)
        overflow = max(0, -room[HOST])
        if overflow and self._job.request.allow_disk:
            paged, waiting = self.prices.paging(shares[0], spreads, overflow)
            overflow, seconds = overflow - paged + 1, seconds + waiting  # one byte stays: paging is the last resort
        overflow += _CARD_OVERFLOW_WEIGHT * sum(max(0, -room[name]) for name in cards)
        if self.settings.moe_cache and (_served(spreads) == {HOST} or set(held) == {HOST}):
            overflow += 2 * _CARD_OVERFLOW_WEIGHT * self.settings.moe_cache  # dodging the cache is no way to fit it
        used = {name: self._limit[name] - room[name] for name in (*cards, HOST)}
        return Layout(overflow, seconds, shares, spreads, used, pipelined)

    def _keep_own(self, name: str, counts: tuple[int, ...], room: int) -> tuple[Counter[Spread], int]:
        """A card first takes its own blocks' tensors, which cost no graph split there. Return the bytes taken too."""
        key = (name, counts, room)
        if key not in self._own:
            kinds = self.stock.kinds
            spreads = Counter({(n, name, (HOST,) * len(kinds[n].parts)): c for n, c in enumerate(counts) if c})
            rooms = {name: room, HOST: 0}
            if name != HOST:
                self._take(spreads, rooms, name, whole=self._whole_chains)
            self._own[key] = spreads, rooms[HOST]
        return self._own[key]

    def _take(
        self,
        spreads: Counter[Spread],
        room: dict[str, int],
        name: str,
        *,
        to_free_ram: bool = False,
        whole: bool = False,
    ) -> None:
        """Fill a card's room with the tensors that gain most from it, wherever they are now."""
        if name in self._slots_only:
            return
        while room[name] >= self._smallest_part and not (to_free_ram and room[HOST] >= 0):
            space = min(room[name], self._largest_chain - room[HOST]) if to_free_ram else room[name]
            offers = [
                offer
                for spread in spreads
                for offer in self.prices.offers(spread, name, to_free_ram=to_free_ram)
                if offer.size <= space and not (whole and HOST in offer.outcome[2])
            ]
            self.effort += len(spreads) // 4 + (10 + len(offers) if offers else 0)
            if not offers:
                return
            for offer, count in pack(offers, spreads, space):
                spreads[offer.outcome] += count
                spreads[offer.source] -= count
                if not spreads[offer.source]:
                    del spreads[offer.source]
                kind, _, before = offer.source
                for size, old, new in zip(self.stock.kinds[kind].sizes, before, offer.outcome[2], strict=True):
                    room[old] += size * count
                    room[new] -= size * count
