"""The grouped products as Triton kernels, for any GPU with tensor cores and any widths.

A program makes one tile of the result, and sums over the whole depth in order.
"""

import dataclasses

import triton
import triton.language as tl

from jax_topk._moe.matmul.triton_blocks import (
    Matrix,
    Tiling,
    add_product,
    load,
    load_step,
    place,
    type_named,
)
from jax_topk._moe.matmul.triton_tiles import Listing, find_group, find_tile
from jax_topk._moe.reduce.triton_rows import Function, apply


@dataclasses.dataclass(frozen=True)
class ProductSpec:
    tiling: Tiling
    left: Matrix
    second_left: Matrix | None
    right: Matrix
    second_right: Matrix | None
    bias: Matrix | None
    second_bias: Matrix | None
    groups: int
    rows: int
    columns: int
    transposed: bool
    is_paired: bool
    choices: int  # 0 if the rows are not gathered.
    sources_stride: int
    listing: Listing
    activation: Function | None
    sums_dtype: str
    keeps_sums: bool
    clears_spare_rows: bool
    result_columns: int


@dataclasses.dataclass(frozen=True)
class OuterSpec:
    tiling: Tiling
    left: Matrix
    right: Matrix
    groups: int
    splits: int  # Of each group's rows. Each has a result of its own.
    listing: Listing


@triton.jit
def _store(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    across: tl.tensor,
    values: tl.tensor,
    count: tl.constexpr,
) -> None:
    columns = across * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    mask = live[:, None] & (columns < count)
    tl.store(out + rows[:, None] * count + columns, values.to(out.dtype.element_ty), mask)


@triton.jit
def _load_weights(
    elements: tl.tensor,
    scales: tl.tensor,
    stack: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    column: tl.tensor,
    matrix: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """`[depth, width]`, whichever way they are stored."""
    tiling: tl.constexpr = spec.tiling
    count: tl.constexpr = matrix.rows // spec.groups
    if spec.transposed:
        rows = column + tl.arange(0, tiling.width)
        live = (rows < count) | (count % tiling.width == 0)
        rows = group * count + rows
        weights = load(elements, scales, stack, rows, live, depth, tiling.depth, matrix)
        weights = weights.to(type_named(tiling.dtype)).T
    else:
        top, left = group * count + depth, count - depth if count % tiling.depth else tiling.depth
        weights = load_step(
            elements, scales, stack, top, left, column, tiling.width, matrix, tiling
        )
    return weights


@triton.jit
def _add_bias(
    sums: tl.tensor,
    bias: tl.tensor,
    stack: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    matrix: tl.constexpr,
) -> tl.tensor:
    if matrix is not None:
        row = group + tl.arange(0, 1)
        sums += load(bias, bias, stack, row, row >= 0, column, sums.shape[1], matrix).to(tl.float32)
    return sums


@triton.jit
def jax_topk_grouped_product(
    tiles: tl.tensor,
    sources: tl.tensor,
    left: tl.tensor,
    second_left: tl.tensor,
    right: tl.tensor,
    scales: tl.tensor,
    second_right: tl.tensor,
    second_scales: tl.tensor,
    bias: tl.tensor,
    second_bias: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    second_kept: tl.tensor,
    spec: tl.constexpr,
) -> None:
    tiling: tl.constexpr = spec.tiling
    stack, down, across = place(tiling)
    group, first, count = find_tile(tiles, stack, down, tiling.height, spec.listing)
    is_spare = group == spec.groups
    if (count == 0) | (is_spare & (not spec.clears_spare_rows)):
        return
    live = tl.arange(0, tiling.height) < count
    places = first.to(tl.int64) + tl.arange(0, tiling.height)
    column, rows = across * tiling.width, places
    if spec.choices:
        sources += stack * (spec.sources_stride * spec.rows)
        rows = (tl.load(sources + places, live, other=0) // spec.choices).to(tl.int64)

    sums = tl.zeros((tiling.height, tiling.width), tl.float32)
    second_sums = tl.zeros((tiling.height, tiling.width), tl.float32)
    end = tl.where(is_spare, 0, spec.left.storage.columns)
    for depth in range(0, end, tiling.depth):
        a = load(left, left, stack, rows, live, depth, tiling.depth, spec.left)
        b = _load_weights(right, scales, stack, group, depth, column, spec.right, spec)
        sums = add_product(a, b, sums, tiling)
        if spec.is_paired:
            b = _load_weights(
                second_right, second_scales, stack, group, depth, column, spec.second_right, spec
            )
            second_sums = add_product(a, b, second_sums, tiling)
    if spec.second_left is not None:
        for depth in range(0, end, tiling.depth):
            a = load(second_left, left, stack, rows, live, depth, tiling.depth, spec.second_left)
            b = _load_weights(
                second_right, second_scales, stack, group, depth, column, spec.second_right, spec
            )
            sums = add_product(a, b, sums, tiling)

    places += stack * spec.rows
    group = tl.minimum(group, spec.groups - 1)
    sums = _add_bias(sums, bias, stack, group, column, spec.bias)
    if spec.activation is not None:
        sums = sums.to(type_named(spec.sums_dtype))
        if spec.keeps_sums:
            _store(kept, places, live, across, tl.where(is_spare, 0, sums), spec.columns)
        if spec.is_paired:
            second_sums = _add_bias(
                second_sums, second_bias, stack, group, column, spec.second_bias
            )
            second_sums = second_sums.to(sums.dtype)
            if spec.keeps_sums:
                _store(
                    second_kept,
                    places,
                    live,
                    across,
                    tl.where(is_spare, 0, second_sums),
                    spec.columns,
                )
            sums = tl.interleave(sums, second_sums)
        sums = apply(spec.activation, sums.to(tl.float32))
    _store(out, places, live, across, tl.where(is_spare, 0.0, sums), spec.result_columns)


@triton.jit
def jax_topk_grouped_outer(
    bounds: tl.tensor, left: tl.tensor, right: tl.tensor, out: tl.tensor, spec: tl.constexpr
) -> None:
    tiling: tl.constexpr = spec.tiling
    result, down, across = place(tiling)
    matrix, top, column = result // spec.splits, down * tiling.height, across * tiling.width
    stack = matrix // spec.groups
    first, count = find_group(bounds, stack, matrix % spec.groups, spec.listing)
    if spec.splits > 1:
        share = tl.cdiv(count, spec.splits * tiling.depth) * tiling.depth
        skipped = tl.minimum(result % spec.splits * share, count).to(count.dtype)
        first, count = first + skipped, tl.minimum(count - skipped, share)
    sums = tl.zeros((tiling.height, tiling.width), tl.float32)
    for step in range(0, tl.cdiv(count, tiling.depth)):
        row, rest = first.to(tl.int64) + step * tiling.depth, count - step * tiling.depth
        a = load_step(left, left, stack, row, rest, top, tiling.height, spec.left, tiling)
        b = load_step(right, right, stack, row, rest, column, tiling.width, spec.right, tiling)
        sums = add_product(a.T, b, sums, tiling)
    height: tl.constexpr = spec.left.storage.columns
    rows = top + tl.arange(0, tiling.height)
    _store(out, result * height + rows, rows < height, across, sums, spec.right.storage.columns)
