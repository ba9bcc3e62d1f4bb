"""Element types, and the rules for choosing a block's scale."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jax_topk._core.arguments import one_of

BLOCK = 32
ELEMENT_TYPES = {
    "e4m3": jnp.dtype(jnp.float8_e4m3fn),
    "e5m2": jnp.dtype(jnp.float8_e5m2),
    "e2m1": jnp.dtype(jnp.float4_e2m1fn),
}


@dataclasses.dataclass(frozen=True)
class Format:
    """How to quantise.

    >>> mx.quantize(jnp.array([957.0]), mx.Format("e4m3", rounding="floor")).data
    Array([448], dtype=float8_e4m3fn)

    Args:
        element: "e4m3", "e5m2" or "e2m1".
        rounding: "ceil" takes the smallest scale at which nothing saturates. "floor" is the OCP
            rule, which looks at exponents alone and may saturate a block's largest entries.
    """

    element: Literal["e4m3", "e5m2", "e2m1"]
    rounding: Literal["ceil", "floor"] = "ceil"

    def __post_init__(self) -> None:
        one_of("element", self.element, ELEMENT_TYPES)
        one_of("rounding", self.rounding, ("ceil", "floor"))


def element_type(format: Format) -> np.dtype:
    return ELEMENT_TYPES[format.element]


def block_count(n: int) -> int:
    return -(-n // BLOCK)


def scale_byte_offset(format: Format) -> int:
    """Added to the float32 bits of a block's largest magnitude, it leaves the scale's byte in the
    exponent field: for "ceil", a mantissa above the element type's largest carries into it."""
    top = int(np.float32(jnp.finfo(element_type(format)).max).view(np.int32))
    carry = 0x7FFFFF - (top & 0x7FFFFF) if format.rounding == "ceil" else 0
    return carry - (((top >> 23) - 127) << 23)


def check_width(name: str, n: int, dtype: np.dtype) -> None:
    if dtype == ELEMENT_TYPES["e2m1"] and n % 2:
        raise ValueError(f"{name} has {n} columns, but e2m1 needs an even number")
