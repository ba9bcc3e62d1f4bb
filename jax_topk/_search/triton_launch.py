"""Launches a search's kernels, and selects among their results. The operands are stacked."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core import triton as runtime
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.problem import MIN_CAPABILITY
from jax_topk._moe.matmul.triton_launch import MIN_SIDE
from jax_topk._search import chunks, hopper
from jax_topk._search import triton_kernels as kernels
from jax_topk._search.groups import best_groups, best_members, best_places, members_at, select_best
from jax_topk._search.problem import Options, Queries, Search, Selection, window_of
from jax_topk._search.triton_plan import Plan, choose_plan, spec_of_plan
from jax_topk._search.triton_shapes import choose_padding, head_lanes
from jax_topk._search.triton_tiles import Spec
from jax_topk._search.triton_unfused import search_unfused
from jax_topk._search.tuning import tuning
from jax_topk._select.gather import take_or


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


def _select_chunk(search: Search, chunk: chunks.Chunk, plan: Plan, options: Options) -> Selection:
    """The kernels find the chunk's vectors in place. The queries' other arrays are its own."""
    (queries, keys), k, count = search, options.k, chunk.keys
    rows = stack_size(search), chunk.queries
    if plan.is_unfused:
        return search_unfused(search, options)
    spec, tuned = spec_of_plan(search, chunk, plan, options), tuning()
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
    if plan.on_hopper:
        scores, maxima = hopper.score_keys(search, chunk, plan.group, plan.stores_scores)
    elif spec.heads:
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
        spec=kernels.MembersSpec(spec, tiling, k, plan.on_hopper),
    )
    return best_members(members, groups, queries, size, options)


def _padded(search: Search, zeros: int) -> Search:
    def pad(part: Any) -> Any:
        widths = [(0, 0)] * (part.vectors.ndim - 1) + [(0, zeros)]
        return part._replace(vectors=jnp.pad(part.vectors, widths))

    return Search(*map(pad, search))


def _search_in_chunks(search: Search, options: Options) -> Selection:
    zeros = choose_padding(search)
    seen = jax.eval_shape(functools.partial(_padded, zeros=zeros), search)  # By the kernels.

    def size(stack: int, chunk: chunks.Chunk) -> int:
        plan = choose_plan(seen, stack, chunk, options)
        if plan.is_unfused and not zeros:
            return 0  # The plan has found room for it.
        words = plan.words_per_query(chunk.keys, options.k)
        words += math.prod(seen.queries.vectors.shape[2:]) if zeros else head_lanes(search)
        return stack * (4 * chunk.queries * words + (zeros and chunk.keys * seen.keys.bytes_each()))

    def select_padded(own: Search, chunk: chunks.Chunk, options: Options) -> Selection:
        own = _padded(chunks.with_own_keys(own, chunk), zeros)
        return _select_chunk(own, chunks.Chunk(chunk.queries, chunk.keys), plan, options)

    def select_in_place(own: Search, chunk: chunks.Chunk, options: Options) -> Selection:
        queries = own.queries._replace(vectors=search.queries.vectors)
        return _select_chunk(own._replace(queries=queries), chunk, plan, options)

    chunk = chunks.choose_chunk(search, options.k, size, copies_keys=zeros > 0)
    # Of the whole search, since a padded copy of a chunk would pass for one.
    plan = choose_plan(seen, stack_size(search), chunk, options)
    select = select_padded if zeros else select_in_place
    return chunks.in_chunks(search, options, chunk, select)


def search_in_triton(search: Search, options: Options) -> Selection:
    """Unless the options name Triton, Hopper's CUDA kernel may score the keys."""
    return chunks.with_shared_keys_pooled(lambda own: _search_in_chunks(own, options), search)
