"""top_k_mask in plain XLA: it ranks the row, and compares every entry with the last winner."""

import jax
import jax.numpy as jnp

from jax_topk._core.rows import columns_of
from jax_topk._select.gather import take_or
from jax_topk._select.keys import to_keys
from jax_topk._select.top_k.primitive import select_rows
from jax_topk._select.windows import window_ends


def up_to_place(rows: jax.Array, ranking: jax.Array, count: jax.Array, largest: bool) -> jax.Array:
    """True for the first `count` of the indices `ranking`, which are best first."""
    keys = to_keys(rows, largest)
    last = take_or(ranking, count[..., None] - 1, -1)
    last_key = take_or(keys, last, keys.dtype.type(0))
    return (keys < last_key) | ((keys == last_key) & (columns_of(rows) <= last))


def top_k_mask_reference(
    rows: jax.Array,
    k: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    max_k: int,
    largest: bool,
    implementation: str | None,
) -> jax.Array:
    """No k exceeds `max_k`, once cut to the row. `implementation` is top_k's."""
    if max_k == 0:
        return jnp.zeros_like(rows, jnp.bool_)
    _, ranking = select_rows(
        rows, max_k, largest=largest, starts=starts, lengths=lengths, implementation=implementation
    )
    if starts is None and lengths is None:
        return up_to_place(rows, ranking, jnp.clip(k, 0, max_k), largest)
    begin, end = window_ends(rows.shape[-1], starts, lengths)
    is_inside = (columns_of(rows) >= begin[..., None]) & (columns_of(rows) < end[..., None])
    return is_inside & up_to_place(rows, ranking, jnp.clip(k, 0, end - begin), largest)
