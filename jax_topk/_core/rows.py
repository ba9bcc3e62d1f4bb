"""Arrays of rows: batch axes, and then the row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def rows_like(aval: Any, width: int, dtype: Any) -> Any:
    """The type of a result with `width` entries for each row of `aval`."""
    return aval.update(shape=(*aval.shape[:-1], width), dtype=jnp.dtype(dtype), weak_type=False)


def columns_of(rows: jax.Array) -> jax.Array:
    """Each entry's place in its row, as int32 that broadcast against `rows`."""
    return lax.broadcast_to_rank(jnp.arange(rows.shape[-1], dtype=jnp.int32), rows.ndim)
