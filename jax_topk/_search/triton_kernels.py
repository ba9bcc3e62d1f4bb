"""top_k_dot's Triton kernels, which score a chunk of keys. Each sums over the depth in order.

As the k best keys lie in the k best groups (`groups.py`), so those lie in the k tiles with the best
maxima, or **peaks**.
"""

import dataclasses

import triton
import triton.language as tl

from jax_topk._moe.matmul.triton_blocks import Tiling, load, place
from jax_topk._search.triton_tiles import (
    Spec,
    load_bias,
    load_first_key,
    load_windows,
    maximum,
    own_queries,
    products_of,
    ranked_bits,
    rows_of_keys,
    store_bits,
    tile_of_scores,
    tiles_in_use,
)

_LAST_NAN_BITS = tl.constexpr(-1)  # It ranks behind every score.


@dataclasses.dataclass(frozen=True)
class MembersSpec:
    chunk: Spec
    tiling: Tiling  # A tile is of one query's members. Queries go down, and their tiles across.
    groups: int  # For each query.
    is_in_order: bool  # Stored scores lie by key, and not by column.


@triton.jit
def _key_in_column(column: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """A thread has two columns of every eight. In this order it has whole groups."""
    run = column // (4 * group) * (4 * group)
    return run + column // 2 % 4 * group + column % (4 * group) // 8 * 2 + column % 2


@triton.jit
def _column_of_key(key: tl.tensor, group: tl.constexpr) -> tl.tensor:
    return key // (4 * group) * (4 * group) + key % group // 2 * 8 + key // group % 4 * 2 + key % 2


@triton.jit
def jax_topk_score_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    peaks: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """With groups, scores are stored as they come: in the columns' order, with any NaN."""
    tiling: tl.constexpr = spec.tiling
    stack, down, across = place(tiling)
    rows = down * tiling.height + tl.arange(0, tiling.height)
    live, results = rows < spec.query_count, stack * spec.query_count + rows
    begins, ends = load_windows(begin, end, results, live, spec)
    low, high = tiles_in_use(across, begins, ends, spec)
    queries = own_queries(queries, first_query, spec)
    first, order = load_first_key(first_key, spec), tl.arange(0, tiling.width)
    if spec.group:
        order = _key_in_column(order, spec.group)
    held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, spec.queries)
    for tile in range(low, high):
        columns = tile * tiling.width + order
        sums = tile_of_scores(queries, keys, bias, stack, rows, live, first, columns, held, spec)
        if spec.stored_columns:
            places = tile * tiling.width + tl.arange(0, tiling.width)[None, :]
            bits = sums.to(tl.int32, bitcast=True) if spec.group else ranked_bits(sums)
            if spec.stored_columns > spec.key_count and not spec.group:
                bits = tl.where(places < spec.key_count, bits, _LAST_NAN_BITS)
            store_bits(
                scores + results[:, None] * spec.stored_columns + places,
                bits,
                live[:, None] & (places < spec.stored_columns),
            )
        if spec.group:
            if spec.has_windows:
                inside = (columns[None, :] >= begins[:, None]) & (columns[None, :] < ends[:, None])
                sums = tl.where(inside, sums, float("-inf"))
            _store_maxima(maxima, peaks, stack, rows, live, tile, sums, spec)


