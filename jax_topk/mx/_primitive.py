"""One operation for both directions: to a Format, or from an MXArray to a dtype."""

from typing import Any, NamedTuple

import jax

from jax_topk._core.no_derivative import no_derivative
from jax_topk._core.operation import Operation
from jax_topk._core.stacked import stacked
from jax_topk._core.triton import triton_kernel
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


def _in_triton(x: jax.Array | MXArray, conversion: Conversion) -> Any:
    from jax_topk.mx._triton import convert

    return convert(x, conversion.to)


def _why_unsuitable(x: jax.Array | MXArray, conversion: Conversion) -> str | None:
    plain = conversion.to if isinstance(x, MXArray) else x.dtype
    return None if plain in PLAIN_TYPES else f"no kernel takes {plain}"


_REFUSAL = no_derivative(
    "mx.quantize and mx.dequantize have no derivative; put jax.lax.stop_gradient "
    "on the argument, or define the one you want with jax.custom_vjp"
)
convert_p = Operation(
    "jax_topk_mx_convert",
    stacked(_convert_in_xla, jvp=_REFUSAL),
    triton_kernel(_in_triton, _why_unsuitable),
)
