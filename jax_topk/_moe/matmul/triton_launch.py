"""Chooses the Triton kernels' tiles, and launches them. The operands are stacked."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core import triton as runtime
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.capability import MIN_SHARED_BYTES_FROM_SM_80, is_hopper, shared_bytes
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._moe.matmul import triton_kernels as kernels
from jax_topk._moe.matmul.problem import (
    MIN_CAPABILITY,
    Factors,
    Options,
    OuterFactors,
    Product,
    uses_tensor_cores,
)
from jax_topk._moe.matmul.tiles import group_bounds, list_tiles, max_tiles
from jax_topk._moe.matmul.triton_blocks import Matrix, Tiling
from jax_topk._moe.matmul.triton_tiles import Listing
from jax_topk._moe.matmul.tuning import outer_splits, tuning
from jax_topk._moe.reduce.triton_rows import function_of, stride_of
from jax_topk.mx._array import MXArray
from jax_topk.mx._storage import storage_of, to_buffers

MIN_SIDE, _MIN_WIDTH = 16, 32  # Of a product on the tensor cores, and of an MX block.
_MIN_WGMMA_HEIGHT = 64  # A lower tile takes older instructions, which read any layout.


class Shape(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int
    turns: bool = False


def choose_shape(
    rows: int,
    columns: int,
    results: int,
    dtype: Any,
    precision: Any,
    *,
    converts: bool,
    min_width: int = _MIN_WIDTH,
    min_shrunk_side: int | None = None,
) -> Shape:
    """For that many `results` of about `rows` by `columns`.

    An operand that the kernel `converts` passes through registers, and needs more room.
    """
    size, is_fast, tuned = jnp.dtype(dtype).itemsize, uses_tensor_cores(dtype, precision), tuning()
    height = min(max(ceil_power_of_two(rows), MIN_SIDE), tuned.max_height)
    is_roomy = shared_bytes() > MIN_SHARED_BYTES_FROM_SM_80 and size == 2 and not converts
    width = tuned.roomy_width if is_roomy and height == tuned.max_height else tuned.width
    width = min(width, ceil_power_of_two(columns))
    least = min_shrunk_side or tuned.min_shrunk_side
    while (
        results * -(-rows // height) * -(-columns // width) < tuned.min_programs
        and max(width, height) > least
    ):
        height, width = (height // 2, width) if height > width else (height, width // 2)
    width = max(width, min_width)
    depth = tuned.step_bytes // size * (2 if height <= tuned.max_low_height and is_fast else 1)
    stages = shared_bytes() // ((height + width) * depth * size) - converts
    entries = height * width * (1 if is_fast and not converts else 2)
    warps = 8 if entries >= tuned.entries_for_eight_warps else 4
    return Shape(height, width, depth, warps, max(1, min(stages, tuned.max_stages)))


def _loads_in_small_parts(operands: Sequence[Any]) -> bool:
    """Each part has an address, so this takes as many registers as converting does."""
    plain = [x for x in operands if not isinstance(x, MXArray)]
    return any(x.dtype.itemsize == 2 and x.shape[-1] % 4 for x in plain)


def _turning(shape: Shape, operands: Sequence[Any], precision: Any, is_short: bool) -> Shape:
    """For a product that sums over the rows of some operand."""
    is_float32 = all(not isinstance(x, MXArray) and x.dtype == jnp.float32 for x in operands)
    takes_wgmma = is_hopper() and shape.height >= _MIN_WGMMA_HEIGHT
    if not (is_float32 and takes_wgmma and uses_tensor_cores(jnp.float32, precision)):
        return shape
    if is_short:
        return shape._replace(height=_MIN_WGMMA_HEIGHT // 2, warps=4)
    if any(x.shape[-1] % 4 for x in operands):
        return shape
    return shape._replace(turns=True, stages=min(shape.stages, tuning().max_turning_stages))


def tiling_of(shape: Shape, down: int, columns: int, dtype: Any, precision: Any) -> Tiling:
    arithmetic = "tf32" if uses_tensor_cores(dtype, precision) else "ieee"
    across = -(-columns // shape.width)
    band, name = tuning().band_tiles, jnp.dtype(dtype).name
    return Tiling(*shape[:3], down, across, band, name, arithmetic, shape.turns)


def matrix_of(x: Any) -> Any:
    return None if x is None else Matrix(storage_of(x), math.prod(x.shape[1:-1]), stride_of(x))


def _two(arrays: Sequence[Any]) -> list[Any]:
    return [*arrays, None, None][:2]


def _listed(
    sizes: jax.Array, rows: int, programs: int, make_list: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, Listing]:
    groups, tuned = sizes.shape[1], tuning()
    lanes = ceil_power_of_two(groups + 1)
    searches = (
        groups <= tuned.max_groups_to_search and programs * lanes <= tuned.max_sizes_to_search
    )
    operand = sizes if searches else over_stack(make_list, sizes)
    stride = stride_of(operand) * math.prod(operand.shape[1:])
    return operand, Listing(groups, rows, lanes if searches else 0, stride)


def product(factors: Factors, options: Options) -> Product:
    stack, rows, groups = stack_size(factors), factors.row_count(), factors.sizes.shape[1]
    columns, count = options.columns(factors.weights[0]), 1 + factors.is_paired()
    dtype, used = factors.product_type(), min(groups, rows)
    reduction = options.activation.reduction if options.activation else 1
    operands = [*factors.rows, *factors.weights]
    converts = any(isinstance(x, MXArray) or x.dtype != dtype for x in operands)
    least = _MIN_WIDTH if any(isinstance(x, MXArray) for x in factors.weights) else MIN_SIDE
    shape = choose_shape(
        int(tuning().height_over_mean * rows) // used,
        count * columns,
        stack * used,
        dtype,
        options.precision,
        converts=converts or _loads_in_small_parts(operands),
        min_width=max(count * least, reduction),
    )
    whole_sum = max(least, *(ceil_power_of_two(x.shape[-1]) for x in factors.rows))
    shape = shape._replace(width=shape.width // count, depth=min(shape.depth, whole_sum))
    if not options.transposed:
        work = stack * rows * count * columns * sum(x.shape[-1] for x in factors.rows)
        is_short = work <= tuning().max_unturned_multiplications
        shape = _turning(shape, operands, options.precision, is_short)
    tiling = tiling_of(
        shape, max_tiles(groups, rows, shape.height), columns, dtype, options.precision
    )
    programs = stack * tiling.down * tiling.across
    tiles, listing = _listed(
        factors.sizes, rows, programs, lambda one: jnp.stack(list_tiles(one, rows, shape.height), 1)
    )
    lefts, rights, biases = _two(factors.rows), _two(factors.weights), _two(factors.bias)
    spec = kernels.ProductSpec(
        tiling,
        left=matrix_of(lefts[0]),
        second_left=matrix_of(lefts[1]),
        right=matrix_of(rights[0]),
        second_right=matrix_of(rights[1]),
        bias=matrix_of(biases[0]),
        second_bias=matrix_of(biases[1]),
        groups=groups,
        rows=rows,
        columns=columns,
        transposed=options.transposed,
        is_paired=factors.is_paired(),
        choices=0 if factors.sources is None else options.choices,
        sources_stride=stride_of(factors.sources),
        listing=listing,
        activation=function_of(options.activation),
        sums_dtype=jnp.dtype(options.sums_type).name,
        keeps_sums=options.keeps_sums,
        clears_spare_rows=options.clears_spare_rows,
        result_columns=count * columns // reduction,
    )
    weights = [part for x in rights for part in ((None, None) if x is None else to_buffers(x))]
    kept = (
        [jax.ShapeDtypeStruct((stack, rows, columns), options.sums_type)]
        * count
        * options.keeps_sums
    )
    result, *sums = runtime.launch(
        kernels.jax_topk_grouped_product,
        [tiles, factors.sources, *lefts, *weights, *biases],
        [jax.ShapeDtypeStruct((stack, rows, spec.result_columns), options.out_type), *_two(kept)],
        programs=programs,
        warps=shape.warps,
        stages=shape.stages,
        min_capability=MIN_CAPABILITY,
        spec=spec,
    )
    return Product(result, tuple(sums[: len(kept)]))


def outer(factors: OuterFactors, options: Options) -> jax.Array:
    left, right, sizes = factors
    stack, groups, dtype = stack_size(factors), sizes.shape[1], factors.product_type()
    height, width = left.shape[2], right.shape[2]
    converts = left.dtype != right.dtype or _loads_in_small_parts([left, right])
    splits = outer_splits(factors)
    shape = choose_shape(
        height, width, stack * groups * splits, dtype, options.precision, converts=converts
    )
    is_short = stack * left.shape[1] * height * width <= tuning().max_unturned_outer_multiplications
    shape = _turning(shape, [left, right], options.precision, is_short)
    tiling = tiling_of(shape, -(-height // shape.height), width, dtype, options.precision)
    programs, rows = stack * groups * splits * tiling.down * tiling.across, left.shape[1]
    bounds, listing = _listed(sizes, rows, programs, lambda one: group_bounds(one, rows))
    parts_type = options.out_type if splits == 1 else jnp.float32
    (parts,) = runtime.launch(
        kernels.jax_topk_grouped_outer,
        [bounds, left, right],
        [jax.ShapeDtypeStruct((stack, groups, splits, height, width), parts_type)],
        programs=programs,
        warps=shape.warps,
        stages=shape.stages,
        min_capability=MIN_CAPABILITY,
        spec=kernels.OuterSpec(tiling, matrix_of(left), matrix_of(right), groups, splits, listing),
    )
    return parts[:, :, 0] if splits == 1 else parts.sum(2).astype(options.out_type)
