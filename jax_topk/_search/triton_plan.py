"""Chooses the way that a chunk is searched."""

import dataclasses
from typing import NamedTuple

from jax_topk._core.capability import LINE_BYTES, VECTOR_BYTES
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.triton_launch import MIN_SIDE, Shape, matrix_of, tiling_of
from jax_topk._search import chunks, hopper
from jax_topk._search.problem import Options, Search
from jax_topk._search.triton_shapes import (
    MIN_COLUMNS,
    WORD_BYTES,
    head_lanes,
    is_in_long_words,
    is_very_short,
    shape_of_tile,
)
from jax_topk._search.triton_tiles import Spec
from jax_topk._search.tuning import UNFUSED_ROOM_BYTES, mends_winners, tuning

_VECTOR_WORDS = VECTOR_BYTES // WORD_BYTES
_THREADS_IN_A_ROW = 4  # Of a tile on the tensor cores. Each holds whole groups.


def _padded_to(n: int) -> int:
    """Rows of scores are a multiple of this, if top_k ranks them all."""
    if n >= tuning().min_keys_for_whole_lines:
        return hopper.LINE_SCORES
    # With an address for each score, a wide tile runs out of registers.
    return _VECTOR_WORDS if n >= tuning().min_keys_to_pad else 1


class Plan(NamedTuple):
    shape: Shape
    group: int  # 0: top_k ranks all the scores.
    stores_scores: bool  # Or else the best groups are scored again.
    has_peaks: bool = False
    finds_best: bool = False  # For k = 1, the kernel itself selects.
    on_hopper: bool = False  # The CUDA kernel scores the keys.
    is_unfused: bool = False  # Or XLA does.

    def row_multiple(self, n: int) -> int:
        """Rows of stored scores are padded to this."""
        if self.on_hopper:
            return hopper.LINE_SCORES
        return self.shape.width if self.group else _padded_to(n)

    def words_per_query(self, n: int, k: int) -> int:
        """Of scratch."""
        group, width = self.group, self.shape.width
        words = self.stores_scores * (n + self.row_multiple(n))
        words += self.finds_best and 2 * (n // width)
        words += group and (n + width) // group + k * group
        return words + (self.has_peaks and 2 * (n // width) + k * width // group)


def _is_thin_enough_for_xla(search: Search, stack: int) -> bool:
    """Of vectors that are not multiples of 16 bytes."""
    tuned, size = tuning(), search.keys.bytes_each()
    count, n = search.queries.vectors.shape[1], search.keys.vectors.shape[1]
    # XLA may pad the vectors and the scores, which is a copy of them all.
    rows, columns = count + MIN_COLUMNS, n + MIN_COLUMNS
    room = (rows + columns) * (size + VECTOR_BYTES) + 2 * WORD_BYTES * count * columns
    is_in_halves = size % WORD_BYTES != 0
    has_few_keys = n <= (tuned.held.keys if is_in_halves else MIN_SIDE)
    has_few_queries = count <= MIN_COLUMNS and size <= tuned.max_size_for_few_queries
    return (
        (is_in_halves or is_in_long_words(search))
        and (has_few_keys or has_few_queries)
        and tuned.max_bytes_to_stretch < size <= tuned.max_unaligned_unfused_size
        and stack * max(count, n) * size >= tuned.min_unaligned_unfused_bytes
        and stack * room <= UNFUSED_ROOM_BYTES
    )


def _bytes_saved_unfused(search: Search, stack: int, chunk: chunks.Chunk) -> int:
    """By XLA's product, for each query. It is 0 where that cannot be used, or is no quicker."""
    tuned, size = tuning(), search.keys.bytes_each()
    count, n = counts = search.queries.vectors.shape[1], search.keys.vectors.shape[1]
    scores = stack * count * n
    # XLA would copy a chunk, and take a pass for a bias or for shared queries.
    is_whole = chunk[:2] == counts and search.queries.vectors.shape[0] == stack
    if not is_whole or search.keys.bias is not None or hopper.rivals_xla(search, stack, chunk):
        return 0
    if size % VECTOR_BYTES:
        saved = max(counts) * size // count // tuned.unaligned_bytes_per_byte_saved
        return saved if _is_thin_enough_for_xla(search, stack) else 0
    least = tuned.min_skewed_unfused_work if size % LINE_BYTES else tuned.min_unfused_work
    side = (
        tuned.min_skewed_unfused_side
        if hopper.has_long_skewed_keys(search)
        else tuned.min_unfused_side
    )
    suits = (
        n % MIN_COLUMNS == 0
        and size >= tuned.min_hopper_bytes
        and min(counts) >= side
        and mends_winners(stack * count, n)
        and scores * size >= least
        and scores * WORD_BYTES <= UNFUSED_ROOM_BYTES
    )
    # Several of Hopper's narrow tiles take about as long as its wide ones.
    is_wide = count > tuned.paired_side and hopper.beats_triton(search, stack, chunk)
    spare = -count % (tuned.paired_side * (1 + is_wide))
    wasted = spare * n * size // (count * tuned.key_bytes_multiplied_per_byte)
    return suits * (n * size // tuned.key_bytes_per_byte_saved_unfused + wasted)


def _with_groups(plan: Plan, n: int, k: int) -> list[Plan]:
    most = min(plan.shape.width // _THREADS_IN_A_ROW, n // (k * tuning().min_keys_per_member))
    return [
        plan._replace(group=1 << i, stores_scores=stores)
        for i in range(most.bit_length())
        for stores in (False, True)
        if 1 << i >= tuning().min_group
    ]


def _possible_plans(
    search: Search, stack: int, chunk: chunks.Chunk, options: Options, may_be_unfused: bool
) -> list[Plan]:
    """The first of them wins a tie."""
    tuned, shape = tuning(), shape_of_tile(search, stack, chunk, options)
    k, n, on_triton = options.k, chunk.keys, Plan(shape, 0, True)
    plans = [Plan(shape_of_tile(search, stack, chunk, options, stores_all=True), 0, True)]
    if search.queries.head_weights is not None:
        return plans
    plans += _with_groups(on_triton, n, k)
    # A chunk of the keys gets windows.
    has_no_windows = search.queries.begin is None and n == search.keys.vectors.shape[1]
    if has_no_windows and n >= k * shape.width * tuned.min_keys_per_member:
        plans += [plan._replace(has_peaks=True) for plan in plans[1:]]
    is_thin = chunk.queries <= tuned.max_queries_to_store and is_very_short(search)
    is_large = stack * chunk.queries * n >= tuned.min_scores_for_best and not is_thin
    if k == 1 and (is_large or n <= shape.width):
        plans.append(Plan(shape, 0, False, finds_best=True))
    if options.implementation is None and hopper.beats_triton(search, stack, chunk):
        whole = Plan(shape._replace(width=hopper.TILE_KEYS), 0, True, on_hopper=True)
        plans = [whole, *_with_groups(whole, n, k), *plans]
    if may_be_unfused:
        plans.append(on_triton._replace(is_unfused=True))
    return plans


def _traffic(plan: Plan, search: Search, queries: int, n: int, k: int) -> int:
    """For each query, in bytes. Other work counts as the bytes that take as long."""
    tuned, width = tuning(), plan.shape.width
    if plan.finds_best:
        return n // tuned.scores_compared_per_byte
    if not plan.group:
        return 8 * n
    scoring = 4 * n if plan.stores_scores else k * plan.group * search.keys.bytes_each()
    steps = tuned.group_bytes_per_query + k * tuned.group_bytes_per_winner
    steps += tuned.group_bytes // queries
    choosing = 4 * (n // plan.group)
    if plan.has_peaks:
        # Peaks are transposed, and the best tiles' maxima gathered, before top_k reads them.
        choosing = 16 * (n // width + k * width // plan.group) + tuned.peaks_bytes // queries
    return scoring + 4 * (n // plan.group) + choosing + 8 * k * plan.group + steps


def _cost_of_product(plan: Plan, search: Search, queries: int, n: int, k: int) -> int:
    """In the units of `_traffic`, beyond Triton's on aligned keys. Of XLA's, only the mending."""
    tuned = tuning()
    if plan.is_unfused:
        if not mends_winners(queries, n):
            return n * tuned.mending_bytes_per_score
        return min(n, tuned.mending_bytes_per_query) + k * tuned.mending_bytes_per_winner
    key_bytes, is_skewed = n * search.keys.bytes_each(), hopper.has_long_skewed_keys(search)
    lost = is_skewed * tuned.bytes_lost_to_skew // queries
    if plan.on_hopper:
        return lost - key_bytes // tuned.key_bytes_per_byte_saved
    return lost + is_skewed * key_bytes // tuned.skewed_key_bytes_per_byte_lost


def choose_plan(search: Search, stack: int, chunk: chunks.Chunk, options: Options) -> Plan:
    """Takes the way that moves the fewest bytes. All but XLA's give the same bits."""
    saved = _bytes_saved_unfused(search, stack, chunk) if options.implementation is None else 0
    job = search, stack * chunk.queries, chunk.keys, options.k

    def cost(plan: Plan) -> int:
        return _traffic(plan, *job) + _cost_of_product(plan, *job) - plan.is_unfused * saved

    return min(_possible_plans(search, stack, chunk, options, bool(saved)), key=cost)


def spec_of_plan(search: Search, chunk: chunks.Chunk, plan: Plan, options: Options) -> Spec:
    (queries, keys), tuned, shape = search, tuning(), plan.shape
    stack, query_count, count = stack_size(search), chunk.queries, chunk.keys
    heads, depth = queries.vectors.shape[2:]
    dtype, holds_queries = search.product_type(), depth <= shape.depth
    down, tiles = -(-query_count * head_lanes(search) // shape.height), -(-count // shape.width)
    span = min(max(stack * down * tiles // tuned.programs, 1), tuned.max_span, tiles)
    span = span if holds_queries else 1
    band = max(tuned.band_bytes // (shape.height * depth * dtype.itemsize), 1)
    multiple = plan.row_multiple(count)
    tiling = tiling_of(shape, down, count, dtype, options.precision)
    return Spec(
        dataclasses.replace(tiling, across=-(-tiles // span), band=min(band, down)),
        queries=matrix_of(queries.vectors),
        keys=matrix_of(keys.vectors),
        bias=matrix_of(keys.bias),
        query_count=query_count,
        key_count=count,
        heads=0 if queries.head_weights is None else heads,
        head_lanes=head_lanes(search),
        span=span,
        holds_queries=holds_queries,
        has_first_query=chunk.first_query is not None,
        has_first_key=chunk.first_key is not None,
        has_windows=queries.begin is not None,
        group=plan.group,
        has_peaks=plan.has_peaks,
        stored_columns=plan.stores_scores * -(-count // multiple) * multiple,
    )
