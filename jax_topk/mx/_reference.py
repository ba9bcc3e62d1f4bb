"""Quantising in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.bits import has_infinity, magnitude_bits
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import BLOCK, Format, block_count, element_type, scale_byte_offset


def _in_blocks(x: jax.Array) -> jax.Array:
    *rows, n = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(rows) + [(0, -n % BLOCK)])
    return padded.reshape(*rows, block_count(n), BLOCK)


def _out_of_blocks(blocks: jax.Array, n: int) -> jax.Array:
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * BLOCK)[..., :n]


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds to `dtype`. Whatever is too large, infinities too, becomes its largest value."""
    top = min(float(jnp.finfo(dtype).max), float(jnp.finfo(x.dtype).max))
    return jnp.clip(x, -top, top).astype(dtype)


def quantize(x: jax.Array, format: Format) -> MXArray:
    blocks = _in_blocks(x.astype(jnp.float32))
    if x.dtype == jnp.float32:
        # A CPU reduces floats sooner than bits. A maximum may lose a NaN, but a sum cannot.
        spoilt = (blocks - blocks).sum(-1, keepdims=True)
        largest = magnitude_bits(abs(blocks).max(-1, keepdims=True) + spoilt)
    else:
        largest = magnitude_bits(blocks).max(-1, keepdims=True)
    is_finite = largest < 0x7F800000
    byte = jnp.maximum((largest + scale_byte_offset(format)) >> 23, 0)
    scaled = jnp.where(is_finite, blocks * _power_of_two(127 - byte), 0)
    data = saturate(_out_of_blocks(scaled, x.shape[-1]), element_type(format))
    return MXArray(data, jnp.where(is_finite, byte, 255).astype(jnp.uint8)[..., 0])


def decode(array: MXArray, dtype: Any = jnp.float32) -> jax.Array:
    """The values, which may overflow."""
    byte = lax.bitcast_convert_type(array.scales, jnp.uint8).astype(jnp.int32)[..., None]
    # In two steps, since 2^-127 is subnormal and a CPU would take it for zero.
    first = jnp.where(byte == 255, jnp.nan, _power_of_two(byte // 2 - 63)).astype(dtype)
    second = _power_of_two(byte - byte // 2 - 64).astype(dtype)
    return _out_of_blocks(_in_blocks(array.data.astype(dtype)) * first * second, array.shape[-1])


def dequantize(array: MXArray, dtype: Any) -> jax.Array:
    values = decode(array, dtype if dtype == jnp.float64 else jnp.float32)
    if not has_infinity(array.data.dtype):
        return saturate(values, dtype)
    is_infinite = jnp.isinf(array.data.astype(jnp.float32))
    return jnp.where(is_infinite, values.astype(dtype), saturate(values, dtype))
