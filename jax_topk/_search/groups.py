"""Selects among scores by way of their groups' maxima.

A **group** is a run of adjacent keys, its members. The k best keys all lie in the k groups with the
best maxima, ties included, so only those groups' scores need to be read or made again.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.choice import inner_implementation
from jax_topk._search.problem import Options, Queries, Selection, window_of
from jax_topk._select.gather import take_or
from jax_topk._select.top_k.primitive import select_rows


def select_best(scores: jax.Array, options: Options, **window: Any) -> Selection:
    implementation = inner_implementation(options.implementation)
    return select_rows(
        scores,
        options.k,
        largest=True,
        is_sorted=options.is_sorted,
        implementation=implementation,
        **window,
    )


def best_places(maxima: jax.Array, options: Options, **window: Any) -> jax.Array:
    return select_best(maxima, options._replace(is_sorted=False), **window)[1]


def best_groups(maxima: jax.Array, queries: Queries, size: int, options: Options) -> jax.Array:
    """Ascending, of those that reach into the windows. Spare slots are -1."""
    if queries.begin is not None and queries.end is not None:
        end = jnp.where(queries.begin < queries.end, (queries.end - 1) // size + 1, 0)
        queries = queries._replace(begin=queries.begin // size, end=end)
    return best_places(maxima, options, **window_of(queries))


def members_at(groups: jax.Array, places: jax.Array, size: int) -> jax.Array:
    return jnp.where(places < 0, -1, take_or(groups, places // size, 0) * size + places % size)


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


def best_members(
    scores: jax.Array, groups: jax.Array, queries: Queries, size: int, options: Options
) -> Selection:
    """`scores` are the groups', side by side. Those past the last key must rank last."""
    window = _window_of_members(queries, groups, size)
    scores, places = select_best(scores, options, **window)
    return scores, members_at(groups, places, size)
