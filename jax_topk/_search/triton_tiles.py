"""What top_k_dot's Triton kernels share: a program's part of a chunk, and its tiles of scores."""

import dataclasses

import triton
import triton.language as tl

from jax_topk._moe.matmul.triton_blocks import Matrix, Tiling, add_product, load
from jax_topk._search.triton_pieces import add_product_of_pieces

_NAN_BITS = tl.constexpr(0x7FC00000)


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


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def ranked_bits(scores: tl.tensor) -> tl.tensor:
    """With one zero and one NaN."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return tl.where(scores != scores, _NAN_BITS, bits)


@triton.jit
def store_bits(pointers: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, bits.to(tl.float32, bitcast=True), mask)


@triton.jit
def load_windows(
    begin: tl.tensor, end: tl.tensor, rows: tl.tensor, live: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if spec.has_windows:
        begins, ends = tl.load(begin + rows, live, other=0), tl.load(end + rows, live, other=0)
    else:
        begins = tl.zeros(rows.shape, tl.int32)
        ends = begins + spec.key_count
    return begins, ends


@triton.jit
def tiles_in_use(
    across: tl.tensor, begins: tl.tensor, ends: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of this program that lie between the ends of its queries' windows."""
    width: tl.constexpr = spec.tiling.width
    tiles: tl.constexpr = (spec.key_count + width - 1) // width
    # A loop that is seen to run once keeps no addresses in registers for its next turn.
    low = across * spec.span
    high = low + spec.span
    if spec.has_windows:
        low = tl.maximum(low, tl.min(tl.where(begins < ends, begins // width, tiles)))
        high = tl.minimum(high, tl.max(tl.where(begins < ends, (ends - 1) // width + 1, 0)))
    elif spec.span > 1:
        high = tl.minimum(high, tiles)
    return low, high


@triton.jit
def own_queries(queries: tl.tensor, first_query: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.has_first_query:
        entries: tl.constexpr = max(spec.heads, 1) * spec.queries.storage.columns
        queries += tl.load(first_query).to(tl.int64) * entries
    return queries


@triton.jit
def load_first_key(first_key: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(first_key) if spec.has_first_key else 0


@triton.jit
def rows_of_keys(
    first_key: tl.tensor, columns: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """And which to load. Past the chunk's end its last key stands again.

    That changes no group's maximum. But loads of one key wait for each other, so only groups do it.
    """
    live = tl.full(columns.shape, True, tl.int1)
    if spec.key_count % spec.tiling.width:
        if not spec.group:
            live = columns < spec.key_count
        columns = tl.minimum(columns, spec.key_count - 1)
    return first_key + columns, live


@triton.jit
def load_bias(bias: tl.tensor, stack: tl.tensor, rows: tl.tensor, spec: tl.constexpr) -> tl.tensor:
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
def products_of(
    queries: tl.tensor,
    keys: tl.tensor,
    stack: tl.tensor,
    query_rows: tl.tensor,
    live: tl.tensor,
    key_rows: tl.tensor,
    live_keys: tl.tensor,
    held: tl.tensor,
    keys_go_down: tl.constexpr,
    tiling: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """`held` is the queries' first step of depth, where that is all of it."""
    down: tl.constexpr = key_rows.shape[0] if keys_go_down else query_rows.shape[0]
    across: tl.constexpr = query_rows.shape[0] if keys_go_down else key_rows.shape[0]
    sums = tl.zeros((down, across), tl.float32)
    if spec.holds_queries:
        b = load(keys, keys, stack, key_rows, live_keys, stack * 0, tiling.depth, spec.keys)
        sums = _multiply(held, b, sums, keys_go_down, tiling)
    else:
        for depth in range(0, (stack * 0 + spec.keys.storage.columns).to(tl.int32), tiling.depth):
            a = load(queries, queries, stack, query_rows, live, depth, tiling.depth, spec.queries)
            b = load(keys, keys, stack, key_rows, live_keys, depth, tiling.depth, spec.keys)
            sums = _multiply(a, b, sums, keys_go_down, tiling)
    return sums


@triton.jit
def tile_of_scores(
    queries: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    stack: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    held: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Of queries with no heads."""
    tiling: tl.constexpr = spec.tiling
    key_rows, live_keys = rows_of_keys(first_key, columns, spec)
    sums = products_of(
        queries, keys, stack, rows, live, key_rows, live_keys, held, False, tiling, spec
    )
    if spec.bias is not None:
        # Triton would make a plain addend the start of the sum, which rounds differently.
        sums = tl.fma(sums, 1.0, load_bias(bias, stack, key_rows, spec)[None, :])
    return sums
