"""The public quantize and dequantize."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_topk._core import arguments
from jax_topk._core.triton import IMPLEMENTATIONS
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import Format, check_width, element_type
from jax_topk.mx._primitive import Conversion, convert_p

_E4M3 = Format("e4m3")
_convert = jax.jit(convert_p.__call__, static_argnums=1)


def quantize(x: ArrayLike, format: Format = _E4M3, *, implementation: str | None = None) -> MXArray:
    """Quantises blocks of 32 along the last axis. A last, short block is allowed.

    Elements round to nearest, ties to even. A block with a NaN or an infinity gets a NaN scale and
    zero elements.

    >>> mx.dequantize(mx.quantize(jnp.array([957.0, 1.1])))
    Array([960.   ,   1.125], dtype=float32)

    Args:
        x: Floats `[..., N]`.
        format: The element type, and the rule for the scales.
        implementation: "xla" or "triton". None picks the fastest.
    """
    x = arguments.float_array("x", x)
    arguments.axis_of("x", x, -1)
    if not isinstance(format, Format):
        raise TypeError(f"format must be an mx.Format, got {format!r}")
    check_width("x", x.shape[-1], element_type(format))
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    return _convert(x, Conversion(format, implementation))


def dequantize(
    a: MXArray, dtype: DTypeLike = jnp.float32, *, implementation: str | None = None
) -> jax.Array:
    """The values of `a`. Those too large for `dtype` become its largest, unless they are infinite.

    >>> mx.dequantize(mx.quantize(jnp.array([1e6])), jnp.float16).tolist()
    [65504.0]
    """
    if not isinstance(a, MXArray):
        raise TypeError(f"a must be an mx.MXArray, got {type(a).__name__}")
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    conversion = Conversion(arguments.float_type("dtype", dtype), implementation)
    return _convert(MXArray(a.data, a.scales), conversion)
