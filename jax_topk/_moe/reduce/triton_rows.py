"""What the forward and backward kernels share: reading rows of x, and activating them."""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from jax_topk._moe.reduce.fused import Fused, is_swiglu
from jax_topk._moe.reduce.problem import Operands, Options
from jax_topk._moe.reduce.triton_swiglu import swiglu
from jax_topk._moe.reduce.tuning import tuning
from jax_topk.mx._codec import apply_scales, load_elements
from jax_topk.mx._storage import Storage, storage_of


@dataclasses.dataclass(frozen=True)
class Function:
    """A Fused, as a kernel calls it."""

    kernel: Any
    args: tuple[Any, ...]


def function_of(fused: Fused | None) -> Function | None:
    if fused is None:
        return None
    return Function(swiglu if is_swiglu(fused) else fused.kernel, fused.args)


def stride_of(array: Any) -> int:
    """How far one step along the stack moves an operand: 0 if it is shared, or None."""
    return int(array is not None and jax.tree.leaves(array)[0].shape[0] != 1)


@dataclasses.dataclass(frozen=True)
class Source:
    """The rows that slots name, and the slots. `*_stride` is `stride_of` that operand."""

    x: Storage
    splits: int
    split_unroll: int
    rows: int
    output_rows: int
    slots: int  # For each output row.
    activation: Function | None
    reduction: int
    has_indices: bool
    has_weights: bool
    has_scale: bool
    x_stride: int
    indices_stride: int
    weights_stride: int
    scale_stride: int


def source_of(operands: Operands, options: Options) -> Source:
    splits, rows = operands.x.shape[1:3]
    return Source(
        x=storage_of(operands.x),
        splits=splits,
        split_unroll=min(splits, tuning().unroll),
        rows=rows,
        output_rows=operands.output_rows(),
        slots=operands.slots_per_row(),
        activation=function_of(options.activation),
        reduction=options.reduction,
        has_indices=operands.indices is not None,
        has_weights=operands.weights is not None,
        has_scale=operands.scale is not None,
        x_stride=stride_of(operands.x),
        indices_stride=stride_of(operands.indices),
        weights_stride=stride_of(operands.weights),
        scale_stride=stride_of(operands.scale),
    )


@triton.jit
def apply(function: tl.constexpr, block: tl.tensor) -> tl.tensor:
    if function is not None:
        block = function.kernel(block, *function.args).to(tl.float32)
    return block


@triton.jit
def load_scale(scale: tl.tensor, stack: tl.tensor, source: tl.constexpr) -> tl.tensor:
    return (
        tl.load(scale + stack * source.scale_stride) if source.has_scale else tl.cast(1, tl.float32)
    )


@triton.jit
def load_weights(
    weights: tl.tensor, stack: tl.tensor, slots: tl.tensor, live: tl.tensor, source: tl.constexpr
) -> tl.tensor:
    """Zero where not `live`."""
    if source.has_weights:
        first = stack * (source.weights_stride * source.output_rows * source.slots)
        loaded = tl.load(weights + first + slots, live, other=0).to(tl.float32)
    else:
        loaded = live.to(tl.float32)
    return loaded


@triton.jit
def sum_splits(
    x: tl.tensor,
    scales: tl.tensor,
    stack: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    source: tl.constexpr,
) -> tl.tensor:
    """A tile of x, summed over its partial sums in order. Zero where not `live`."""
    rows = stack * (source.x_stride * source.splits * source.rows) + rows
    total = load_elements(x, rows, live, first, width, source.x)
    total = apply_scales(total, scales, rows, live, first, source.x)
    if source.splits > 1:
        for _ in tl.range(1, source.splits, loop_unroll_factor=source.split_unroll - 1):
            rows += source.rows
            part = load_elements(x, rows, live, first, width, source.x)
            total += apply_scales(part, scales, rows, live, first, source.x)
    return total


@triton.jit
def activate(total: tl.tensor, scale: tl.tensor, source: tl.constexpr) -> tl.tensor:
    return apply(source.activation, scale * total if source.has_scale else total)


@triton.jit
def zero_past(values: tl.tensor, first: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """Clears what a function made of a tile's columns beyond the matrix."""
    if columns % values.shape[1] != 0:
        values = tl.where(first + tl.arange(0, values.shape[1])[None, :] < columns, values, 0.0)
    return values
