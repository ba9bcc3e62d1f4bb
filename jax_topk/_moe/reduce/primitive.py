"""The forward and backward primitives, and the choice of kernel for each."""

from typing import Any

import jax

from jax_topk._core.stacked import StackedPrimitive, over_stack, stack_size
from jax_topk._core.triton import use_triton
from jax_topk._moe.reduce import reference
from jax_topk._moe.reduce.flexpoint import FlexFormat
from jax_topk._moe.reduce.fused import why_no_kernel
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import Format
from jax_topk.mx._storage import PLAIN_TYPES


def why_unsuitable(operands: Operands, options: Options) -> str | None:
    for name, fused in (("activation", options.activation), ("epilogue", options.epilogue)):
        if reason := why_no_kernel(name, fused):
            return reason
    # The backward pass has a program for each row of x and each tile of its columns.
    programs = stack_size(operands) * operands.x.shape[-2] * -(-operands.x.shape[-1] // 256)
    if isinstance(programs, int) and programs >= 2**31:
        return f"x has shape {operands.x.shape}, which needs more programs than a grid holds"
    out = options.out_type.dtype if isinstance(options.out_type, FlexFormat) else options.out_type
    if not isinstance(operands.x, MXArray) and operands.x.dtype not in PLAIN_TYPES:
        return f"no kernel reads {operands.x.dtype}"
    if not isinstance(out, Format) and out not in PLAIN_TYPES:
        return f"no kernel writes {out}"
    return None


def _lower_forward(operands: Operands, options: Options, platform: str | None) -> Any:
    if not use_triton(
        options.implementation, platform, operands, why_unsuitable(operands, options)
    ):
        return float_sum_p.reference(operands, options)
    from jax_topk._moe.reduce.triton_forward import reduce

    return reduce(operands, options)


def _backward_in_xla(
    arrays: tuple[Operands, jax.Array],
    settings: tuple[Options, Gradients],
    platform: str | None = None,
) -> Gradients:
    # Elsewhere than on a CPU, a scatter adds with atomics, in any order.
    return reference.backward(*arrays, *settings, scatter_is_ordered=platform == "cpu")


def _lower_backward(
    arrays: tuple[Operands, jax.Array], settings: tuple[Options, Gradients], platform: str | None
) -> Gradients:
    options = settings[0]
    if not use_triton(options.implementation, platform, arrays, why_unsuitable(arrays[0], options)):
        return over_stack(lambda one: _backward_in_xla(one, settings, platform), arrays)
    from jax_topk._moe.reduce.triton_backward import backward

    return backward(*arrays, *settings, platform)


quantised_sum_p = StackedPrimitive(
    "jax_topk_reduce_grouped_quantised",
    reference.reduce,
    _lower_forward,
    no_derivative="reduce_grouped has no gradient through a quantised result; use a float "
    "out_type, or jax.lax.stop_gradient on its arguments",
)
# Its callers have backward passes of their own. Any other derivative is the reference's.
float_sum_p = StackedPrimitive("jax_topk_reduce_grouped", reference.reduce, _lower_forward)
backward_p = StackedPrimitive("jax_topk_reduce_grouped_backward", _backward_in_xla, _lower_backward)


def sum_rows(
    rows: jax.Array,
    slots: jax.Array,
    implementation: str | None,
    weights: Any = None,
    residual: Any = None,
) -> jax.Array:
    """reduce_grouped inside another operation, in the type of `rows`."""
    operands = Operands(rows[None], slots, weights, residual=residual)
    return float_sum_p(operands, Options(None, None, rows.dtype, implementation))


def copy_rows(
    x: jax.Array, sources: jax.Array, choices: int, implementation: str | None
) -> jax.Array:
    """The token behind each of a dispatch's `row_sources`. XLA's own gather takes twice as long."""
    return sum_rows(x, sources[:, None] // max(choices, 1), implementation)
