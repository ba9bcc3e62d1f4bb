"""Top-k by sorting networks, in plain Python that runs once, when a shape is compiled.

An item is a key above an index, so items differ and the lower index wins a tie. Gaps hold the item
of all ones. An entry may equal it, so a place is known to be filled from the row's length alone.
"""

import functools
import operator

from jax_topk._select.top_k.cute.networks import (
    Best,
    doublings,
    merge_across_lanes,
    merge_best,
    sort_list,
)
from jax_topk._select.top_k.cute.plan import Plan
from jax_topk._select.top_k.cute.rows import ONES, Buffers, Row
from jax_topk._select.top_k.cute.warp import WARP_LANES, Tiling, Value, Values, Warp
from jax_topk._select.top_k.tuning import tuning

# The bits of an item that hold the index. With all 32, the item has 64.
_NARROW, _WIDE = 16, 32


def top_k(warp: Warp, plan: Plan, buffers: Buffers, rows: Value) -> None:
    row = Row(warp, plan, buffers, rows)
    index_bits = _NARROW if plan.dtype.itemsize == 2 else _WIDE
    items = _select_by_truncated_keys(row) if plan.truncates else _select(row, index_bits).items
    indices = [warp.resize(item, 4) & (2**index_bits - 1) for item in items]
    if plan.is_sorted:
        keys = [warp.resize(item >> 32, 4) for item in items] if index_bits == _WIDE else items
        row.write([*map(row.from_key, keys)], indices)
    else:
        _write_by_index(row, indices)


def _pack(warp: Warp, key: Value, index: Value, index_bits: int) -> Value:
    if index_bits == _WIDE:
        return (warp.resize(key, 8) << 32) | warp.resize(index, 8)
    return (key & (ONES << index_bits & ONES)) + index


def _read_step(row: Row, step: Value, bound: int, index_bits: int) -> Values:
    """This lane's items in one step, all of whose indices are under `bound`."""
    warp, plan = row.warp, row.plan
    tiling = Tiling(plan.row_lanes, plan.vector, plan.step // plan.vector, plan.vector)
    first = step * tiling.size
    indices = [first + column for column in warp.columns(tiling)]
    inside = [row.is_inside(index, bound) for index in indices[:: plan.vector]]
    keys = map(row.to_key, row.load_tile(first, tiling, inside))
    return [
        row.or_else(inside[i // plan.vector], _pack(warp, key, indices[i], index_bits))
        for i, key in enumerate(keys)
    ]


def _fold(row: Row, best: Best | None, items: Values, gap: Value) -> Best:
    """Sorts `items` a batch at a time, and merges each batch into `best`."""
    warp, plan = row.warp, row.plan
    for first in range(0, plan.step, plan.batch):
        batch = [*sort_list(warp, items[first : first + plan.batch], plan.list_lanes), gap]
        other = Best(batch[: plan.registers], batch[plan.registers])
        best = merge_best(warp, best, other, plan.list_lanes) if best else other
    assert best is not None
    return best


def _steps_of_longest_row(row: Row, stride: int) -> Value:
    longest = row.length
    if row.plan.is_ragged:
        for distance in doublings(row.plan.row_lanes, WARP_LANES):
            longest = row.warp.max(longest, row.warp.shuffle_xor(longest, distance))
    return (longest + (stride - 1)) >> (stride.bit_length() - 1)


def _select(row: Row, index_bits: int) -> Best:
    """The best items of the row."""
    warp, plan = row.warp, row.plan
    gap = warp.constant(2**64 - 1, 8) if index_bits == _WIDE else warp.constant(ONES)
    stride = plan.step * plan.row_lanes
    steps = -(-plan.n // stride)

    def fold_step(step: Value, state: Values) -> Values:
        items = _read_step(row, step, steps * stride, index_bits)
        best = _fold(row, Best(state[1:], state[0]), items, gap)
        return [best.runner_up, *best.items]

    if steps <= (1 if plan.is_ragged or index_bits == _WIDE else tuning().max_unrolled_steps):
        best = _fold(row, None, _read_step(row, warp.constant(0), stride, index_bits), gap)
        for step in range(1, steps):
            items = _read_step(row, warp.constant(step), (step + 1) * stride, index_bits)
            best = _fold(row, best, items, gap)
    else:
        count = _steps_of_longest_row(row, stride)
        runner_up, *items = warp.repeat(count, fold_step, [gap] * (1 + plan.registers))
        best = Best(items, runner_up)
    return merge_across_lanes(warp, best, plan.list_lanes, plan.row_lanes)


def _select_by_truncated_keys(row: Row) -> Values:
    """The best 64-bit items, mostly at the cost of 32-bit ones, which is a third.

    The index overwrites the key's lowest bits. Wherever those could matter, the work is redone.
    """
    warp, plan = row.warp, row.plan
    index_bits = (plan.n - 1).bit_length()
    rough = _select(row, index_bits)
    keys, items = [], []
    for register, item in enumerate(rough.items):
        index, is_filled = item & (2**index_bits - 1), row.is_filled(register)
        key = row.to_key(row.load(index, is_filled))
        keys.append(row.or_else(is_filled, key))
        items.append(row.or_else(is_filled, _pack(warp, key, index, _WIDE)))
    if plan.capacity > 1:  # Equal keys are in order of index already.
        resort = functools.partial(sort_list, warp, items, plan.list_lanes)
        items = warp.if_any(_is_out_of_order(row, keys), resort, items)
    if plan.n <= plan.capacity:
        return items
    # Whatever was dropped is worse than k entries of the list, unless it ties with the k-th.
    member, register = divmod(plan.k - 1, plan.registers)
    is_tied = (rough.items[register] ^ rough.runner_up) < 2**index_bits
    is_in_doubt = is_tied & ((row.member ^ member) < 1) & (row.length > plan.capacity)
    return warp.if_any(is_in_doubt, lambda: _select(row, _WIDE).items, items)


def _is_out_of_order(row: Row, keys: Values) -> Value:
    falls = [*map(operator.gt, keys, keys[1:])]
    if row.plan.list_lanes > 1:
        has_next = row.first_place + len(keys) < row.plan.capacity
        falls.append(has_next & (keys[-1] > row.warp.from_next_lane(keys[0])))
    return functools.reduce(operator.or_, falls)


def _write_by_index(row: Row, indices: Values) -> None:
    """Sorts the winners' bare indices, and reads their values again, from the cache."""
    warp, plan = row.warp, row.plan
    winners = warp.min(row.length, warp.constant(plan.k))
    is_winner = [row.first_place + register < winners for register in range(plan.registers)]
    indices = sort_list(warp, [*map(row.or_else, is_winner, indices)], plan.list_lanes)
    row.write([row.load(*pair) for pair in zip(indices, is_winner, strict=True)], indices)
