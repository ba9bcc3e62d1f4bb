"""A tangent that is an error only if it is used, so `stop_gradient` may follow the call."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_topk._core.rowwise import mapped_first

# It takes the result, whose type it has, and then the operands' tangents.
_refused_p = Primitive("jax_topk_no_derivative")


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


def _transpose(cotangent: Any, *operands: Any, message: str) -> list[None]:
    return [None] * len(operands) if isinstance(cotangent, ad.Zero) else _refuse(message=message)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], message: str) -> Any:
    return _refused_p.bind(*mapped_first(operands, axes), message=message), 0


_refused_p.def_impl(_refuse)
_refused_p.def_abstract_eval(lambda result, *_, message: result)
mlir.register_lowering(_refused_p, _refuse)
ad.primitive_jvps[_refused_p] = _refuse
ad.primitive_transposes[_refused_p] = _transpose
batching.primitive_batchers[_refused_p] = _batch


def refused_tangent(result: jax.Array, tangents: Sequence[Any], message: str) -> Any:
    # Integers may carry a float's bits, and would silently give it a derivative of zero.
    if not jnp.issubdtype(result.dtype, jnp.floating):
        _refuse(message=message)
    moving = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    return _refused_p.bind(result, *moving, message=message)
