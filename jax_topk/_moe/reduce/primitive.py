"""The forward and the backward pass, as operations."""

from typing import Any, NamedTuple

import jax

from jax_topk._core.choice import native_kernel
from jax_topk._core.no_derivative import no_derivative
from jax_topk._core.operation import Operation, Target
from jax_topk._core.stacked import over_stack, stack_size, stacked
from jax_topk._core.triton import triton_kernel
from jax_topk._moe.reduce import narrow, reference
from jax_topk._moe.reduce.flexpoint import FlexFormat
from jax_topk._moe.reduce.fused import why_no_kernel
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk._moe.reduce.tuning import MAX_KERNEL_TERMS, MAX_ORDERED_TERMS, XLA_UNROLL, tuning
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


def _forward_in_triton(operands: Operands, options: Options) -> Any:
    from jax_topk._moe.reduce.triton_forward import reduce

    return reduce(operands, options)


def _forward_beats_xla(operands: Operands, _: Options) -> bool:
    """The kernel adds splits in order, and XLA shares a long sum of whole arrays out."""
    most_splits = MAX_ORDERED_TERMS if operands.indices is None else MAX_KERNEL_TERMS
    return operands.x.shape[1] <= most_splits and operands.slots_per_row() <= MAX_KERNEL_TERMS


_FORWARD = triton_kernel(_forward_in_triton, why_unsuitable, is_default=_forward_beats_xla)
_REFUSAL = no_derivative(
    "reduce_grouped has no gradient through a quantised result; use a float out_type, or "
    "jax.lax.stop_gradient on its arguments"
)
quantised_sum_p = Operation(
    "jax_topk_reduce_grouped_quantised", stacked(reference.reduce, jvp=_REFUSAL), _FORWARD
)
# Its callers have backward passes of their own. Any other derivative is the reference's.
float_sum_p = Operation("jax_topk_reduce_grouped", stacked(reference.reduce), _FORWARD)


class BackwardOptions(NamedTuple):
    forward: Options
    wanted: Gradients

    @property
    def implementation(self) -> str | None:
        return self.forward.implementation


def _backward(arrays: Any, options: BackwardOptions, platform: str | None = None) -> Gradients:
    operands, dy = arrays
    return reference.backward(operands, dy, *options, platform)


def _backward_in_xla(arrays: Any, options: BackwardOptions, target: Target) -> Gradients:
    return over_stack(lambda one: _backward(one, options, target.platform), arrays)


def _backward_in_triton(arrays: tuple[Operands, jax.Array], options: BackwardOptions) -> Gradients:
    from jax_topk._moe.reduce.triton_backward import backward

    return backward(*arrays, *options)


def _backward_beats_xla(arrays: tuple[Operands, jax.Array], _: BackwardOptions) -> bool:
    """The kernel writes splits one by one, and visits a row's slots a few at a time."""
    operands, dy = arrays
    if operands.indices is None:
        return operands.x.shape[1] <= XLA_UNROLL
    rows, slots = operands.x.shape[2], operands.output_rows() * operands.slots_per_row()
    is_crowded = slots >= rows * tuning().min_slots_per_row_to_compare
    are_few = reference.are_few_to_compare(rows, stack_size(arrays) * slots, dy.shape[-1])
    return not (is_crowded and are_few)


def _narrow_backward(arrays: tuple[Operands, jax.Array], options: BackwardOptions) -> Gradients:
    wanted = options.wanted
    if not wanted.x or narrow.sums_rows_sooner(*arrays):
        return narrow.backward(*arrays, wanted)
    for_x = options._replace(wanted=wanted._replace(weights=False))
    dx = over_stack(lambda one: backward_p(one, for_x).x, arrays)
    return narrow.backward(*arrays, wanted._replace(x=False))._replace(x=dx)


def _is_narrow(arrays: tuple[Operands, jax.Array], options: BackwardOptions) -> bool:
    has_work = options.wanted.weights or narrow.sums_rows_sooner(*arrays)
    return has_work and narrow.is_narrow(arrays[0])


backward_p = Operation(
    "jax_topk_reduce_grouped_backward",
    stacked(_backward, lowered=_backward_in_xla),
    native_kernel(
        None,
        _narrow_backward,
        lambda arrays, own: narrow.why_unsuitable(arrays[0], arrays[1], own.forward),
        _is_narrow,
        takes_empty=False,
    ),
    triton_kernel(
        _backward_in_triton,
        lambda arrays, own: why_unsuitable(arrays[0], own.forward),
        is_default=_backward_beats_xla,
    ),
)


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
