"""An argmin by several keys in one pass, which XLA fuses with whatever makes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Arrays = Sequence[jax.Array]


def places_along(x: jax.Array, axis: int) -> jax.Array:
    """Each entry's int32 place on an axis, in an array that is shaped and placed like `x`."""
    places = jnp.arange(x.shape[axis], dtype=jnp.int32)
    others = [i for i in range(x.ndim) if i != axis % x.ndim]
    return jnp.zeros_like(x, jnp.int32) + jnp.expand_dims(places, others)


def first_least(arrays: Arrays, axis: int, deciding: int) -> Arrays:
    """The entries of integer `arrays` where the first `deciding` are lexicographically least.

    The last of those must differ along `axis`.
    """

    def lesser(a: Arrays, b: Arrays) -> Arrays:
        is_less = a[deciding - 1] < b[deciding - 1]
        for i in reversed(range(deciding - 1)):
            is_less = (a[i] < b[i]) | ((a[i] == b[i]) & is_less)
        return tuple(lax.select(is_less, *pair) for pair in zip(a, b, strict=True))

    greatest = tuple(np.array(jnp.iinfo(x.dtype).max, x.dtype) for x in arrays)
    return lax.reduce(tuple(arrays), greatest, lesser, (axis % arrays[0].ndim,))
