"""Results in a small float type with one scale for the whole array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_topk._core import arguments
from jax_topk._core.bits import bit_width, from_bits, magnitude_bits, to_bits
from jax_topk.mx._reference import saturate


@dataclasses.dataclass(frozen=True)
class Flexpoint:
    """An `out_type` that stores `y * (1 / scale)` as `dtype`, and gives a `FlexArray`.

    >>> result = reduce_grouped(jnp.array([[896.0, 2.0]]), out_type=Flexpoint("float8_e4m3fn", 1.0))
    >>> result.data, result.actual_scale
    (Array([[448, 2]], dtype=float8_e4m3fn), Array(2., dtype=float32))

    Args:
        dtype: A float type of 32 bits or fewer. Finite values too large for it saturate.
        scale: A scalar, traced or not.
        saturate_inf: Whether infinities saturate too. If not, they stay infinite, or become NaN in
            a type with no infinity.
        checksum: Whether to sum the stored bits.
    """

    dtype: DTypeLike
    scale: ArrayLike
    saturate_inf: bool = False
    checksum: bool = False

    def __post_init__(self) -> None:
        if bit_width(arguments.float_type("dtype", self.dtype)) > 32:
            raise TypeError(f"dtype must have 32 bits or fewer, got {self.dtype!r}")
        arguments.float32_scalar("scale", self.scale)
        arguments.static_bool("saturate_inf", self.saturate_inf)
        arguments.static_bool("checksum", self.checksum)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlexArray:
    """What a `Flexpoint` gives. It is a pytree.

    >>> reduce_grouped(jnp.ones((1, 2)), out_type=Flexpoint("float16", 0.5, checksum=True)).checksum
    Array(32768, dtype=uint32)

    Attributes:
        data: The stored elements; `data * scale` is the result.
        scale: The scale that was given, as float32.
        actual_scale: The scale that would just have fitted, `max|y| / finfo(dtype).max + 1e-30`,
            or infinity if `y` holds a NaN or an infinity.
        checksum: The wrapping uint32 sum of the stored elements' bits, or None.
    """

    data: jax.Array
    scale: jax.Array
    actual_scale: jax.Array
    checksum: jax.Array | None


@dataclasses.dataclass(frozen=True)
class FlexFormat:
    """The static part of a Flexpoint."""

    dtype: Any
    saturate_inf: bool
    checksum: bool


def encode(y: jax.Array, scale: jax.Array, format: FlexFormat) -> tuple[jax.Array, jax.Array]:
    """The elements, and an int32 summary: the bits of `max|y|`, and the checksum."""
    scaled = y * (1 / scale)
    data = saturate(scaled, format.dtype)
    if not format.saturate_inf:
        data = jnp.where(jnp.isinf(y), scaled.astype(format.dtype), data)
    nan = to_bits(jnp.asarray(np.array(np.nan).astype(format.dtype)))
    codes = jnp.where(jnp.isnan(data.astype(jnp.float32)), nan, to_bits(data))
    largest = magnitude_bits(y).max(initial=0)
    checksum = codes.sum(dtype=jnp.uint32).astype(jnp.int32)
    return from_bits(codes, format.dtype), jnp.stack([largest, checksum])


def merge_summaries(summaries: jax.Array) -> jax.Array:
    """The summary of a whole result, from `[..., 2]` of its parts."""
    return jnp.stack([summaries[..., 0].max(), summaries[..., 1].sum(dtype=jnp.int32)])


def flex_array(
    data: jax.Array, summary: jax.Array, scale: jax.Array, format: FlexFormat
) -> FlexArray:
    largest = lax.bitcast_convert_type(summary[0], jnp.float32)
    # XLA divides by multiplying, and the reciprocal of float32's largest value is subnormal.
    fitted = lax.optimization_barrier(largest / 16) / (float(jnp.finfo(format.dtype).max) / 16)
    actual_scale = jnp.where(jnp.isfinite(largest), fitted + 1e-30, jnp.inf)
    checksum = summary[1].astype(jnp.uint32) if format.checksum else None
    return FlexArray(data, scale, actual_scale, checksum)
