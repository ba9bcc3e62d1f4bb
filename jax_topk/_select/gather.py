"""Gathers along the last axis, where a negative index is padding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.rows import columns_of
from jax_topk._select.keys import from_keys, worst_value


def take_or(rows: jax.Array, indices: jax.Array, padding: jax.typing.ArrayLike) -> jax.Array:
    """Linear in `rows`, if `padding` is zero."""
    batch = tuple(range(rows.ndim - 1))
    numbers = lax.GatherDimensionNumbers(
        offset_dims=(),
        collapsed_slice_dims=(len(batch),),
        start_index_map=(len(batch),),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    taken = lax.gather(rows, indices[..., None], numbers, (1,) * rows.ndim, mode="clip")
    return jnp.where(indices >= 0, taken, padding)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def take_exactly(rows: jax.Array, indices: jax.Array, largest: bool) -> jax.Array:
    """Keeps every bit of what it takes, and pads with the worst value."""
    padding = to_bits(jnp.asarray(worst_value(rows.dtype, largest)))
    return from_bits(take_or(to_bits(rows), indices, padding), rows.dtype)


@take_exactly.defjvp
def _take_exactly_jvp(
    largest: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, Any]:
    rows, indices = primals
    taken = take_exactly(rows, indices, largest)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return taken, np.zeros(taken.shape, jax.dtypes.float0)
    return taken, take_or(tangents[0], indices, np.zeros((), rows.dtype))


def values_of_keys(keys: jax.Array, indices: jax.Array, dtype: Any, largest: bool) -> jax.Array:
    """What `take_exactly` would give, with no gather. For the types that `from_keys` takes."""
    padding = to_bits(jnp.asarray(worst_value(dtype, largest)))
    return from_bits(jnp.where(indices < 0, padding, from_keys(keys, dtype, largest)), dtype)


def pad_to(
    values: jax.Array, indices: jax.Array, k: int, largest: bool
) -> tuple[jax.Array, jax.Array]:
    """Adds padding slots until there are `k`."""
    width = indices.shape[-1]
    if k == width:
        return values, indices
    widths = [(0, 0)] * (indices.ndim - 1) + [(0, k - width)]
    indices = jnp.pad(indices, widths, constant_values=-1)
    # A gather, since XLA's own padding of 16-bit floats quietens signalling NaNs on a CPU.
    values = values if width else jnp.pad(values, widths)
    return take_exactly(values, jnp.where(indices < 0, -1, columns_of(indices)), largest), indices
