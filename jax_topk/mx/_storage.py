"""How arrays of each float type reach a Triton kernel. Types under 16 bits go as bytes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core import triton
from jax_topk._core.arguments import WIDE_TYPES
from jax_topk._core.bits import has_infinity
from jax_topk.mx._array import MXArray, from_bytes, to_bytes
from jax_topk.mx._format import ELEMENT_TYPES, Format, block_count, element_type, scale_byte_offset

PLAIN_TYPES = (*WIDE_TYPES, ELEMENT_TYPES["e4m3"], ELEMENT_TYPES["e5m2"])


@dataclasses.dataclass(frozen=True)
class Storage:
    """A row-major matrix, as a kernel needs to know it when it is compiled."""

    columns: int
    dtype: str
    bits: int
    mantissa_bits: int
    exponent_bias: int
    largest: float
    has_infinity: bool
    nan_code: int
    has_scales: bool
    scale_byte_offset: int
    uses_float8_instructions: bool


def storage(columns: int, stored: Any, *, has_scales: bool = False) -> Storage:
    """`stored` is a dtype, or the Format to write."""
    is_format = isinstance(stored, Format)
    dtype = element_type(stored) if is_format else jnp.dtype(stored)
    info = jnp.finfo(dtype)
    return Storage(
        columns=columns,
        dtype=dtype.name,
        bits=info.bits,
        mantissa_bits=info.nmant,
        exponent_bias=1 - info.minexp,
        largest=float(info.max),
        has_infinity=has_infinity(dtype),
        nan_code=int(np.array(np.nan).astype(dtype).view(f"u{dtype.itemsize}")),
        has_scales=has_scales or is_format,
        scale_byte_offset=scale_byte_offset(stored) if is_format else 0,
        uses_float8_instructions=info.bits == 8 and triton.has_float8_instructions(),
    )


def storage_of(x: jax.Array | MXArray) -> Storage:
    is_mx = isinstance(x, MXArray)
    return storage(x.shape[-1], jax.tree.leaves(x)[0].dtype, has_scales=is_mx)


def to_buffers(x: jax.Array | MXArray) -> tuple[jax.Array, jax.Array | None]:
    """The elements and the scales."""
    if isinstance(x, MXArray):
        return to_bytes(x.data), to_bytes(x.scales)
    return (x if x.dtype in WIDE_TYPES else to_bytes(x)), None


def buffer_shapes(rows: tuple[int, ...], stored: Storage) -> list[jax.ShapeDtypeStruct | None]:
    columns = stored.columns // 2 if stored.bits == 4 else stored.columns
    scales = jax.ShapeDtypeStruct((*rows, block_count(stored.columns)), jnp.uint8)
    return [
        jax.ShapeDtypeStruct((*rows, columns), stored.dtype if stored.bits > 8 else jnp.uint8),
        scales if stored.has_scales else None,
    ]


def from_buffers(elements: jax.Array, scales: jax.Array | None, stored: Storage) -> Any:
    data = elements if stored.bits > 8 else from_bytes(elements, jnp.dtype(stored.dtype))
    return data if scales is None else MXArray(data, scales)
