"""JAX's exact and approximate top-k, as top_k."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._accelerate.takeover import Call
from jax_topk._core import arguments
from jax_topk._core.choice import choose_kernel
from jax_topk._select.top_k.kernels import KERNELS, Operands, Options
from jax_topk._select.top_k.primitive import select_rows


def _selection(call: Call, axis: int, largest: bool) -> Any:
    (operand,), k = call.operands, call.results[0].shape[axis]
    shape = list(operand.shape)
    n = shape.pop(axis)
    if not (arguments.has_bits(operand.dtype) and 0 < k <= n < arguments.AXIS_LIMIT):
        return None
    # Where XLA is the quicker, JAX's own form is kept. So top_k itself may call lax.top_k.
    rows: Any = jax.core.ShapedArray((*shape, n), operand.dtype)
    options = Options(k, largest, is_sorted=True, implementation=None)
    if not choose_kernel(KERNELS, Operands(rows, None, None), options, call.platform):
        return None

    def select(x: jax.Array) -> list[jax.Array]:
        found = select_rows(jnp.moveaxis(x, axis, -1), k, largest=largest, implementation=None)
        return [jnp.moveaxis(part, -1, axis) for part in found]

    return select


def for_top_k(call: Call) -> Any:
    return _selection(call, call.params["axis"], largest=True)


def for_approx_top_k(call: Call) -> Any:
    """Without `aggregate_to_topk` the results are wider than k, and hold that many of the best."""
    return _selection(call, call.params["reduction_dimension"], call.params["is_max_k"])
