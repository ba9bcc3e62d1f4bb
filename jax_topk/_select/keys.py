"""The map from a value to an unsigned key; the smaller key is the better. The twin of keys.h."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.arguments import one_of
from jax_topk._core.bits import bit_width, has_infinity, to_bits

NATIVE_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
NATIVE_TYPES = (*NATIVE_FLOATS, jnp.dtype("int32"), jnp.dtype("uint32"))


def is_largest(mode: str) -> bool:
    one_of("mode", mode, ("largest", "smallest"))
    return mode == "largest"


def as_native_floats(values: jax.Array) -> jax.Array:
    """Floats of up to 32 bits, in a type that kernels read, and in the same order."""
    if values.dtype in NATIVE_FLOATS:
        return values
    # The keys carry over which end a NaN ranks at, which converting may not.
    is_high = to_keys(values, True) < to_keys(jnp.ones((), values.dtype), True)
    return jnp.where(
        jnp.isnan(values),
        jnp.where(is_high, np.float32("nan"), -np.float32("nan")),
        values.astype(jnp.float32),
    )


def to_keys(values: jax.Array, largest: bool) -> jax.Array:
    dtype, bits = values.dtype, to_bits(values)
    sign = bits.dtype.type(1 << (bit_width(dtype) - 1))
    ones = sign | (sign - 1)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        rising = bits ^ sign
    elif not jnp.issubdtype(dtype, jnp.floating) or float(jnp.finfo(dtype).min) > 0:
        rising = bits
    elif dtype.name.endswith("fnuz"):  # Its one NaN has the bits of -0, and ranks last.
        rising = jnp.where(bits == sign, 0, jnp.where(bits > sign, (bits ^ ones) + 1, bits | sign))
    else:
        rising = jnp.where(bits >= sign, bits ^ ones, bits | sign)
    return rising ^ ones if largest else rising


def from_keys(keys: jax.Array, dtype: Any, largest: bool) -> jax.Array:
    """The bits of the values behind `keys`, for a native or a 64-bit type."""
    sign = keys.dtype.type(1 << (bit_width(dtype) - 1))
    ones = sign | (sign - 1)
    rising = keys ^ ones if largest else keys
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(rising >= sign, rising ^ sign, rising ^ ones)
    return rising ^ sign if jnp.issubdtype(dtype, jnp.signedinteger) else rising


def worst_value(dtype: Any, largest: bool) -> np.ndarray:
    """What fills a slot that no entry does."""
    if dtype == jnp.bool_:
        return np.array(not largest)
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.array(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max, dtype)
    if has_infinity(dtype):
        return np.array(-np.inf if largest else np.inf, dtype)
    return np.array(jnp.finfo(dtype).min if largest else jnp.finfo(dtype).max, dtype)
