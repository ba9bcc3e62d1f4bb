"""One primitive for both directions: to a Format, or from an MXArray to a dtype."""

from typing import Any, NamedTuple

import jax

from jax_topk._core.stacked import StackedPrimitive
from jax_topk._core.triton import use_triton
from jax_topk.mx import _reference
from jax_topk.mx._array import MXArray
from jax_topk.mx._storage import PLAIN_TYPES


class Conversion(NamedTuple):
    to: Any  # A Format for a plain array, and a dtype for an MXArray.
    implementation: str | None


def _convert_in_xla(x: jax.Array | MXArray, conversion: Conversion) -> Any:
    if isinstance(x, MXArray):
        return _reference.dequantize(x, conversion.to)
    return _reference.quantize(x, conversion.to)


def _lower(x: jax.Array | MXArray, conversion: Conversion, platform: str | None) -> Any:
    to, implementation = conversion
    plain = to if isinstance(x, MXArray) else x.dtype
    unsuitable = None if plain in PLAIN_TYPES else f"no kernel takes {plain}"
    if not use_triton(implementation, platform, x, unsuitable):
        return convert_p.reference(x, conversion)
    from jax_topk.mx._triton import convert

    return convert(x, to)


convert_p = StackedPrimitive(
    "jax_topk_mx_convert",
    _convert_in_xla,
    _lower,
    no_derivative="mx.quantize and mx.dequantize have no derivative; put jax.lax.stop_gradient "
    "on the argument, or define the one you want with jax.custom_vjp",
)
