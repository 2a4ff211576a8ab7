"""How many slots each device holds: a few sensible starts, then small moves while they help."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import combinations_with_replacement, permutations

from fit.hardware.rig import HOST
from fit.search.layout import Board, Layout, Shares

_ALL_PAIRS_UP_TO = 5  # devices
_ALL_SPLITS_UP_TO = 40
_CARD_COUNTS = (1, 2, 3, 4, 5, 6, 8, 11, 15)  # how many cards a start deals the slots to; a climb finds those between


def starts(board: Board) -> list[Shares]:
    slots = len(board.slot_bytes) - 1
    if math.comb(slots + len(board.order), slots) <= _ALL_SPLITS_UP_TO:
        return [_in_order(board, Counter(split)) for split in combinations_with_replacement(board.devices, slots)]
    found: list[Mapping[str, int]] = [{HOST: slots}]
    fastest = board.fastest_first[0]
    lean = _poured(board, board.slot_bytes[-1] / slots)
    whole = _poured(board, (board.slot_bytes[-1] + board.stock.movable_bytes) / slots)
    found += [lean, whole, whole | {HOST: 0, fastest: whole[fastest] + whole[HOST]}]
    for count in sorted({min(count, len(board.order)) for count in _CARD_COUNTS}):
        cards = board.fastest_first[:count]
        found.append(_divided(slots, {name: board.capacity(name) for name in cards}))
        if not whole[HOST]:  # a pipeline wants every card to take equally long
            found.append(_divided(slots, {name: 1 / board.prices.whole_model(name) for name in cards}))
    return list(dict.fromkeys(_in_order(board, shares) for shares in found))


def _in_order(board: Board, shares: Mapping[str, int]) -> Shares:
    return tuple(shares.get(name, 0) for name in board.devices)


def _poured(board: Board, slot_bytes: float) -> dict[str, int]:
    """Fill the fastest card with slots of this size, then the next, and leave the rest to the host."""
    left, shares = len(board.slot_bytes) - 1, {}
    for name in board.fastest_first:
        shares[name] = min(left, int(board.capacity(name) / max(1.0, slot_bytes)))
        left -= shares[name]
    return shares | {HOST: left}


def _divided(slots: int, weights: Mapping[str, float]) -> dict[str, int]:
    total, running, given, shares = sum(weights.values()), 0.0, 0, {}
    if not total:
        return {HOST: slots}
    for name, weight in weights.items():
        running += weight
        shares[name] = round(slots * running / total) - given
        given += shares[name]
    return shares


def climb(board: Board, layout: Layout, effort: int) -> Layout:
    """Hand slots from one device to another while that helps, in steps that shrink to one."""
    limit = board.effort + effort
    step = max(1, max(layout.shares) // 4)
    while step:
        before = layout
        for giver, taker in _pairs(board):
            while layout.shares[giver] >= step:
                if (board.effort > limit and not layout.overflow) or board.effort > limit + 4 * effort:
                    return layout
                shares = list(layout.shares)
                shares[giver] -= step
                shares[taker] += step
                moved = board.lay_out(tuple(shares))
                if moved.score >= (layout.overflow, layout.seconds * (1 - 1e-9)):
                    break
                layout = moved
        if layout is before:
            step //= 2
    return layout


def _pairs(board: Board) -> list[tuple[int, int]]:
    pairs = list(permutations(range(len(board.devices)), 2))
    if len(board.devices) <= _ALL_PAIRS_UP_TO:
        return pairs
    hubs = {0, board.devices.index(board.fastest_first[0])}
    return [pair for pair in pairs if abs(pair[0] - pair[1]) == 1 or not hubs.isdisjoint(pair)]
