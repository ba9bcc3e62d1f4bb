"""Cuts a search into chunks of queries and of keys, so that its scratch has a bound.

The operands are stacked. Every chunk has the whole stack, which could not be sliced for free.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.choice import inner_implementation
from jax_topk._core.placement import vary_together
from jax_topk._core.stacked import stack_size
from jax_topk._search import tuning
from jax_topk._search.problem import Options, Queries, Search, Selection
from jax_topk._select.merge import primitive as merge
from jax_topk._select.numbered import select_numbered


class Chunk(NamedTuple):
    queries: Any
    keys: int
    # Where it lies. None if it has them all.
    first_query: jax.Array | None = None
    first_key: jax.Array | None = None


# It gets the chunk's own queries, with the whole stack, and all the keys. The windows and the
# indices count from the chunk's first key.
SelectChunk = Callable[[Search, Chunk, Options], Selection]


def choose_chunk(
    search: Search,
    k: int,
    size: Callable[[int, Chunk], int],
    *,
    is_cpu: bool = False,
    copies_keys: bool = False,
) -> Chunk:
    """`size(stack, chunk)` is its scratch in bytes. With `copies_keys`, their chunks are copies."""
    stack, count = stack_size(search), search.queries.vectors.shape[1]
    stack = stack if isinstance(stack, int) else tuning.SYMBOLIC_STACK
    queries = count if isinstance(count, int) else tuning.SYMBOLIC_QUERIES
    keys, room = (
        search.keys.vectors.shape[1],
        tuning.CPU_ROOM_BYTES if is_cpu else tuning.ROOM_BYTES,
    )
    sharing = tuning.QUERIES_TO_SHARE_A_COPY if copies_keys else tuning.QUERIES_TO_SHARE_KEYS
    while (needed := size(stack, Chunk(queries, keys))) > room and max(queries, keys) > 1:
        are_keys_few, fewer = keys < 2 * tuning.MIN_KEYS_PER_WINNER * k, -(-queries // 2)
        # Where the keys' own copy takes the room, it would only be made again for every query.
        saves_room = size(stack, Chunk(fewer, keys)) <= 0.75 * needed
        are_many = queries > sharing or (queries > 1 and size(stack, Chunk(queries, 1)) > room / 2)
        if are_many or keys == 1 or (are_keys_few and saves_room):
            queries = fewer
        else:
            keys = -(-keys // 2)
    return Chunk(jax.core.min_dim(queries, count), keys)


def chunk_of_all_keys(search: Search, size: Callable[[int, Chunk], int]) -> Chunk | None:
    """If one fits, and reading the keys for each costs less than copying slices of them."""
    stack, count = stack_size(search), search.queries.vectors.shape[1]
    total: Any = stack * count
    if not isinstance(total, int):
        return None
    chunk = Chunk(count, search.keys.vectors.shape[1])
    fewest = min(-(-count // tuning.READS_FOR_A_COPY), tuning.QUERIES_TO_HIDE_A_READ)
    while size(stack, chunk) > tuning.ROOM_BYTES:
        if chunk.queries <= fewest:
            return None
        chunk = chunk._replace(queries=-(-chunk.queries // 2))
    return chunk


def _slice_chunk(x: jax.Array, first: Any, count: Any) -> jax.Array:
    """As bits and behind a barrier, or else a CPU converts the whole array ahead of the loop."""
    x, first = lax.optimization_barrier((x, first))
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.dynamic_slice_in_dim(bits, first, count, 1), x.dtype)


def with_own_keys(search: Search, chunk: Chunk) -> Search:
    if chunk.first_key is None:
        return search
    keys = jax.tree.map(lambda x: _slice_chunk(x, chunk.first_key, chunk.keys), search.keys)
    return search._replace(keys=keys)


def _no_winners(search: Search, k: int) -> Selection:
    shape = stack_size(search), search.queries.vectors.shape[1], k
    empty = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
    scores, indices, _ = vary_together(*empty, search.keys.vectors)
    return scores, indices


def _with_whole_stack(search: Search) -> Queries:
    stack = stack_size(search)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (stack, *x.shape[1:])), search.queries)


def _over_keys(
    search: Search, options: Options, chunk: Chunk, select: SelectChunk, skips: bool
) -> Selection:
    n, count, queries = search.keys.vectors.shape[1], chunk.keys, _with_whole_stack(search)
    if count == n:
        return select(search._replace(queries=queries), chunk, options)
    begin, end = queries.begin, queries.end
    if begin is None or end is None:
        begin = vary_together(jnp.zeros(queries.vectors.shape[:2], jnp.int32), queries.vectors)[0]
        end, skips = begin + n, False
    inner = inner_implementation(options.implementation)

    def add_chunk(number: jax.Array, best: Selection) -> Selection:
        # The last chunk starts early, and its window leaves out what was seen.
        fresh = number.astype(jnp.int32) * count
        first = jnp.minimum(fresh, n - count)
        own = queries._replace(
            begin=jnp.clip(begin - first, fresh - first, count),
            end=jnp.clip(end - first, fresh - first, count),
        )
        scores, indices = select(
            search._replace(queries=own),
            chunk._replace(first_key=first),
            options._replace(is_sorted=False),
        )
        both = [*best, scores, jnp.where(indices < 0, -1, indices + first)]
        return merge.merge_p(both, merge.Options(options.k, True, inner))

    low = jnp.where(begin < end, begin, n).min() // count if skips else 0
    high = ((jnp.where(begin < end, end, 0).max() if skips else n) - 1) // count + 1
    scores, indices = lax.fori_loop(low, high, add_chunk, _no_winners(search, options.k))
    if options.is_sorted:
        return scores, indices
    return select_numbered(
        scores, indices, options.k, largest=True, is_sorted=False, implementation=inner
    )


def in_chunks(
    search: Search, options: Options, chunk: Chunk, select: SelectChunk, *, skips: bool = False
) -> Selection:
    """`skips` leaves out chunks that no window reaches, for which a GPU would wait for the host."""
    stack, count, *vector = search.queries.vectors.shape
    if chunk.queries == count:
        return _over_keys(search, options, chunk, select, skips)
    # If the loop saw an axis of one head, a CPU would copy every query to another layout.
    flat = search.queries._replace(vectors=lax.collapse(search.queries.vectors, 2))

    def add_chunk(number: jax.Array, found: Selection) -> Any:
        # The last chunk starts early, and repeats some queries.
        first = jnp.minimum(number * chunk.queries, count - chunk.queries)
        own = jax.tree.map(lambda x: _slice_chunk(x, first, chunk.queries), flat)
        own = own._replace(vectors=own.vectors.reshape(stack, chunk.queries, *vector))
        placed = chunk._replace(first_query=first)
        best = _over_keys(search._replace(queries=own), options, placed, select, skips)
        return tuple(
            lax.dynamic_update_slice_in_dim(*both, first, 1)
            for both in zip(found, best, strict=True)
        )

    return lax.fori_loop(0, -(-count // chunk.queries), add_chunk, _no_winners(search, options.k))


def with_shared_keys_pooled(run: Callable[[Search], Selection], search: Search) -> Selection:
    """If the stack shares its keys, `run` gets all its queries in a stack of one."""
    if stack_size(search.keys) != 1:
        return run(search)
    stack, count = stack_size(search), search.queries.vectors.shape[1]
    queries = jax.tree.map(
        lambda x: x.reshape(1, stack * count, *x.shape[2:]), _with_whole_stack(search)
    )
    scores, indices = run(search._replace(queries=queries))
    shape = stack, count, scores.shape[-1]
    return scores.reshape(shape), indices.reshape(shape)
