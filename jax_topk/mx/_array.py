"""Quantised arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core.arguments import real_array
from jax_topk.mx._format import BLOCK, ELEMENT_TYPES, block_count, check_width


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """Elements and their blocks' scales. It is a pytree.

    >>> blocks, scales = jnp.array([0x72], "uint8"), jnp.array([128], "uint8")
    >>> mx.dequantize(mx.MXArray.from_packed(blocks, scales))
    Array([ 2., 12.], dtype=float32)

    Args:
        data: `[..., N]` of float8_e4m3fn, float8_e5m2 or float4_e2m1fn (N even).
        scales: `[..., ceil(N / 32)]` of float8_e8m0fnu, or the same bytes as uint8. Byte b means
            2^(b - 127), and 255 is NaN.
    """

    data: jax.Array
    scales: jax.Array

    def __init__(self, data: ArrayLike, scales: ArrayLike) -> None:
        data, scales = real_array("data", data), real_array("scales", scales)
        if data.dtype not in ELEMENT_TYPES.values():
            types = ", ".join(map(str, ELEMENT_TYPES.values()))
            raise TypeError(f"data must be one of {types}, got {data.dtype}")
        if scales.dtype not in (jnp.float8_e8m0fnu, jnp.uint8):
            raise TypeError(f"scales must be float8_e8m0fnu or uint8, got {scales.dtype}")
        if data.ndim == 0:
            raise ValueError("data must have at least one axis, got a scalar")
        wanted = (*data.shape[:-1], block_count(data.shape[-1]))
        if scales.shape != wanted:
            raise ValueError(
                f"data of shape {data.shape} needs scales of {wanted}, got {scales.shape}"
            )
        check_width("data", data.shape[-1], data.dtype)
        self.data = data
        self.scales = lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu)

    @classmethod
    def from_packed(cls, blocks: ArrayLike, scales: ArrayLike) -> "MXArray":
        """From an MXFP4 checkpoint's uint8 `[..., N / 2]` or `[..., N / 32, 16]`.

        The even column is in the low four bits of each byte.
        """
        blocks, scales = real_array("blocks", blocks), real_array("scales", scales)
        if blocks.dtype != jnp.uint8:
            raise TypeError(f"blocks must be uint8, got {blocks.dtype}")
        if scales.ndim and blocks.shape == (*scales.shape, BLOCK // 2):
            blocks = blocks.reshape(*scales.shape[:-1], scales.shape[-1] * BLOCK // 2)
        *rows, pairs = blocks.shape or (None,)
        if pairs is None or scales.shape != (*rows, block_count(2 * pairs)):
            raise ValueError(
                f"blocks of shape {blocks.shape} do not match scales of {scales.shape}"
            )
        return cls(from_bytes(blocks, ELEMENT_TYPES["e2m1"]), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def packed(self) -> jax.Array:
        """The elements as `from_packed` takes them: uint8 `[..., N / 2]`."""
        if self.data.dtype != ELEMENT_TYPES["e2m1"]:
            raise TypeError(f"only e2m1 data can be packed, got {self.data.dtype}")
        return to_bytes(self.data)

    def __repr__(self) -> str:
        return f"MXArray(data={self.data!r}, scales={self.scales!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], None]:
        names = ("data", "scales")
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "MXArray":
        array = object.__new__(cls)  # JAX also builds trees of things that are not arrays.
        array.data, array.scales = leaves
        return array


def to_bytes(array: jax.Array) -> jax.Array:
    """As uint8, with e2m1 two to a byte, which is how a GPU already stores it."""
    if array.dtype == ELEMENT_TYPES["e2m1"]:
        array = array.reshape(*array.shape[:-1], array.shape[-1] // 2, 2)
    return lax.bitcast_convert_type(array, jnp.uint8)


def from_bytes(stored: jax.Array, dtype: Any) -> jax.Array:
    array = lax.bitcast_convert_type(stored, dtype)
    if dtype == ELEMENT_TYPES["e2m1"]:
        return array.reshape(*stored.shape[:-1], 2 * stored.shape[-1])
    return array
