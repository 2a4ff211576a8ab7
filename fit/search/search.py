"""The search over card orders, ubatch sizes and ways to run the experts in RAM."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from fit.experts.cache import cache_is_usable, smallest_cache
from fit.hardware.rig import HOST, Gpu
from fit.job import Job
from fit.launch import Settings
from fit.plan import Way
from fit.search.candidate import Candidate, candidate, with_host_settings
from fit.search.costs import Prices
from fit.search.feedback import Correction
from fit.search.layer_split import climb, starts
from fit.search.layout import Board, Layout
from fit.search.movable import stock_of
from fit.speed.workload import Workload
from fit.units import MIB, round_up
from gguf_tools.model import Role

MOST_CARDS = 15  # the scheduler takes 16 backends, and the CPU is one (ggml-backend.cpp)
_MOST_LEADERS = 4
_EFFORT = 30_000  # for all the climbs together, in the units of Board.effort: about 0.2 s
_CLIMB_EFFORT = 3000
_FINALISTS = 3
_ORDERS_KEPT = 2
_CACHED_WAYS: tuple[Way, ...] = ("stream", "cache")
_STREAM_SLACK = 1.5
_CACHE_PARTS = (0.95, 0.5)  # of the VRAM that would otherwise hold experts for good


class Search:
    """One job's search. It keeps the speed model's prices, which later rounds use again."""

    def __init__(self, job: Job, turn: Workload) -> None:
        self._job, self._turn = job, turn
        self._stock = stock_of(job.model, mtp=job.request.mtp, cpu_moe=job.request.cpu_moe or 0)
        self._known_prices: dict[tuple[Settings, str | None], Prices] = {}

    def best(self, choices: Sequence[Settings], correction: Correction, effort: int = _EFFORT) -> Candidate:
        """Return the fastest candidate that fits, or else the one that overflows least."""
        boards: list[Board] = []
        seeds: list[tuple[Layout, Board]] = []
        for settings in choices:
            orders = self._orders(settings)
            if sum(board.effort for board in boards) > _EFFORT:  # a large rig: go on with the orders that did best
                orders = list(dict.fromkeys(board.order for _, board in seeds))[:_ORDERS_KEPT]
            for board in (self._board(settings, order, correction) for order in orders):
                boards.append(board)
                seeds += [(board.lay_out(shares), board) for shares in starts(board)]
            seeds.sort(key=lambda pair: pair[0].score)
        climbed, limit = [], effort + sum(board.effort for board in boards)
        for layout, board in _promising(seeds):
            climbed.append((climb(board, layout, _CLIMB_EFFORT), board))
            if sum(board.effort for board in boards) > limit:
                break
        finalists = sorted(climbed, key=lambda pair: pair[0].score)[:_FINALISTS]
        return _fastest(self._candidate(board, layout) for layout, board in finalists)

    def near(self, known: Candidate, correction: Correction, moe_cache: int | None = None) -> Candidate:
        """Return the best candidate with the same order and settings, starting from the same split."""
        settings = known.launch.settings
        settings = settings if moe_cache is None else replace(settings, moe_cache=moe_cache)
        board = self._board(settings, known.order, correction)
        same = board.lay_out(known.shares)
        layouts = (same, climb(board, same, _CLIMB_EFFORT))
        return _fastest(self._candidate(board, layout) for layout in layouts)

    def with_expert_cache(self, known: Candidate, correction: Correction) -> dict[Way, Candidate]:
        """Return the best candidates that turn some of `known`'s VRAM for experts into a cache of them."""
        job, placement = self._job, known.launch.placement
        holders = set(placement.layer_devices) - {HOST}
        experts = [tensor for tensor in job.model.tensors if tensor.role is Role.EXPERT]
        if not holders or not any(placement.moved.get(tensor.name) == HOST for tensor in experts):
            return {}
        vram = sum(tensor.size for tensor in experts if placement.device_of(tensor) in holders)
        vram += sum(max(0, job.rig.gpu(n).free_bytes - known.assumed[n] - correction.extra.get(n, 0)) for n in holders)
        # A measured hit rate would be credited to any size, so then only the largest is tried.
        parts = _CACHE_PARTS if job.request.moe_hit_rate is None else _CACHE_PARTS[:1]
        caching = [int(vram * part) // MIB * MIB for part in parts]
        # Streaming is the smallest cache. It gets some more, since making room for it sends more blocks to RAM.
        streaming = [round_up(int(_STREAM_SLACK * smallest_cache(job.model, placement, known.launch.settings)), MIB)]
        found: dict[Way, Candidate] = {}
        for way, sizes in zip(_CACHED_WAYS, (streaming, caching), strict=True):
            tried = (self.near(known, correction, size) for size in sizes if size)
            if usable := [
                one for one in tried if cache_is_usable(job.model, one.launch.placement, one.launch.settings)
            ]:
                found[way] = _fastest(usable)
        return found

    def _candidate(self, board: Board, layout: Layout) -> Candidate:
        return candidate(self._job, board, board.polished(layout), self._turn)

    def _prices(self, settings: Settings, order: tuple[str, ...]) -> Prices:
        job = self._job
        spilled = max(0, job.model.size - sum(gpu.free_bytes for gpu in job.rig.gpus)) if order else job.model.size
        priced = replace(
            with_host_settings(job, settings, order, spilled), load_mode="none", moe_cache=0, moe_cpu_share=0
        )
        key = (priced, job.rig.prefill_gpu(order))
        if key not in self._known_prices:
            self._known_prices[key] = Prices(job, priced, self._stock, self._turn, key[1])
        return self._known_prices[key]

    def _board(self, settings: Settings, order: tuple[str, ...], correction: Correction) -> Board:
        return Board(self._job, settings, order, self._stock, self._prices(settings, order), correction)

    def _orders(self, settings: Settings) -> list[tuple[str, ...]]:
        """The first card computes prompts for weights in RAM, and the last with a layer holds the output matrix.

        So each kind of card gets a turn in front, with the rest from fast to slow and from slow to fast.
        """
        rig = self._job.rig
        prices = self._prices(settings, tuple(gpu.name for gpu in rig.gpus))
        ranked = sorted(rig.gpus, key=lambda gpu: (prices.whole_model(gpu.name), -gpu.free_bytes))[:MOST_CARDS]
        kinds = {gpu.name: _kind(gpu) for gpu in ranked}
        widest = sorted(ranked, key=lambda gpu: -gpu.link_gbs)[:1]
        fronts = {kinds[gpu.name]: gpu.name for gpu in reversed([*widest, *ranked])}
        orders: dict[tuple[object, ...], tuple[str, ...]] = {} if settings.moe_cache else {(): ()}
        for kind in list(dict.fromkeys(kinds[gpu.name] for gpu in (*widest, *ranked)))[:_MOST_LEADERS]:
            rest = [gpu.name for gpu in ranked if gpu.name != fronts[kind]]
            for order in ((fronts[kind], *rest), (fronts[kind], *reversed(rest))):
                orders.setdefault(tuple(kinds[name] for name in order), order)
        return list(orders.values())


def _kind(gpu: Gpu) -> tuple[object, ...]:
    """Cards are interchangeable if they differ only by a few percent of free memory."""
    return gpu.card, gpu.link_gbs, gpu.remote, round(math.log(max(1, gpu.free_bytes), 1.05))


def _promising(seeds: list[tuple[Layout, Board]]) -> list[tuple[Layout, Board]]:
    """Take turns between each board's best start and the best of all: a poor start may still climb far."""
    firsts = {id(board): (layout, board) for layout, board in reversed(seeds)}
    leading = sorted(firsts.values(), key=lambda pair: pair[0].score)
    turns = (pair for pairs in zip_longest(leading, seeds) for pair in pairs if pair)
    return list({id(layout): (layout, board) for layout, board in turns}.values())


def _fastest(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda found: found.score)
