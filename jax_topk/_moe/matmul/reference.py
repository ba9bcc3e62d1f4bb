"""The grouped products in plain XLA.

On a CPU or a GPU, `lax.ragged_dot` multiplies every row by every matrix. So there these loop over
tiles of rows, each with its own group's matrix.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._moe.dispatch.reference import take_or_zero
from jax_topk._moe.matmul.activation import activate
from jax_topk._moe.matmul.problem import Factors, Options, OuterFactors, Product, Weights
from jax_topk._moe.matmul.tiles import Tiles, group_bounds, list_tiles
from jax_topk._moe.matmul.tuning import XLA_FETCH_ROWS, XLA_SYMBOLIC_HEIGHT
from jax_topk._moe.slots import count_below
from jax_topk.mx._array import MXArray
from jax_topk.mx._reference import decode

# Behind a transpose instead, a CPU would widen bfloat16 and take twice as long.
_OVER_ROWS = ((0,), (0,)), ((), ())


def _tile_height(rows: int, groups: int) -> int:
    """Higher tiles fetch fewer matrices, but multiply more padding."""
    if groups == 1:
        return rows
    if jax.export.is_symbolic_dim(rows):
        return XLA_SYMBOLIC_HEIGHT
    return min(rows, ceil_power_of_two(math.isqrt(XLA_FETCH_ROWS * rows // groups) // 2 + 1))


def _values(weights: Weights, dtype: Any) -> jax.Array:
    return (decode(weights) if isinstance(weights, MXArray) else weights).astype(dtype)


def _rows_at(factors: Factors, options: Options, places: jax.Array) -> list[jax.Array]:
    """Zeros for a place of -1."""
    if factors.sources is not None:
        sources = take_or_zero(factors.sources, places)
        places = jnp.where(places < 0, -1, sources // options.choices)
    return [take_or_zero(rows, places).astype(factors.product_type()) for rows in factors.rows]


def _finish(
    factors: Factors,
    options: Options,
    places: jax.Array,
    groups: jax.Array,
    multiply: Callable[[jax.Array, Weights], jax.Array],
    is_in_order: bool = False,
) -> Product:
    """The rows at `places`, which are in `groups`. If they are all in order, none is copied."""
    if is_in_order and factors.sources is None:
        rows = [part.astype(factors.product_type()) for part in factors.rows]
    else:
        rows = _rows_at(factors, options, places)
    if factors.is_paired():
        sums = [multiply(rows[0], weights) for weights in factors.weights]
    else:
        sums = [functools.reduce(jnp.add, map(multiply, rows, factors.weights))]
    for i, bias in enumerate(factors.bias):
        sums[i] += take_or_zero(bias, groups).astype(jnp.float32)
    if options.activation:
        sums = [part.astype(options.sums_type) for part in sums]
    result = activate(options.activation, sums).astype(options.out_type)
    product = Product(result, tuple(sums) if options.keeps_sums else ())
    return jax.tree.map(lambda part: jnp.where(places[:, None] < 0, 0, part), product)


def _places(tile: Tiles, groups: int, height: int) -> jax.Array:
    offsets = lax.iota(jnp.int32, height)
    return jnp.where((offsets < tile.rows) & (tile.group < groups), tile.first + offsets, -1)


def _only_tile(sizes: jax.Array) -> Tiles:
    return Tiles(jnp.zeros_like(sizes[0]), jnp.zeros_like(sizes[0]), sizes[0])


def _zeros(factors: Factors, options: Options, rows: int) -> Product:
    columns = options.columns(factors.weights[0])
    count = 1 + factors.is_paired()
    width = count * columns // (options.activation.reduction if options.activation else 1)
    sums = [jnp.zeros_like(factors.sizes, options.sums_type, (rows, columns))] * count
    result = jnp.zeros_like(factors.sizes, options.out_type, (rows, width))
    return Product(result, tuple(sums) if options.keeps_sums else ())


def product(factors: Factors, options: Options) -> Product:
    rows, groups = factors.row_count(), len(factors.sizes)
    if rows == 0 or groups == 0:
        return _zeros(factors, options, rows)
    height = _tile_height(rows, groups)
    summed_axes = ((1,), (int(options.transposed),)), ((), ())

    def product_of(tile: Tiles) -> Product:
        def multiply(left: jax.Array, weights: Weights) -> jax.Array:
            own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, tile.group, 0, False), weights)
            right = _values(own, left.dtype)
            return lax.dot_general(left, right, summed_axes, options.precision, jnp.float32)

        places = _places(tile, groups, height)
        return _finish(factors, options, places, tile.group[None], multiply, groups == 1)

    # A tile also writes zeros past its own rows, and the next one writes over those.
    def write_tile(whole: Product, tile: Tiles) -> tuple[Product, None]:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=tile.first, axis=0)
        return jax.tree.map(write, whole, product_of(tile)), None

    if groups == 1:
        return product_of(_only_tile(factors.sizes))
    tiles = list_tiles(factors.sizes, rows, height)
    padded = lax.scan(write_tile, _zeros(factors, options, rows + height), tiles)[0]
    return jax.tree.map(lambda part: part[:rows], padded)


def outer(factors: OuterFactors, options: Options) -> jax.Array:
    left, right, sizes = factors
    rows, groups, shape = left.shape[0], len(sizes), (left.shape[1], right.shape[1])
    zeros = jnp.zeros_like(sizes, options.out_type, (groups, *shape))
    if rows == 0 or groups == 0:
        return zeros
    height = _tile_height(rows, groups)

    # Tiles past the last group add zeros to it.
    def add_tile(state: Any, tile: Tiles) -> tuple[Any, None]:
        whole, total, last = state
        group = jnp.where(tile.group < groups, tile.group, last)
        places = _places(tile, groups, height)
        a, b = (take_or_zero(x, places).astype(factors.product_type()) for x in (left, right))
        part = lax.dot_general(a, b, _OVER_ROWS, options.precision, jnp.float32)
        total = jnp.where(group == last, total, 0) + part
        whole = lax.dynamic_update_index_in_dim(whole, total.astype(whole.dtype), group, 0)
        return (whole, total, group), None

    first = zeros, jnp.zeros_like(sizes, jnp.float32, shape), jnp.zeros_like(sizes, shape=())
    if groups == 1:
        return add_tile(first, _only_tile(sizes))[0][0]
    return lax.scan(add_tile, first, list_tiles(sizes, rows, height))[0][0]


def dense_product(factors: Factors, options: Options) -> Product:
    """Every row meets every matrix, in one product whose sums cuBLAS can split."""
    count, bounds = len(factors.sizes), group_bounds(factors.sizes, factors.row_count())
    places = lax.iota(jnp.int32, factors.row_count())
    groups = (bounds[None, 1:] <= places[:, None]).sum(1, jnp.int32)
    axes = ((2,), (1 + options.transposed,)), ((0,), (0,))

    def multiply(left: jax.Array, weights: Weights) -> jax.Array:
        lefts, rights = lax.broadcast(left, (count,)), _values(weights, left.dtype)
        sums = lax.dot_general(lefts, rights, axes, options.precision, jnp.float32)
        if count == 1:  # XLA would copy them.
            return sums[0]
        return jnp.take_along_axis(sums, groups[None, :, None], 0, mode="clip")[0]

    if options.clears_spare_rows:
        places = jnp.where(places < bounds[-1], places, -1)
    return _finish(factors, options, places, groups, multiply, is_in_order=True)


def ragged_product(factors: Factors, options: Options) -> Product:
    """For a TPU, whose `lax.ragged_dot` is a real one."""
    bounds = group_bounds(factors.sizes, factors.row_count())
    places = lax.iota(jnp.int32, factors.row_count())

    def multiply(left: jax.Array, weights: Weights) -> jax.Array:
        right = _values(weights, left.dtype)
        right = right.mT if options.transposed else right
        return lax.ragged_dot(left, right, jnp.diff(bounds), options.precision, jnp.float32)

    groups = count_below(bounds[1:], places + 1)
    return _finish(factors, options, jnp.where(places < bounds[-1], places, -1), groups, multiply)


def ragged_outer(factors: OuterFactors, options: Options) -> jax.Array:
    left, right = (x.astype(factors.product_type()) for x in factors[:2])
    sizes = jnp.diff(group_bounds(factors.sizes, left.shape[0]))
    axes = lax.RaggedDotDimensionNumbers(_OVER_ROWS, (0,), ())
    sums = lax.ragged_dot_general(left, right, sizes, axes, options.precision, jnp.float32)
    return sums.astype(options.out_type)
