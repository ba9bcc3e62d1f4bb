"""max_over_ranks in plain XLA. It compares integers, since a CPU takes subnormals for zero."""

import jax
import jax.numpy as jnp

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._select.extreme import first_least, places_along
from jax_topk._select.gather import take_or
from jax_topk._select.keys import to_keys


def take_rank(x: jax.Array, ranks: jax.Array, axis: int) -> jax.Array:
    """Linear in `x`."""
    return take_or(jnp.moveaxis(x, axis, -1), ranks[..., None], jnp.zeros((), x.dtype))[..., 0]


def max_over_ranks_reference(x: jax.Array, axis: int, stacked: bool) -> list[jax.Array]:
    keys = to_keys(x, largest=True)
    if jnp.issubdtype(x.dtype, jnp.floating):
        if float(jnp.finfo(x.dtype).min) < 0:
            zero, negative_zero = to_keys(jnp.array([0.0, -0.0], x.dtype), largest=True)
            keys = jnp.where(keys == negative_zero, zero, keys)
        keys = jnp.where(jnp.isnan(x), 0, keys + 1)
    _, ranks, bits = first_least((keys, places_along(keys, axis), to_bits(x)), axis, deciding=2)
    values = from_bits(bits, x.dtype)
    if stacked:
        return [jnp.stack([values.astype(jnp.float32), ranks.astype(jnp.float32)], -1)]
    return [values, ranks]
