"""Chooses the Triton kernels' tiles, and the way that a chunk is searched."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.capability import shared_bytes
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.problem import uses_tensor_cores
from jax_topk._moe.matmul.triton_launch import MIN_SIDE, Shape, choose_shape, matrix_of, tiling_of
from jax_topk._search import chunks, hopper
from jax_topk._search.problem import Options, Search
from jax_topk._search.triton_tiles import Spec
from jax_topk._search.tuning import UNFUSED_ROOM_BYTES, Tile, mends_winners, tuning

_WORD_BYTES, _VECTOR_BYTES, _LINE_BYTES = 4, 16, 128
_VECTOR_WORDS = _VECTOR_BYTES // _WORD_BYTES
_PIECES_BYTES = 6  # Of a float32 entry.
_MIN_COLUMNS = 8  # Of a product on the tensor cores.
_THREADS_IN_A_ROW = 4  # Of a tile on the tensor cores. Each holds whole groups.


def _padded_to(n: int) -> int:
    """Rows of scores are a multiple of this, if top_k ranks them all."""
    if n >= tuning().min_keys_for_whole_lines:
        return _LINE_BYTES // _WORD_BYTES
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


def head_lanes(search: Search) -> int:
    return ceil_power_of_two(search.queries.vectors.shape[2])


def _choose_tile(
    search: Search, stack: int, rows: int, keys: int, takes_pieces: bool, stores_all: bool
) -> Tile:
    tuned, has_heads = tuning(), search.queries.head_weights is not None
    is_small = stack * rows * max(keys, tuned.held.keys) < tuned.min_busy_products
    is_held = search.keys.bytes_each() <= tuned.max_held_bytes
    is_wide = rows >= tuned.min_busy_rows and keys >= tuned.min_keys_for_storing
    if stores_all and is_held and is_wide and not (is_small or has_heads):
        return tuned.storing
    if takes_pieces:
        return tuned.small if is_small or rows < tuned.pieces.queries else tuned.pieces
    if rows < tuned.min_busy_rows:
        return tuned.held_few
    if is_small:
        return tuned.small
    if has_heads and keys <= tuned.max_keys_for_one_product:
        return tuned.few_keys_heads
    return tuned.held_heads if has_heads else tuned.held


def _in_one_wave(shape: Shape, stack: int, rows: int, keys: int, itemsize: int) -> Shape:
    """The tile that uses the most multiprocessors, if one lets all the programs run at once."""
    tuned = tuning()
    sides = tuned.paired_side // 2, tuned.paired_side
    programs = {(h, w): stack * -(-rows // h) * -(-keys // w) for h in sides for w in sides}
    fitting = [tile for tile, count in programs.items() if count <= tuned.multiprocessors]
    if not fitting or min(shape.height, shape.width) < sides[0]:
        return shape
    height, width = max(fitting, key=programs.__getitem__)
    stages = min(shared_bytes() // ((height + width) * shape.depth * itemsize), tuned.lone_stages)
    return Shape(height, width, shape.depth, 8 if height == width == sides[1] else 4, stages)


def _shape_for_long_vectors(
    search: Search, stack: int, rows: int, keys: int, options: Options
) -> Shape:
    # Halves of words pass through registers too.
    converts = search.queries.vectors.dtype != search.keys.vectors.dtype
    converts = converts or bool(search.keys.bytes_each() % _WORD_BYTES)
    dtype, tuned = search.product_type(), tuning()
    # float32 takes the tiles of 16 bits, with as many bytes in a step.
    shape = choose_shape(
        rows,
        keys,
        stack,
        jnp.bfloat16,
        options.precision,
        converts=converts,
        min_width=MIN_SIDE,
        min_shrunk_side=tuned.paired_side // 2,
    )
    shape = shape._replace(depth=shape.depth * 2 // dtype.itemsize)
    if shape.height == shape.width == tuned.paired_side and not converts:
        shape = shape._replace(stages=min(shape.stages, tuned.paired_stages))
    if not converts and search.queries.head_weights is None:
        shape = _in_one_wave(shape, stack, rows, keys, dtype.itemsize)
    return shape._replace(height=max(shape.height, head_lanes(search)))


def _is_very_short(search: Search) -> bool:
    return search.keys.bytes_each() <= tuning().max_bytes_to_stretch


def _stretched(height: int, width: int, scores: int, search: Search) -> tuple[int, int]:
    """A thin tile of very short vectors would have too few loads in flight."""
    tuned = tuning()
    is_thin = min(height, width) <= MIN_SIDE < max(height, width)
    if not (is_thin and _is_very_short(search) and scores >= tuned.min_scores_to_stretch):
        return height, width
    return (tuned.stretched_side, width) if height > width else (height, tuned.stretched_side)


def _is_in_long_words(search: Search) -> bool:
    size = search.keys.bytes_each()
    return size > tuning().max_held_bytes and size % _WORD_BYTES == 0 and size % _VECTOR_BYTES != 0


def _special_shape(search: Search, stack: int, rows: int, keys: int) -> Shape | None:
    """The usual tiles are slow for a few vectors on one side, and for ones that load in words."""
    tuned, size, itemsize = tuning(), search.keys.bytes_each(), search.product_type().itemsize
    few = min(max(ceil_power_of_two(min(rows, keys)), MIN_SIDE), tuned.wide_words.side)
    if search.queries.head_weights is not None or _is_very_short(search):
        return None
    is_thin = few <= 2 * MIN_SIDE
    tiles = stack * -(-max(rows, keys) // tuned.wide_words.side) * -(-min(rows, keys) // few)
    fills_the_chip = tiles >= tuned.multiprocessors
    if size % _WORD_BYTES and is_thin:
        tile = tuned.thin_halves
    elif _is_in_long_words(search) and fills_the_chip:
        tile = tuned.thin_words if is_thin else tuned.wide_words
    elif _is_in_long_words(search) and is_thin:
        tile = tuned.idle_words
    elif keys <= MIN_SIDE and size > tuned.max_held_bytes:
        tile = tuned.thin_long_keys
        if size <= tuned.max_bytes_for_half_steps:
            tile = tile._replace(step_bytes=tile.step_bytes // 2)
    else:
        return None
    if max(rows, keys) < tile.side:
        return None
    depth = min(tile.step_bytes // itemsize, ceil_power_of_two(search.keys.vectors.shape[2]))
    stages = min(shared_bytes() // ((few + tile.side) * depth * itemsize) - 1, tile.stages)
    sides = (tile.side, few) if keys < rows else (few, tile.side)
    return Shape(*sides, depth, tile.warps, max(stages, 1))


def _choose_shape(
    search: Search, stack: int, chunk: chunks.Chunk, options: Options, stores_all: bool = False
) -> Shape:
    tuned, dtype, lanes = tuning(), search.product_type(), head_lanes(search)
    depth = max(ceil_power_of_two(search.keys.vectors.shape[2]), MIN_SIDE)
    rows, most_depth = chunk.queries * lanes, tuned.max_held_bytes // dtype.itemsize
    takes_pieces = not uses_tensor_cores(dtype, options.precision)
    if not takes_pieces and (special := _special_shape(search, stack, rows, chunk.keys)):
        return special
    if depth > most_depth and not takes_pieces:
        return _shape_for_long_vectors(search, stack, rows, chunk.keys, options)
    tile = _choose_tile(search, stack, rows, chunk.keys, takes_pieces, stores_all)
    depth = min(depth, most_depth)
    height = max(min(ceil_power_of_two(rows), tile.queries), lanes, MIN_SIDE)
    least = _MIN_COLUMNS if search.queries.head_weights is None else MIN_SIDE
    width = max(min(ceil_power_of_two(chunk.keys), tile.keys), least)
    if stores_all and search.queries.head_weights is None:
        height, width = _stretched(height, width, stack * chunk.queries * chunk.keys, search)
    if takes_pieces:
        stages = (shared_bytes() // ((height + width) * depth) - _PIECES_BYTES) // _WORD_BYTES
    else:
        stages = (shared_bytes() // (depth * dtype.itemsize) - height) // width - 1
    return Shape(height, width, depth, tile.warps, max(1, min(stages, tile.stages)))


def _is_thin_enough_for_xla(search: Search, stack: int) -> bool:
    """Of vectors that are not multiples of 16 bytes."""
    tuned, size = tuning(), search.keys.bytes_each()
    count, n = search.queries.vectors.shape[1], search.keys.vectors.shape[1]
    # XLA may pad the vectors and the scores, which is a copy of them all.
    rows, columns = count + _MIN_COLUMNS, n + _MIN_COLUMNS
    room = (rows + columns) * (size + _VECTOR_BYTES) + 2 * _WORD_BYTES * count * columns
    is_in_halves = size % _WORD_BYTES != 0
    has_few_keys = n <= (tuned.held.keys if is_in_halves else MIN_SIDE)
    has_few_queries = count <= _MIN_COLUMNS and size <= tuned.max_size_for_few_queries
    return (
        (is_in_halves or _is_in_long_words(search))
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
    if not is_whole or search.keys.bias is not None:
        return 0
    if size % _VECTOR_BYTES:
        saved = max(counts) * size // count // tuned.unaligned_bytes_per_byte_saved
        return saved if _is_thin_enough_for_xla(search, stack) else 0
    least = tuned.min_skewed_unfused_work if size % _LINE_BYTES else tuned.min_unfused_work
    side = (
        tuned.min_skewed_unfused_side
        if hopper.has_long_skewed_keys(search)
        else tuned.min_unfused_side
    )
    suits = (
        n % _MIN_COLUMNS == 0
        and size >= tuned.min_hopper_bytes
        and min(counts) >= side
        and mends_winners(stack * count, n)
        and scores * size >= least
        and scores * _WORD_BYTES <= UNFUSED_ROOM_BYTES
    )
    # Several of Hopper's narrow tiles take about as long as its wide ones.
    is_wide = count > tuned.paired_side and hopper.beats_triton(search, stack, chunk)
    spare = -count % (tuned.paired_side * (1 + is_wide))
    wasted = spare * n * size // (count * tuned.key_bytes_multiplied_per_byte)
    return suits * (n * size // tuned.key_bytes_per_byte_saved_unfused + wasted)


def choose_plan(search: Search, stack: int, chunk: chunks.Chunk, options: Options) -> Plan:
    """Takes the way that moves the fewest bytes. All but XLA's give the same bits."""
    tuned, shape = tuning(), _choose_shape(search, stack, chunk, options)
    keys, k, n = search.keys.vectors, options.k, chunk.keys
    plans = [Plan(_choose_shape(search, stack, chunk, options, True), 0, True)]
    scores, has_heads = stack * chunk.queries * n, search.queries.head_weights is not None

    def by_groups(plan: Plan) -> list[Plan]:
        most = min(plan.shape.width // _THREADS_IN_A_ROW, n // (k * tuned.min_keys_per_member))
        return [
            plan._replace(group=1 << i, stores_scores=stores)
            for i in range(most.bit_length())
            for stores in (False, True)
            if 1 << i >= tuned.min_group and not has_heads
        ]

    plans += by_groups(Plan(shape, 0, True))
    has_no_windows = search.queries.begin is None and n == keys.shape[1]  # A chunk gets them.
    if has_no_windows and n >= k * shape.width * tuned.min_keys_per_member:
        plans += [plan._replace(has_peaks=True) for plan in plans[1:]]
    is_thin = chunk.queries <= tuned.max_queries_to_store and _is_very_short(search)
    is_large = scores >= tuned.min_scores_for_best and not is_thin
    if k == 1 and not has_heads and (is_large or n <= shape.width):
        plans.append(Plan(shape, 0, False, finds_best=True))
    if options.implementation is None and hopper.beats_triton(search, stack, chunk):
        whole = Plan(shape._replace(width=hopper.TILE_KEYS), 0, True, on_hopper=True)
        plans = [whole, *by_groups(whole), *plans]
    saved_unfused = _bytes_saved_unfused(search, stack, chunk)
    if options.implementation is None and saved_unfused:
        plans.append(Plan(shape, 0, True, is_unfused=True))

    def traffic(plan: Plan) -> int:
        if plan.finds_best:
            return n // tuned.scores_compared_per_byte
        if not plan.group:
            return 8 * n
        scoring = 4 * n if plan.stores_scores else k * plan.group * search.keys.bytes_each()
        steps = tuned.group_bytes_per_query + k * tuned.group_bytes_per_winner
        steps += tuned.group_bytes // (stack * chunk.queries)
        choosing = 4 * (n // plan.group)
        if plan.has_peaks:
            # Peaks are transposed, and the best tiles' maxima gathered, before top_k reads them.
            choosing = 16 * (n // shape.width + k * shape.width // plan.group)
            choosing += tuned.peaks_bytes // (stack * chunk.queries)
        return scoring + 4 * (n // plan.group) + choosing + 8 * k * plan.group + steps

    def saving(plan: Plan) -> int:
        if plan.is_unfused and not mends_winners(stack * chunk.queries, n):
            return saved_unfused - n * tuned.mending_bytes_per_score
        if plan.is_unfused:
            mending = min(n, tuned.mending_bytes_per_query) + k * tuned.mending_bytes_per_winner
            return saved_unfused - mending
        return plan.on_hopper * n * search.keys.bytes_each() // tuned.key_bytes_per_byte_saved

    def loss_to_skew(plan: Plan) -> int:
        if plan.is_unfused or not hopper.has_long_skewed_keys(search):
            return 0
        in_triton = n * search.keys.bytes_each() // tuned.skewed_key_bytes_per_byte_lost
        return (
            tuned.bytes_lost_to_skew // (stack * chunk.queries) + (not plan.on_hopper) * in_triton
        )

    return min(plans, key=lambda plan: traffic(plan) - saving(plan) + loss_to_skew(plan))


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


def choose_padding(search: Search) -> int:
    """The zeros that align the vectors, where a copy pays."""
    size, tuned = search.keys.bytes_each(), tuning()
    loads_well = size <= (tuned.max_held_bytes if size % _WORD_BYTES else tuned.max_unaligned_bytes)
    counts = math.prod(search.queries.vectors.shape[1:3]), search.keys.vectors.shape[1]
    if loads_well or min(counts) < tuned.min_vectors_to_pad:
        return 0
    return -size % _VECTOR_BYTES // search.keys.vectors.dtype.itemsize
