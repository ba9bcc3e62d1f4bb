"""Sorting networks over registers and lanes. All sort ascending, which is best first.

A list lies in the registers of `lanes` neighbouring lanes, the first lane holding its first items.
A list in one lane has any length; otherwise lanes and registers are both powers of two.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._select.top_k.cute.warp import Value, Values, Warp

Pairs = Iterable[tuple[int, int]]


class Best(NamedTuple):
    items: Values  # A sorted list.
    runner_up: Value  # The best item that this lane has dropped.


def doublings(first: int, end: int) -> Iterator[int]:
    while first < end:
        yield first
        first *= 2


def _odd_even_merge(places: range) -> Pairs:
    if len(places) > 2:
        yield from _odd_even_merge(places[::2])
        yield from _odd_even_merge(places[1::2])
        yield from zip(places[1:-1:2], places[2::2], strict=True)
    else:
        yield places[0], places[1]


def sorting_pairs(size: int) -> Pairs:
    """Batcher's network, less the pairs that would only meet padding at the end."""
    padded = ceil_power_of_two(size)
    for half in doublings(1, padded):
        for first in range(0, padded, 2 * half):
            pairs = _odd_even_merge(range(first, first + 2 * half))
            yield from (pair for pair in pairs if pair[1] < size)


def bitonic_pairs(size: int) -> Pairs:
    """Sorts what rises and then falls. Padding at the front keeps it so, and never moves."""
    padding = ceil_power_of_two(size) - size
    for distance in reversed([*doublings(1, size)]):
        yield from ((i, i + distance) for i in range(size) if not (i + padding) & distance)


def _order_pairs(warp: Warp, items: Values, pairs: Pairs) -> Values:
    items = list(items)
    for i, j in pairs:
        items[i], items[j] = warp.min(items[i], items[j]), warp.max(items[i], items[j])
    return items


def _order_lanes(warp: Warp, items: Values, others: Values, distance: int) -> Values:
    """Of each pair, the earlier lane keeps the lesser item and the later lane the greater."""
    is_later = (warp.thread & distance) > 0

    def keep(own: Value, other: Value) -> Value:
        if own.itemsize == 4:  # One instruction picks a 32-bit minimum or maximum.
            return warp.select(is_later, warp.max(own, other), warp.min(own, other))
        return warp.select((other < own) ^ is_later, other, own)

    return [keep(own, other) for own, other in zip(items, others, strict=True)]


def _fetch(warp: Warp, items: Values, lane_mask: int) -> Values:
    return [warp.shuffle_xor(item, lane_mask) for item in items] if lane_mask else items


def _sort_bitonic(warp: Warp, items: Values, lanes: int) -> Values:
    for distance in reversed([*doublings(1, lanes)]):
        items = _order_lanes(warp, items, _fetch(warp, items, distance), distance)
    return _order_pairs(warp, items, bitonic_pairs(len(items)))


def sort_list(warp: Warp, items: Values, lanes: int) -> Values:
    items = _order_pairs(warp, items, sorting_pairs(len(items)))
    for half in doublings(1, lanes):
        mirror = _fetch(warp, items[::-1], 2 * half - 1)
        items = _sort_bitonic(warp, _order_lanes(warp, items, mirror, half), half)
    return items


def merge_best(warp: Warp, best: Best, other: Best, lanes: int, distance: int = 0) -> Best:
    """The better of a[i] and b[last - i] are the best half of two sorted lists, and are bitonic.

    `other` is read in the lanes `distance` away.
    """
    mirror = _fetch(warp, other.items[::-1], distance | (lanes - 1))
    kept = [*map(warp.min, best.items, mirror)]
    dropped = [other.runner_up, *map(warp.max, best.items, mirror)]
    return Best(
        _sort_bitonic(warp, kept, lanes), functools.reduce(warp.min, dropped, best.runner_up)
    )


def merge_across_lanes(warp: Warp, best: Best, lanes: int, row_lanes: int) -> Best:
    """The butterfly: every list among `row_lanes` lanes becomes the best of them all."""
    for distance in doublings(lanes, row_lanes):
        best = merge_best(warp, best, best, lanes, distance)
    runner_up = best.runner_up
    for distance in doublings(1, row_lanes):
        runner_up = warp.min(runner_up, warp.shuffle_xor(runner_up, distance))
    return Best(best.items, runner_up)
