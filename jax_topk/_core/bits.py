"""Values as unsigned integers. XLA may alter a NaN that it moves as a float, but never its bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def bit_width(dtype: Any) -> int:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.finfo(dtype).bits
    return 8 if dtype == jnp.bool_ else jnp.iinfo(dtype).bits


def has_infinity(dtype: Any) -> bool:
    return bool(np.isinf(float(np.array(np.inf).astype(dtype))))


def to_bits(values: jax.Array) -> jax.Array:
    """As uint32, or as uint64 for 64-bit types."""
    if values.dtype == jnp.bool_:
        return values.astype(jnp.uint32)
    width = bit_width(values.dtype)
    return lax.bitcast_convert_type(values, f"uint{width}").astype(f"uint{max(width, 32)}")


def from_bits(bits: jax.Array, dtype: Any) -> jax.Array:
    if dtype == jnp.bool_:
        return bits.astype(dtype)
    return lax.bitcast_convert_type(bits.astype(f"uint{bit_width(dtype)}"), dtype)


def magnitude_bits(values: jax.Array) -> jax.Array:
    """Of float32, as int32. They order as magnitudes do, with NaN above infinity."""
    return lax.bitcast_convert_type(values, jnp.int32) & 0x7FFFFFFF


def ceil_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
