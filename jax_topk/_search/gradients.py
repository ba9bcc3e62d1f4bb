"""The derivatives of the winners' scores: through their keys alone, unless many keys win."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_topk._core.pullback import tangent_of
from jax_topk._moe.dispatch.reference import take_or_zero
from jax_topk._moe.matmul.problem import uses_tensor_cores
from jax_topk._moe.reduce import problem as reduction
from jax_topk._moe.reduce.primitive import BackwardOptions, backward_p, float_sum_p
from jax_topk._search import tuning
from jax_topk._search.primitive import search_p
from jax_topk._search.problem import Keys, Options, Queries, Search, Selection
from jax_topk._search.reference import scores_of


def _scores_of_own_keys(queries: Queries, own: Keys, is_filled: jax.Array, precision: Any) -> Any:
    """Each query has its k keys."""

    def one(query: Queries, keys: Keys, is_filled: jax.Array) -> jax.Array:
        search = Search(jax.tree.map(lambda x: x[None], query), keys)
        return scores_of(search, precision, is_filled[None, None])[0]

    return jnp.where(is_filled, jax.vmap(one)(queries, own, is_filled), 0)


def _add_to_keys(
    like: jax.Array, indices: jax.Array, weights: Any, rows: jax.Array, options: Options
) -> jax.Array:
    """Adds each weighted row to the keys that it names, as reduce_grouped's gradient does."""
    forward = reduction.Options(None, None, rows.dtype, options.implementation)
    backward = BackwardOptions(forward, reduction.Gradients(True, False, False))
    return backward_p((reduction.Operands(like[None], indices, weights), rows), backward).x[0]


def _pull_back_plain(search: Search, indices: jax.Array, dy: jax.Array, options: Options) -> Any:
    queries, keys = search.queries.vectors[:, 0], search.keys.vectors
    summing = reduction.Options(None, None, queries.dtype, options.implementation)
    dqueries = float_sum_p(reduction.Operands(keys[None], indices, dy), summing)
    return Queries(dqueries[:, None]), _add_to_keys(keys, indices, dy, queries, options)