@triton.jit
def _store_maxima(
    maxima: tl.tensor,
    peaks: tl.tensor,
    stack: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    sums: tl.tensor,
    spec: tl.constexpr,
) -> None:
    height: tl.constexpr = spec.tiling.height
    each: tl.constexpr = spec.tiling.width // spec.group
    count: tl.constexpr = (spec.key_count + spec.group - 1) // spec.group
    best = tl.reduce(sums.reshape(height, each // 4, spec.group // 2, 4, 2), 4, maximum)
    best = tl.reduce(best, 2, maximum).reshape(height, each)
    groups = tile * each + tl.arange(0, each)[None, :]
    if spec.has_peaks:  # Tile by tile, so that a program's stores are adjacent.
        tiles: tl.constexpr = (spec.key_count + spec.tiling.width - 1) // spec.tiling.width
        places = (stack * tiles + tile) * spec.query_count + rows
        store_bits(peaks + places, ranked_bits(tl.reduce(best, 1, maximum)), live)
        bits = tl.where(groups < count, ranked_bits(best), _LAST_NAN_BITS)
        store_bits(
            maxima + places[:, None] * each + tl.arange(0, each)[None, :], bits, live[:, None]
        )
    else:
        pointers = maxima + (stack * spec.query_count + rows[:, None]) * count + groups
        store_bits(pointers, ranked_bits(best), live[:, None] & (groups < count))


@triton.jit
def jax_topk_score_best(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Each query's best key in this program's span, or padding."""
    tiling: tl.constexpr = spec.tiling
    stack, down, across = place(tiling)
    rows = down * tiling.height + tl.arange(0, tiling.height)
    live, results = rows < spec.query_count, stack * spec.query_count + rows
    begins, ends = load_windows(begin, end, results, live, spec)
    low, high = tiles_in_use(across, begins, ends, spec)
    queries, first = own_queries(queries, first_query, spec), load_first_key(first_key, spec)
    held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, spec.queries)
    best, index = tl.full(rows.shape, float("-inf"), tl.float32), tl.full(rows.shape, -1, tl.int32)
    for tile in range(low, high):
        columns = tile * tiling.width + tl.arange(0, tiling.width)
        sums = tile_of_scores(queries, keys, bias, stack, rows, live, first, columns, held, spec)
        columns = columns[None, :]
        if spec.has_windows or spec.key_count % tiling.width:
            inside = (columns >= begins[:, None]) & (columns < ends[:, None])
            sums = tl.where(inside, sums, float("-inf"))
            columns = tl.where(inside, columns, spec.key_count)
        peak = tl.reduce(sums, 1, maximum)
        is_peak = (sums == peak[:, None]) | (sums != sums)
        column = tl.min(tl.where(is_peak, columns, spec.key_count), 1)
        is_better = (peak > best) | ((peak != peak) & (best == best))
        wins = (column < spec.key_count) & (is_better | (index < 0))
        best, index = tl.where(wins, peak, best), tl.where(wins, column, index)
    store_bits(scores + results * tiling.across + across, ranked_bits(best), live)
    tl.store(indices + results * tiling.across + across, index, live)


@triton.jit
def _sum_heads(terms: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """In pairs, so that the tile cannot change the order; first those that a thread has."""
    keys: tl.constexpr = terms.shape[0]
    count: tl.constexpr = terms.shape[1] // lanes
    if lanes > 1:
        terms = tl.sum(terms.reshape(keys, count, lanes // 2, 2), 3)
    for step in tl.static_range(2, 8):
        if lanes >> step:
            terms = tl.sum(terms.reshape(keys, count, 2, lanes >> step), 2)
    return terms.reshape(keys, count)


@triton.jit
def jax_topk_score_heads(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    head_weights: tl.tensor,
    scores: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """The tile is computed transposed, so that a query's heads lie in four threads."""
    tiling: tl.constexpr = spec.tiling
    each: tl.constexpr = tiling.height // spec.head_lanes
    stack, down, across = place(tiling)
    own = down * each + tl.arange(0, each)
    results, is_query = stack * spec.query_count + own, own < spec.query_count
    begins, ends = load_windows(begin, end, results, is_query, spec)
    low, high = tiles_in_use(across, begins, ends, spec)
    if low >= high:
        return
    lanes = tl.arange(0, tiling.height)
    query, head = down * each + lanes // spec.head_lanes, lanes % spec.head_lanes
    rows = query.to(tl.int64) * spec.heads + head
    live = (query < spec.query_count) & (head < spec.heads)
    weights = tl.load(head_weights + stack * spec.query_count * spec.heads + rows, live, other=0)
    queries, first = own_queries(queries, first_query, spec), load_first_key(first_key, spec)
    held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, spec.queries)
    for tile in range(low, high):
        columns = tile * tiling.width + tl.arange(0, tiling.width)
        key_rows, live_keys = rows_of_keys(first, columns, spec)
        products = products_of(
            queries, keys, stack, rows, live, key_rows, live_keys, held, True, tiling, spec
        )
        terms = maximum(products, 0.0) * weights[None, :]
        if spec.heads < spec.head_lanes:  # An infinite key makes NaN of a spare head's zeros.
            terms = tl.where(head[None, :] < spec.heads, terms, 0.0)
        sums = _sum_heads(terms, spec.head_lanes)
        if spec.bias is not None:
            sums += load_bias(bias, stack, key_rows, spec)[:, None]
        store_bits(
            scores + results[None, :] * spec.key_count + columns[:, None],
            ranked_bits(sums),
            is_query[None, :] & (columns[:, None] < spec.key_count),
        )


@triton.jit
def jax_topk_score_members(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    groups: tl.tensor,
    stored: tl.tensor,
    scores: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Of each query's best groups. What is outside its window gets the last NaN."""
    chunk: tl.constexpr = spec.chunk
    tiling: tl.constexpr = spec.tiling
    count: tl.constexpr = spec.groups * chunk.group
    _, result, part = place(tiling)
    result = result.to(tl.int64)
    stack, places = result // chunk.query_count, part * tiling.height + tl.arange(0, tiling.height)
    group = tl.load(groups + result * spec.groups + places // chunk.group, places < count, other=-1)
    members = group * chunk.group + places % chunk.group
    begins, ends = load_windows(begin, end, result + places * 0, places >= 0, chunk)
    is_inside = (members >= begins) & (members < ends)
    members = tl.where(is_inside, members, 0)
    if chunk.stored_columns:
        columns = members if spec.is_in_order else _column_of_key(members, chunk.group)
        sums = tl.load(stored + result * chunk.stored_columns + columns, is_inside)
    else:
        # On the tensor cores, to give the bits that the maxima came from. One column is in use.
        lanes = tl.arange(0, tiling.width)
        rows, live = result % chunk.query_count + lanes * 0, lanes == 0
        queries = own_queries(queries, first_query, chunk)
        key_rows = load_first_key(first_key, chunk) + members
        held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, chunk.queries)
        sums = products_of(
            queries, keys, stack, rows, live, key_rows, is_inside, held, True, tiling, chunk
        )
        sums = tl.sum(tl.where(live[None, :], sums, 0.0), 1)
        if chunk.bias is not None:
            sums += load_bias(bias, stack, key_rows, chunk)
    bits = tl.where(is_inside, ranked_bits(sums), _LAST_NAN_BITS)
    store_bits(scores + result * count + places, bits, places < count)
