"""top_k_dot's Triton kernels, which score a chunk of keys. Each sums over the depth in order.

As the k best keys lie in the k best groups (`groups.py`), so those lie in the k tiles with the best
maxima, or **peaks**.
"""

import dataclasses

import triton
import triton.language as tl

from jax_topk._moe.matmul.triton_blocks import Matrix, Tiling, add_product, load, place
from jax_topk._search.triton_pieces import add_product_of_pieces

_NAN_BITS = tl.constexpr(0x7FC00000)
_LAST_NAN_BITS = tl.constexpr(-1)  # It ranks behind every score.


@dataclasses.dataclass(frozen=True)
class Spec:
    tiling: Tiling  # Queries and their heads go down, and spans of keys across.
    queries: Matrix
    keys: Matrix
    bias: Matrix | None
    query_count: int
    key_count: int  # In the chunk.
    heads: int  # 0 without head weights.
    head_lanes: int  # A power of two that holds them.
    span: int  # A program's tiles of keys.
    holds_queries: bool
    has_first_query: bool
    has_first_key: bool
    has_windows: bool
    group: int  # 0 for no maxima.
    stored_columns: int  # 0 for no scores.
    has_peaks: bool


@dataclasses.dataclass(frozen=True)
class MembersSpec:
    chunk: Spec
    tiling: Tiling  # A tile is of one query's members. Queries go down, and their tiles across.
    groups: int  # For each query.


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _ranked_bits(scores: tl.tensor) -> tl.tensor:
    """With one zero and one NaN."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return tl.where(scores != scores, _NAN_BITS, bits)


@triton.jit
def _store_bits(pointers: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, bits.to(tl.float32, bitcast=True), mask)


@triton.jit
def _load_windows(
    begin: tl.tensor, end: tl.tensor, rows: tl.tensor, live: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if spec.has_windows:
        begins, ends = tl.load(begin + rows, live, other=0), tl.load(end + rows, live, other=0)
    else:
        begins = tl.zeros(rows.shape, tl.int32)
        ends = begins + spec.key_count
    return begins, ends


@triton.jit
def _tiles_in_use(
    across: tl.tensor, begins: tl.tensor, ends: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of this program that lie between the ends of its queries' windows."""
    width: tl.constexpr = spec.tiling.width
    low, high = 0, (spec.key_count + width - 1) // width
    if spec.has_windows:
        low = tl.min(tl.where(begins < ends, begins // width, high))
        high = tl.max(tl.where(begins < ends, (ends - 1) // width + 1, 0))
    return tl.maximum(across * spec.span, low), tl.minimum((across + 1) * spec.span, high)


@triton.jit
def _own_queries(queries: tl.tensor, first_query: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.has_first_query:
        entries: tl.constexpr = max(spec.heads, 1) * spec.queries.storage.columns
        queries += tl.load(first_query).to(tl.int64) * entries
    return queries


@triton.jit
def _first_key(first_key: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(first_key) if spec.has_first_key else 0


@triton.jit
def _key_rows(first_key: tl.tensor, columns: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Past the chunk's end its last key stands again, which changes no group's maximum."""
    if spec.key_count % spec.tiling.width:
        columns = tl.minimum(columns, spec.key_count - 1)
    return first_key + columns


@triton.jit
def _load_bias(bias: tl.tensor, stack: tl.tensor, rows: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(bias + stack * (spec.bias.stride * spec.keys.rows) + rows)


@triton.jit
def _multiply(
    a: tl.tensor, b: tl.tensor, sums: tl.tensor, keys_go_down: tl.constexpr, tiling: tl.constexpr
) -> tl.tensor:
    if tiling.precision == "ieee":
        sums = add_product_of_pieces(a, b, sums, keys_go_down)
    elif keys_go_down:
        sums = add_product(b, a.T, sums, tiling)
    else:
        sums = add_product(a, b.T, sums, tiling)
    return sums


@triton.jit
def _products(
    queries: tl.tensor,
    keys: tl.tensor,
    stack: tl.tensor,
    query_rows: tl.tensor,
    live: tl.tensor,
    key_rows: tl.tensor,
    held: tl.tensor,
    keys_go_down: tl.constexpr,
    tiling: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """`held` is the queries' first step of depth, where that is all of it."""
    down: tl.constexpr = key_rows.shape[0] if keys_go_down else query_rows.shape[0]
    across: tl.constexpr = query_rows.shape[0] if keys_go_down else key_rows.shape[0]
    sums, every = tl.zeros((down, across), tl.float32), tl.full(key_rows.shape, True, tl.int1)
    if spec.holds_queries:
        b = load(keys, keys, stack, key_rows, every, stack * 0, tiling.depth, spec.keys)
        sums = _multiply(held, b, sums, keys_go_down, tiling)
    else:
        for depth in range(0, (stack * 0 + spec.keys.storage.columns).to(tl.int32), tiling.depth):
            a = load(queries, queries, stack, query_rows, live, depth, tiling.depth, spec.queries)
            b = load(keys, keys, stack, key_rows, every, depth, tiling.depth, spec.keys)
            sums = _multiply(a, b, sums, keys_go_down, tiling)
    return sums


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
    begins, ends = _load_windows(begin, end, results, live, spec)
    low, high = _tiles_in_use(across, begins, ends, spec)
    queries = _own_queries(queries, first_query, spec)
    first, order = _first_key(first_key, spec), tl.arange(0, tiling.width)
    if spec.group:
        order = _key_in_column(order, spec.group)
    held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, spec.queries)
    for tile in range(low, high):
        columns = tile * tiling.width + order
        key_rows = _key_rows(first, columns, spec)
        sums = _products(queries, keys, stack, rows, live, key_rows, held, False, tiling, spec)
        if spec.bias is not None:
            # Triton would make a plain addend the start of the sum, which rounds differently.
            sums = tl.fma(sums, 1.0, _load_bias(bias, stack, key_rows, spec)[None, :])
        if spec.stored_columns:
            places = tile * tiling.width + tl.arange(0, tiling.width)[None, :]
            bits = sums.to(tl.int32, bitcast=True) if spec.group else _ranked_bits(sums)
            if spec.stored_columns > spec.key_count and not spec.group:
                bits = tl.where(places < spec.key_count, bits, _LAST_NAN_BITS)
            _store_bits(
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
    best = tl.reduce(sums.reshape(height, each // 4, spec.group // 2, 4, 2), 4, _maximum)
    best = tl.reduce(best, 2, _maximum).reshape(height, each)
    groups = tile * each + tl.arange(0, each)[None, :]
    if spec.has_peaks:  # Tile by tile, so that a program's stores are adjacent.
        tiles: tl.constexpr = (spec.key_count + spec.tiling.width - 1) // spec.tiling.width
        places = (stack * tiles + tile) * spec.query_count + rows
        _store_bits(peaks + places, _ranked_bits(tl.reduce(best, 1, _maximum)), live)
        bits = tl.where(groups < count, _ranked_bits(best), _LAST_NAN_BITS)
        _store_bits(
            maxima + places[:, None] * each + tl.arange(0, each)[None, :], bits, live[:, None]
        )
    else:
        pointers = maxima + (stack * spec.query_count + rows[:, None]) * count + groups
        _store_bits(pointers, _ranked_bits(best), live[:, None] & (groups < count))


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
    begins, ends = _load_windows(begin, end, results, is_query, spec)
    low, high = _tiles_in_use(across, begins, ends, spec)
    if low >= high:
        return
    lanes = tl.arange(0, tiling.height)
    query, head = down * each + lanes // spec.head_lanes, lanes % spec.head_lanes
    rows = query.to(tl.int64) * spec.heads + head
    live = (query < spec.query_count) & (head < spec.heads)
    weights = tl.load(head_weights + stack * spec.query_count * spec.heads + rows, live, other=0)
    queries, first = _own_queries(queries, first_query, spec), _first_key(first_key, spec)
    held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, spec.queries)
    for tile in range(low, high):
        columns = tile * tiling.width + tl.arange(0, tiling.width)
        key_rows = _key_rows(first, columns, spec)
        products = _products(queries, keys, stack, rows, live, key_rows, held, True, tiling, spec)
        terms = _maximum(products, 0.0) * weights[None, :]
        if spec.heads < spec.head_lanes:  # An infinite key makes NaN of a spare head's zeros.
            terms = tl.where(head[None, :] < spec.heads, terms, 0.0)
        sums = _sum_heads(terms, spec.head_lanes)
        if spec.bias is not None:
            sums += _load_bias(bias, stack, key_rows, spec)[:, None]
        _store_bits(
            scores + results[None, :] * spec.key_count + columns[:, None],
            _ranked_bits(sums),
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
    begins, ends = _load_windows(begin, end, result + places * 0, places >= 0, chunk)
    is_inside = (members >= begins) & (members < ends)
    members = tl.where(is_inside, members, 0)
    if chunk.stored_columns:
        pointers = stored + result * chunk.stored_columns + _column_of_key(members, chunk.group)
        sums = tl.load(pointers, is_inside)
    else:
        # On the tensor cores, to give the bits that the maxima came from. One column is in use.
        lanes = tl.arange(0, tiling.width)
        rows, live = result % chunk.query_count + lanes * 0, lanes == 0
        queries = _own_queries(queries, first_query, chunk)
        key_rows = _first_key(first_key, chunk) + members
        held = load(queries, queries, stack, rows, live, stack * 0, tiling.depth, chunk.queries)
        sums = _products(queries, keys, stack, rows, live, key_rows, held, True, tiling, chunk)
        sums = tl.sum(tl.where(live[None, :], sums, 0.0), 1)
        if chunk.bias is not None:
            sums += _load_bias(bias, stack, key_rows, chunk)
    bits = tl.where(is_inside, _ranked_bits(sums), _LAST_NAN_BITS)
    _store_bits(scores + result * count + places, bits, places < count)