def _pull_back_heads(search: Search, indices: jax.Array, dy: jax.Array, options: Options) -> Any:
    """The winners' products are made again, for a chunk of queries at a time."""
    queries, keys = Queries(*search.queries[:2]), search.keys.vectors
    (count, heads, depth), k = queries.vectors.shape, options.k
    fitting = max(tuning.ROOM_BYTES // (4 * k * (3 * depth + 3 * heads + 8)), 1)
    chunk = jax.core.min_dim(count, fitting)

    def pull_back(queries: Queries, indices: jax.Array, dy: jax.Array, like: jax.Array) -> Any:
        def scores(queries: Queries, own: jax.Array) -> jax.Array:
            return _scores_of_own_keys(queries, Keys(own), indices >= 0, options.precision)

        dqueries, drows = jax.vjp(scores, queries, take_or_zero(keys, indices))[1](dy)
        rows = drows.reshape(chunk * k, depth)
        return dqueries, _add_to_keys(like, indices.reshape(chunk * k, 1), None, rows, options)

    if chunk == count:
        return pull_back(queries, indices, dy, keys)

    def add_chunk(totals: Any, number: jax.Array) -> Any:
        first = jnp.minimum(number * chunk, count - chunk)
        own, own_indices, own_dy = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, first, chunk), (queries, indices, dy)
        )
        is_fresh = first + lax.iota(jnp.int32, chunk) >= number * chunk
        own_indices = jnp.where(is_fresh[:, None], own_indices, -1)
        dqueries, dkeys = pull_back(own, own_indices, own_dy, totals[1])
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return (jax.tree.map(put, totals[0], dqueries), totals[1] + dkeys), None

    # From the end, so that what the last chunk repeats is overwritten.
    zeros = jax.tree.map(jnp.zeros_like, (queries, keys.astype(jnp.float32)))
    numbers = lax.iota(jnp.int32, -(-count // chunk))
    dqueries, dkeys = lax.scan(add_chunk, zeros, numbers, reverse=True)[0]
    return dqueries, dkeys.astype(keys.dtype)


def _pull_back_winners(
    search: Search, indices: jax.Array, dy: jax.Array, options: Options
) -> Search:
    has_heads = search.queries.head_weights is not None
    pull_back = _pull_back_heads if has_heads else _pull_back_plain
    dqueries, dkeys = pull_back(search, indices, dy, options)
    if (dbias := search.keys.bias) is not None:
        dbias = _add_to_keys(dbias[:, None], indices, dy, jnp.ones_like(dy[:, :1]), options)[:, 0]
    return Search(dqueries, Keys(dkeys, dbias))


def _pull_back_all(search: Search, indices: jax.Array, dy: jax.Array, options: Options) -> Search:
    """Through every score, as plain JAX does.

    There a loser's zero times an infinity would be NaN. So what is not finite is set to zero, and
    the winners that it had a part in pass on NaN.
    """
    queries, keys = Queries(*search.queries[:2]), search.keys
    is_finite = jnp.isfinite(keys.vectors).all(1)[indices]
    for x in jax.tree.leaves(queries):
        is_finite &= jnp.isfinite(x).all(tuple(range(1, x.ndim)))[:, None]

    @jax.vmap
    def spread(values: jax.Array, places: jax.Array) -> jax.Array:
        zeros = jnp.zeros(keys.vectors.shape[0], values.dtype)
        return zeros.at[places].set(values, mode="drop", wrap_negative_indices=False)

    by_scores = spread(jnp.where(is_finite, dy, jnp.nan), indices)

    def scores(own: Search) -> jax.Array:
        found = scores_of(own, options.precision, by_scores[:, None] != 0)
        if queries.head_weights is None:
            return found
        sums = own.queries.vectors.sum((1, 2))[:, None] + own.keys.vectors.sum(1)[None]
        return found + 0 * sums.astype(found.dtype)  # A way around the relu, for NaN alone.

    finite = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), Search(queries, keys))
    return jax.vjp(scores, finite)[1](by_scores)[0]


def _are_many_winners(search: Search, options: Options) -> bool:
    """Whether products with all the keys fit, and are quicker than gathering the winners'."""
    (count, heads, depth), n = search.queries.vectors.shape, search.keys.vectors.shape[0]
    has_heads = search.queries.head_weights is not None
    is_fast = uses_tensor_cores(search.product_type(), options.precision)
    size = 4 * count * n * (1 + 3 * heads * has_heads)
    product = depth * (1 if is_fast else tuning.SLOW_MULTIPLICATION) + tuning.STORED_PRODUCT
    entry = tuning.GATHERED_ENTRY_FOR_HEADS if has_heads else tuning.GATHERED_ENTRY
    fits = isinstance(size, int) and size <= tuning.ROOM_BYTES
    return fits and n * heads * product <= options.k * depth * entry


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def find_best(search: Search, options: Options) -> Selection:
    return search_p(search, options)


def _find_best_jvp(options: Options, primals: tuple[Search], tangents: tuple[Search]) -> Any:
    scores, indices = find_best(primals[0], options)

    def again(search: Search, indices: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda x: take_or_zero(x, indices), search.keys)
        return _scores_of_own_keys(search.queries, own, indices >= 0, options.precision)

    def backward(search: Search, indices: jax.Array, dy: jax.Array, _: Any) -> Search:
        pull_back = _pull_back_all if _are_many_winners(search, options) else _pull_back_winners
        return pull_back(search, indices, dy, options)

    by_scores = tangent_of(scores, primals[0], indices, tangents[0], again, backward)
    return (scores, indices), (by_scores, SymbolicZero(jax.typeof(indices).to_tangent_aval()))


find_best.defjvp(_find_best_jvp, symbolic_zeros=True)
