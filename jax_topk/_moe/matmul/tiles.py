"""Cuts the groups into tiles of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._moe.slots import count_below


class Tiles(NamedTuple):
    """In order. The rows that no group has come next, as group E, and then tiles of no rows."""

    group: jax.Array
    first: jax.Array
    rows: jax.Array


def group_bounds(sizes: jax.Array, rows: int) -> jax.Array:
    """`[E + 1]`: where each group begins, and where the last one ends."""
    # These sums pass `rows` before they can wrap round.
    ends = jnp.cumsum(jnp.clip(sizes, 0, rows).astype(jnp.uint32), dtype=jnp.uint32)
    return jnp.pad(lax.cummax(jnp.minimum(ends, rows).astype(jnp.int32)), (1, 0))


def max_tiles(groups: int, rows: int, height: int) -> int:
    return jax.core.min_dim(rows, (rows - 1) // height + 1 + groups)


def list_tiles(sizes: jax.Array, rows: int, height: int) -> Tiles:
    bounds = jnp.pad(group_bounds(sizes, rows), (0, 1), constant_values=rows)
    counts = -((bounds[:-1] - bounds[1:]) // height)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    tiles = lax.iota(jnp.int32, max_tiles(len(sizes), rows, height))
    group = count_below(ends[:-1], tiles + 1, unroll=True)
    down = tiles - (ends - counts)[group]
    first = jnp.where(down < counts[group], bounds[group] + down * height, rows)
    return Tiles(group, first, jnp.minimum(bounds[group + 1] - first, height))
