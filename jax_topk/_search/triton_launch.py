"""Plans a search on the Triton kernels, and launches them. The operands are stacked."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core import triton as runtime
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.capability import shared_bytes
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.problem import MIN_CAPABILITY, uses_tensor_cores
from jax_topk._moe.matmul.triton_launch import MIN_SIDE, Shape, choose_shape, matrix_of, tiling_of
from jax_topk._search import chunks
from jax_topk._search import triton_kernels as kernels
from jax_topk._search.groups import best_groups, best_members, best_places, members_at, select_best
from jax_topk._search.problem import Options, Queries, Search, Selection, window_of
from jax_topk._search.triton_tiles import Spec
from jax_topk._search.tuning import Tile, tuning
from jax_topk._select.gather import take_or

_WORD_BYTES, _VECTOR_BYTES = 4, 16
_VECTOR_WORDS = _VECTOR_BYTES // _WORD_BYTES
_PIECES_BYTES = 6  # Of a float32 entry.
_MIN_COLUMNS = 8  # Of a product on the tensor cores.
_THREADS_IN_A_ROW = 4  # Of a tile on the tensor cores. Each holds whole groups.


class Plan(NamedTuple):
    shape: Shape
    group: int  # 0: top_k ranks all the scores.
    stores_scores: bool  # Or else the best groups are scored again.
    has_peaks: bool = False
    finds_best: bool = False  # For k = 1, the kernel itself selects.


def _head_lanes(search: Search) -> int:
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
    return tuned.held_heads if has_heads else tuned.held


def _shape_for_long_vectors(
    search: Search, stack: int, rows: int, keys: int, options: Options
) -> Shape:
    # Halves of words pass through registers too.
    converts = search.queries.vectors.dtype != search.keys.vectors.dtype
    converts = converts or bool(search.keys.bytes_each() % _WORD_BYTES)
    dtype, tuned = search.product_type(), tuning()
    # float32 takes the tiles of 16 bits, with as many bytes in a step.
    shape = choose_shape(
        rows, keys, stack, jnp.bfloat16, options.precision, converts=converts, min_width=MIN_SIDE
    )
    shape = shape._replace(depth=shape.depth * 2 // dtype.itemsize)
    if shape.height == shape.width == tuned.paired_side and not converts:
        shape = shape._replace(stages=min(shape.stages, tuned.paired_stages))
    return shape._replace(height=max(shape.height, _head_lanes(search)))


def _choose_shape(
    search: Search, stack: int, chunk: chunks.Chunk, options: Options, stores_all: bool = False
) -> Shape:
    tuned, dtype, lanes = tuning(), search.product_type(), _head_lanes(search)
    depth = max(ceil_power_of_two(search.keys.vectors.shape[2]), MIN_SIDE)
    rows, most_depth = chunk.queries * lanes, tuned.max_held_bytes // dtype.itemsize
    takes_pieces = not uses_tensor_cores(dtype, options.precision)
    if depth > most_depth and not takes_pieces:
        return _shape_for_long_vectors(search, stack, rows, chunk.keys, options)
    tile = _choose_tile(search, stack, rows, chunk.keys, takes_pieces, stores_all)
    depth = min(depth, most_depth)
    height = max(min(ceil_power_of_two(rows), tile.queries), lanes, MIN_SIDE)
    least = _MIN_COLUMNS if search.queries.head_weights is None else MIN_SIDE
    width = max(min(ceil_power_of_two(chunk.keys), tile.keys), least)
    if takes_pieces:
        stages = (shared_bytes() // ((height + width) * depth) - _PIECES_BYTES) // _WORD_BYTES
    else:
        stages = (shared_bytes() // (depth * dtype.itemsize) - height) // width - 1
    return Shape(height, width, depth, tile.warps, max(1, min(stages, tile.stages)))


def _plan(search: Search, stack: int, chunk: chunks.Chunk, options: Options) -> Plan:
    """Takes the way that moves the fewest bytes. Every way gives the same bits."""
    tuned, shape = tuning(), _choose_shape(search, stack, chunk, options)
    keys, k, n = search.keys.vectors, options.k, chunk.keys
    plans = [Plan(_choose_shape(search, stack, chunk, options, True), 0, True)]
    scores, has_heads = stack * chunk.queries * n, search.queries.head_weights is not None
    most = min(shape.width // _THREADS_IN_A_ROW, n // (k * tuned.min_keys_per_member))
    if scores >= tuned.min_scores_for_groups and not has_heads:
        groups = [1 << i for i in range(most.bit_length()) if 1 << i >= tuned.min_group]
        plans += [Plan(shape, group, stores) for group in groups for stores in (False, True)]
        has_no_windows = search.queries.begin is None and n == keys.shape[1]  # A chunk gets them.
        if has_no_windows and n >= k * shape.width * tuned.min_keys_per_member:
            plans += [plan._replace(has_peaks=True) for plan in plans[1:]]
    if k == 1 and not has_heads and (scores >= tuned.min_scores_for_best or n <= shape.width):
        plans.append(Plan(shape, 0, False, finds_best=True))

    def traffic(plan: Plan) -> int:
        if plan.finds_best:
            return n // tuned.scores_compared_per_byte
        if not plan.group:
            return 8 * n
        scoring = 4 * n if plan.stores_scores else k * plan.group * search.keys.bytes_each()
        steps = tuned.group_bytes_per_query + k * tuned.group_bytes_per_winner
        choosing = 4 * (n // plan.group)
        if plan.has_peaks:
            # Peaks are transposed, and the best tiles' maxima gathered, before top_k reads them.
            choosing = 16 * (n // shape.width + k * shape.width // plan.group)
            choosing += tuned.peaks_bytes // (stack * chunk.queries)
        return scoring + 4 * (n // plan.group) + choosing + 8 * k * plan.group + steps

    return min(plans, key=traffic)


def _spec(search: Search, chunk: chunks.Chunk, plan: Plan, options: Options) -> Spec:
    (queries, keys), tuned, shape = search, tuning(), plan.shape
    stack, query_count, count = stack_size(search), chunk.queries, chunk.keys
    heads, depth = queries.vectors.shape[2:]
    dtype, holds_queries = search.product_type(), depth <= shape.depth
    down, tiles = -(-query_count * _head_lanes(search) // shape.height), -(-count // shape.width)
    span = min(max(stack * down * tiles // tuned.programs, 1), tuned.max_span, tiles)
    span = span if holds_queries else 1
    band = max(tuned.band_bytes // (shape.height * depth * dtype.itemsize), 1)
    multiple = shape.width if plan.group else 1
    if not plan.group and count > MIN_SIDE:
        # Rows of whole vectors. With an address for each score, a wide tile runs out of registers.
        multiple = _VECTOR_WORDS
    tiling = tiling_of(shape, down, count, dtype, options.precision)
    return Spec(
        dataclasses.replace(tiling, across=-(-tiles // span), band=min(band, down)),
        queries=matrix_of(queries.vectors),
        keys=matrix_of(keys.vectors),
        bias=matrix_of(keys.bias),
        query_count=query_count,
        key_count=count,
        heads=0 if queries.head_weights is None else heads,
        head_lanes=_head_lanes(search),
        span=span,
        holds_queries=holds_queries,
        has_first_query=chunk.first_query is not None,
        has_first_key=chunk.first_key is not None,
        has_windows=queries.begin is not None,
        group=plan.group,
        has_peaks=plan.has_peaks,
        stored_columns=plan.stores_scores * -(-count // multiple) * multiple,
    )


def _best_groups_by_peaks(maxima: jax.Array, peaks: jax.Array, options: Options) -> jax.Array:
    """Both are stored with the tiles ahead of the queries, whatever their shapes say."""
    stack, count, tiles = peaks.shape
    best = best_places(peaks.reshape(stack, tiles, count).swapaxes(1, 2), options)
    places = best * count + jnp.arange(count, dtype=jnp.int32)[None, :, None]
    maxima = maxima.reshape(stack, tiles * count, -1)
    own = jnp.take_along_axis(maxima, places.reshape(stack, -1, 1), 1, mode="clip")
    chosen = best_places(own.reshape(stack, count, -1), options)
    return members_at(best, chosen, maxima.shape[-1])


def _best_of_spans(
    scores: jax.Array, indices: jax.Array, queries: Queries, spec: Spec, options: Options
) -> Selection:
    if spec.tiling.across == 1:
        return scores, indices
    spans = best_groups(scores, queries, spec.span * spec.tiling.width, options)
    return take_or(scores, spans, -jnp.inf), take_or(indices, spans, -1)


def _select_chunk(search: Search, chunk: chunks.Chunk, options: Options) -> Selection:
    """The kernels find the chunk's vectors in place. The queries' other arrays are its own."""
    (queries, keys), k, count = search, options.k, chunk.keys
    rows = stack_size(search), chunk.queries
    plan = _plan(search, rows[0], chunk, options)
    spec, tuned = _spec(search, chunk, plan, options), tuning()
    firsts = chunk.first_query, chunk.first_key
    inputs = [queries.vectors, *keys, queries.begin, queries.end, *firsts]
    launch = functools.partial(runtime.launch, min_capability=MIN_CAPABILITY)

    def floats(columns: int) -> Any:
        return jax.ShapeDtypeStruct((*rows, columns), jnp.float32) if columns else None

    scoring: dict[str, Any] = {
        "programs": rows[0] * spec.tiling.down * spec.tiling.across,
        "warps": plan.shape.warps,
        # A program of one product has nothing to load ahead.
        "stages": 1 if spec.holds_queries and spec.span == 1 else plan.shape.stages,
        "spec": spec,
    }
    if plan.finds_best:
        best = floats(spec.tiling.across)
        outputs = [best, best.update(dtype=jnp.int32)]
        scores, indices = launch(kernels.jax_topk_score_best, inputs, outputs, **scoring)
        return _best_of_spans(scores, indices, queries, spec, options)
    if spec.heads:
        inputs.append(queries.head_weights)
        (scores,) = launch(kernels.jax_topk_score_heads, inputs, [floats(count)], **scoring)
    else:
        tiles = plan.has_peaks * -(-count // plan.shape.width)
        maxima_count = plan.group and -(-(tiles * plan.shape.width or count) // plan.group)
        outputs = [floats(spec.stored_columns), floats(maxima_count), floats(tiles)]
        scores, maxima, peaks = launch(kernels.jax_topk_score_keys, inputs, outputs, **scoring)
    if not plan.group:
        return select_best(scores, options, **window_of(queries))

    size = plan.group
    if spec.has_peaks:
        groups = _best_groups_by_peaks(maxima, peaks, options)
    else:
        groups = best_groups(maxima, queries, size, options)
    tiling = dataclasses.replace(
        spec.tiling,
        height=tuned.members,
        width=MIN_SIDE,
        down=math.prod(rows),
        across=-(-k * size // tuned.members),
        band=math.prod(rows),  # Groups ascend, so the queries then share keys in the L2 cache.
    )
    (members,) = launch(
        kernels.jax_topk_score_members,
        [*inputs, groups, scores],
        [floats(k * size)],
        programs=tiling.down * tiling.across,
        warps=4,
        stages=tuned.member_stages,
        spec=kernels.MembersSpec(spec, tiling, k),
    )
    return best_members(members, groups, queries, size, options)


def _padding(search: Search) -> int:
    """The zeros that align the vectors, where a copy pays."""
    size, tuned = search.keys.bytes_each(), tuning()
    loads_well = size <= (tuned.max_held_bytes if size % _WORD_BYTES else tuned.max_unaligned_bytes)
    counts = math.prod(search.queries.vectors.shape[1:3]), search.keys.vectors.shape[1]
    if loads_well or min(counts) < tuned.min_vectors_to_pad:
        return 0
    return -size % _VECTOR_BYTES // search.keys.vectors.dtype.itemsize


def _padded(search: Search, zeros: int) -> Search:
    def pad(part: Any) -> Any:
        widths = [(0, 0)] * (part.vectors.ndim - 1) + [(0, zeros)]
        return part._replace(vectors=jnp.pad(part.vectors, widths))

    return Search(*map(pad, search))


def _search_in_chunks(search: Search, options: Options) -> Selection:
    zeros = _padding(search)
    seen = jax.eval_shape(functools.partial(_padded, zeros=zeros), search)  # By the kernels.

    def size(stack: int, chunk: chunks.Chunk) -> int:
        shape, group, stores_scores, has_peaks, finds_best = _plan(seen, stack, chunk, options)
        words = stores_scores * (chunk.keys + (shape.width if group else _VECTOR_WORDS))
        words += finds_best and 2 * (chunk.keys // shape.width)
        words += math.prod(seen.queries.vectors.shape[2:]) if zeros else _head_lanes(search)
        words += group and chunk.keys // group + options.k * group
        words += has_peaks and 2 * (chunk.keys // shape.width) + options.k * shape.width // group
        return stack * (4 * chunk.queries * words + (zeros and chunk.keys * seen.keys.bytes_each()))

    def select_padded(own: Search, chunk: chunks.Chunk, options: Options) -> Selection:
        own = _padded(chunks.with_own_keys(own, chunk), zeros)
        return _select_chunk(own, chunks.Chunk(chunk.queries, chunk.keys), options)

    def select_in_place(own: Search, chunk: chunks.Chunk, options: Options) -> Selection:
        queries = own.queries._replace(vectors=search.queries.vectors)
        return _select_chunk(own._replace(queries=queries), chunk, options)

    chunk = chunks.choose_chunk(search, options.k, size, copies_keys=zeros > 0)
    select = select_padded if zeros else select_in_place
    return chunks.in_chunks(search, options, chunk, select)


def search_in_triton(search: Search, options: Options) -> Selection:
    return chunks.with_shared_keys_pooled(lambda own: _search_in_chunks(own, options), search)
