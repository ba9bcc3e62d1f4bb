"""A tangent that is an error only if it is used, so `stop_gradient` may follow the call."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_topk._core.primitive import Rule, define_primitive, mapped_first


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


def _transpose(cotangents: Sequence[Any], *operands: Any, message: str) -> list[None]:
    is_zero = isinstance(cotangents[0], ad.Zero)
    return [None] * len(operands) if is_zero else _refuse(message=message)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], message: str) -> Any:
    return _refused_p.bind(*mapped_first(operands, axes), message=message), [0]


# It takes the result, whose type it has, and then the operands' tangents.
_refused_p = define_primitive(
    "jax_topk_no_derivative",
    lambda result, *_, message: [result],
    _refuse,
    run=_refuse,
    batch=_batch,
    jvp=_refuse,
    transpose=_transpose,
)


def no_derivative(message: str) -> Rule:
    """An operation's `jvp`."""

    def jvp(bind: Rule, operands: Any, tangents: Any, options: Any) -> Any:
        def refused(result: jax.Array) -> jax.Array:
            # Integers may carry a float's bits, and would silently give it a derivative of zero.
            if not jnp.issubdtype(result.dtype, jnp.floating):
                _refuse(message=message)
            return _refused_p.bind(result, *jax.tree.leaves(tangents), message=message)[0]

        results = bind(operands, options)
        return results, jax.tree.map(refused, results)

    return jvp
