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
from jax_topk._moe.matmul.problem import MIN_CAPABILITY
from jax_topk._moe.matmul.triton_launch import MIN_SIDE, Shape, choose_shape, matrix_of, tiling_of
from jax_topk._search import chunks
from jax_topk._search import triton_kernels as kernels
from jax_topk._search.problem import Options, Queries, Search, Selection, window_of
from jax_topk._search.tuning import tuning
from jax_topk._select.gather import take_or
from jax_topk._select.top_k.primitive import select_rows

_THREADS_IN_A_ROW = 4  # Of a tile on the tensor cores. Each holds whole groups.
_select = functools.partial(select_rows, largest=True, implementation=None)


class Plan(NamedTuple):
    shape: Shape
    group: int  # 0: top_k ranks all the scores.
    stores_scores: bool  # Or else the best groups are scored again.


def _head_lanes(search: Search) -> int:
    return ceil_power_of_two(search.queries.vectors.shape[2])


def _choose_shape(search: Search, stack: int, chunk: chunks.Chunk, options: Options) -> Shape:
    tuned, dtype, lanes = tuning(), search.product_type(), _head_lanes(search)
    depth = max(ceil_power_of_two(search.keys.vectors.shape[2]), MIN_SIDE)
    rows, vector_bytes = chunk.queries * lanes, depth * dtype.itemsize
    if vector_bytes > tuned.max_held_bytes:
        converts = search.queries.vectors.dtype != search.keys.vectors.dtype
        shape = choose_shape(rows, chunk.keys, stack, dtype, options.precision, converts=converts)
        return shape._replace(height=max(shape.height, lanes))
    held = tuned.held if search.queries.head_weights is None else tuned.held_heads
    held = held if rows >= tuned.min_busy_rows else tuned.held_few
    height = max(min(ceil_power_of_two(rows), held.queries), lanes, MIN_SIDE)
    stages = (shared_bytes() // vector_bytes - height) // held.keys - 1
    return Shape(height, held.keys, depth, held.warps, max(1, min(stages, held.stages)))


def _plan(search: Search, stack: int, chunk: chunks.Chunk, options: Options) -> Plan:
    """Takes the way that moves the fewest bytes. Every way gives the same bits."""
    tuned, shape = tuning(), _choose_shape(search, stack, chunk, options)
    keys, k, n = search.keys.vectors, options.k, chunk.keys
    plans = [Plan(shape, 0, True)]
    is_large = stack * chunk.queries * n >= tuned.min_scores_for_groups
    most = min(shape.width // _THREADS_IN_A_ROW, n // (k * tuned.min_keys_per_member))
    if is_large and search.queries.head_weights is None:
        groups = [1 << i for i in range(most.bit_length()) if 1 << i >= tuned.min_group]
        plans += [Plan(shape, group, stores) for group in groups for stores in (False, True)]

    def traffic(plan: Plan) -> int:
        if not plan.group:
            return 8 * n
        scoring = 4 * n if plan.stores_scores else k * plan.group * keys.shape[2] * keys.itemsize
        return scoring + 8 * (n // plan.group + k * plan.group)

    return min(plans, key=traffic)


def _spec(
    search: Search, has_first: bool, count: int, plan: Plan, options: Options
) -> kernels.Spec:
    (queries, keys), tuned, shape = search, tuning(), plan.shape
    stack, query_count, heads, depth = queries.vectors.shape
    dtype, holds_queries = search.product_type(), depth <= shape.depth
    down, tiles = -(-query_count * _head_lanes(search) // shape.height), -(-count // shape.width)
    span = (
        min(max(stack * down * tiles // tuned.programs, 1), tuned.max_span) if holds_queries else 1
    )
    band = max(tuned.band_bytes // (shape.height * depth * dtype.itemsize), 1)
    tiling = tiling_of(shape, down, count, dtype, options.precision)
    return kernels.Spec(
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
        has_first=has_first,
        has_windows=queries.begin is not None,
        group=plan.group,
        stored_columns=plan.stores_scores * (tiles * shape.width if plan.group else count),
    )


def _window_of_members(queries: Queries, groups: jax.Array, size: int) -> dict[str, Any]:
    """The groups ascend, so only the first and the last can reach outside a window."""
    if queries.begin is None or queries.end is None:
        return {}
    begin, end, firsts = queries.begin[..., None], queries.end[..., None], groups * size
    inside = jnp.clip(end - firsts, 0, size) - jnp.clip(begin - firsts, 0, size)
    return {
        "starts": jnp.maximum(begin - firsts, 0)[..., 0],
        "lengths": jnp.where(groups < 0, 0, inside).sum(-1, dtype=jnp.int32),
    }


def _select_chunk(
    search: Search, first: jax.Array | None, count: int, options: Options
) -> Selection:
    (queries, keys), k, rows = search, options.k, search.queries.vectors.shape[:2]
    plan = _plan(search, rows[0], chunks.Chunk(rows[1], count), options)
    spec, tuned = _spec(search, first is not None, count, plan, options), tuning()
    inputs = [queries.vectors, *keys, queries.begin, queries.end, first]
    launch = functools.partial(runtime.launch, min_capability=MIN_CAPABILITY)

    def floats(columns: int) -> Any:
        return jax.ShapeDtypeStruct((*rows, columns), jnp.float32) if columns else None

    scoring: dict[str, Any] = {
        "programs": rows[0] * spec.tiling.down * spec.tiling.across,
        "warps": plan.shape.warps,
        "stages": plan.shape.stages,
        "spec": spec,
    }
    if spec.heads:
        inputs.append(queries.head_weights)
        (scores,) = launch(kernels.jax_topk_score_heads, inputs, [floats(count)], **scoring)
    else:
        outputs = [floats(spec.stored_columns), floats(plan.group and -(-count // plan.group))]
        scores, maxima = launch(kernels.jax_topk_score_keys, inputs, outputs, **scoring)
    if not plan.group:
        return _select(scores, k, is_sorted=options.is_sorted, **window_of(queries))

    size = plan.group
    if queries.begin is not None and queries.end is not None:
        end = jnp.where(queries.begin < queries.end, (queries.end - 1) // size + 1, 0)
        queries = queries._replace(begin=queries.begin // size, end=end)
    groups = _select(maxima, k, is_sorted=False, **window_of(queries))[1]
    tiling = dataclasses.replace(
        spec.tiling,
        height=tuned.members,
        width=MIN_SIDE,
        down=-(-k * size // tuned.members),
        across=1,
    )
    (members,) = launch(
        kernels.jax_topk_score_members,
        [*inputs, groups, scores],
        [floats(k * size)],
        programs=math.prod(rows) * tiling.down,
        warps=4,
        stages=tuned.member_stages,
        spec=kernels.MembersSpec(spec, tiling, k),
    )
    window = _window_of_members(search.queries, groups, size)
    scores, places = _select(members, k, is_sorted=options.is_sorted, **window)
    return scores, jnp.where(
        places < 0, -1, take_or(groups, places // size, 0) * size + places % size
    )


def search_in_triton(search: Search, options: Options) -> Selection:
    def size(stack: int, chunk: chunks.Chunk) -> int:
        shape, group, stores_scores = _plan(search, stack, chunk, options)
        words = stores_scores * (chunk.keys + shape.width) + math.prod(
            search.queries.vectors.shape[2:]
        )
        words += group and chunk.keys // group + options.k * group
        return 4 * stack * chunk.queries * words

    def run(search: Search) -> Selection:
        chunk = chunks.choose_chunk(search, options.k, size)
        return chunks.in_chunks(search, options, chunk, _select_chunk)

    return chunks.with_shared_keys_pooled(run, search)
