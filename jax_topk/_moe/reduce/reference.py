"""reduce_grouped and its backward pass in plain XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.bits import bit_width
from jax_topk._core.rows import columns_of
from jax_topk._moe.reduce import flexpoint, fused
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk._moe.reduce.tuning import (
    MAX_ORDERED_TERMS,
    XLA_MAX_COMPARED_ENTRIES,
    XLA_MAX_COMPARED_PAIRS,
    XLA_ROWS_PER_SLOT_TO_SKIP,
    XLA_UNROLL,
)
from jax_topk._moe.slots import filled_or_last, first_slots
from jax_topk.mx import _reference as mx_reference
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import Format


def round_to(values: jax.Array, dtype: Any) -> jax.Array:
    return mx_reference.saturate(values, dtype) if bit_width(dtype) <= 8 else values.astype(dtype)


def _take_rows(x: Any, rows: jax.Array) -> Any:
    """An index past the last row gives some row or other."""
    padding = [(0, 0), (0, 1), (0, 0)]
    x = x if x.shape[1] != 0 else jax.tree.map(lambda part: jnp.pad(part, padding), x)
    if isinstance(x, MXArray):  # On a GPU, XLA gathers wrongly from a constant MXFP4 stack.
        x = lax.optimization_barrier(x)
    return jax.tree.map(lambda part: jnp.take(part, rows, 1, mode="clip"), x)


def _may_regroup(terms: Any) -> bool:
    return isinstance(terms, int) and terms > MAX_ORDERED_TERMS


def sum_splits(x: Any) -> jax.Array:
    values = mx_reference.decode(x) if isinstance(x, MXArray) else x
    if isinstance(splits := values.shape[0], int) and 0 < splits <= MAX_ORDERED_TERMS:
        # Widened all at once, they would be written out on a CPU.
        first, *rest = (values[split].astype(jnp.float32) for split in range(splits))
        return sum(rest, first)
    values = values.astype(jnp.float32)
    if isinstance(splits, int):
        return values.sum(0)
    return lax.fori_loop(1, splits, lambda split, total: total + values[split], values[0])


def activate(total: jax.Array, scale: jax.Array | None, options: Options) -> jax.Array:
    return fused.apply(options.activation, total if scale is None else scale * total)


def _read_slots(
    operands: Operands, options: Options, indices: jax.Array, weights: jax.Array | None
) -> tuple[jax.Array, Any, jax.Array]:
    """The activated rows that `indices` name, their weights, and whether each slot is filled."""
    m = operands.x.shape[1]
    total = sum_splits(_take_rows(operands.x, filled_or_last(indices, m)))
    activated = activate(total.reshape(indices.size, total.shape[-1]), operands.scale, options)
    activated = activated.reshape(*indices.shape, activated.shape[-1])
    # XLA would write out a mask that does not seem to depend on the column, in a pass of its own.
    columns = columns_of(activated)
    rows = indices[..., None] ^ columns ^ columns  # It would write out the mended indices, too.
    return (
        activated,
        1.0 if weights is None else weights.astype(jnp.float32)[..., None],
        rows.astype(jnp.uint32) < jnp.uint32(m),
    )


def _fold_slots(operands: Operands, options: Options, step: Callable[..., Any], first: Any) -> Any:
    """Scans `step(carry, activated rows, weights, is_filled)` over the slots, in order."""
    assert operands.indices is not None

    def visit(carry: Any, slot: tuple[jax.Array, jax.Array | None]) -> Any:
        return step(carry, *_read_slots(operands, options, *slot))

    slots = jax.tree.map(jnp.transpose, (operands.indices, operands.weights))
    is_symbolic = not isinstance(operands.indices.shape[1], int)
    return lax.scan(visit, first, slots, unroll=1 if is_symbolic else XLA_UNROLL)


def reduce(operands: Operands, options: Options) -> Any:
    if operands.indices is None:
        y = activate(sum_splits(operands.x), operands.scale, options)
    elif _may_regroup(operands.slots_per_row()):
        rows, weights, is_filled = _read_slots(
            operands, options, operands.indices, operands.weights
        )
        y = jnp.where(is_filled, weights * rows, 0).sum(1)
    else:
        shape = operands.output_rows(), operands.x.shape[-1] // options.reduction
        y = _fold_slots(
            operands,
            options,
            lambda y, rows, weights, is_filled: (jnp.where(is_filled, y + weights * rows, y), None),
            jnp.zeros_like(operands.indices, jnp.float32, shape),
        )[0]
    if operands.residual is not None:
        y += operands.residual.astype(jnp.float32)
    y = fused.apply(options.epilogue, y)
    if isinstance(options.out_type, Format):
        return mx_reference.quantize(y, options.out_type)
    if isinstance(options.out_type, flexpoint.FlexFormat):
        assert operands.out_scale is not None
        return flexpoint.encode(y, operands.out_scale, options.out_type)
    return round_to(y, options.out_type)


def _running_sums(rows: jax.Array, terms: jax.Array) -> jax.Array:
    """For ascending `rows`, each term plus the earlier ones of its row."""
    count: Any = rows.shape[0]

    def join(left: Any, right: Any) -> Any:
        return right[0], jnp.where((left[0] == right[0])[:, None], left[1] + right[1], right[1])

    if isinstance(count, int):
        return lax.associative_scan(join, (rows, terms))[1]

    # That needs a fixed length. Here the reach doubles until no row has more terms.
    def behind(reach: jax.Array, array: jax.Array, fill: int) -> jax.Array:
        places = lax.iota(jnp.int32, count) - reach
        return array.at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    def double(state: Any) -> Any:
        reach, sums = state
        return 2 * reach, join((behind(reach, rows, -1), behind(reach, sums, 0)), (rows, sums))[1]

    def has_more(state: Any) -> jax.Array:
        return (state[0] > 0) & (behind(state[0], rows, -1) == rows).any()

    return lax.while_loop(has_more, double, (jnp.int32(1), terms))[1]


def are_few_to_compare(m: Any, slots: Any, columns: Any) -> bool:
    """Whether to compare each of `m` rows with every slot takes less than to sort the slots."""
    is_known = isinstance(pairs := m * slots * columns, int)
    return is_known and (m * columns <= XLA_MAX_COMPARED_ENTRIES or pairs <= XLA_MAX_COMPARED_PAIRS)


def _sum_by_row(rows: jax.Array, terms: jax.Array, m: int, platform: str | None) -> jax.Array:
    """Sums the `terms` of each row below `m`, the same way in every run."""
    zeros = jnp.zeros_like(terms, shape=(m, terms.shape[1]))
    if platform == "cpu" or rows.shape[0] == 0:  # Elsewhere, a scatter adds with atomics.
        return zeros.at[rows].add(terms, mode="drop")
    if platform == "cuda" and are_few_to_compare(m, *terms.shape):
        is_own = rows[None] == lax.broadcasted_iota(jnp.int32, (m, 1), 0)
        return jnp.where(is_own[..., None], terms[None], 0).sum(1)
    rows, order = lax.sort((rows, lax.iota(jnp.int32, rows.shape[0])), num_keys=1)
    lasts = jnp.full_like(rows, -1, shape=(m,))
    lasts = lasts.at[rows].max(lax.iota(jnp.int32, rows.shape[0]), mode="drop")
    return jnp.where(lasts[:, None] >= 0, _running_sums(rows, terms[order])[lasts], zeros)


def _sum_named_rows(
    rows: jax.Array, terms: jax.Array, x: jax.Array, platform: str | None
) -> jax.Array:
    """The gradient of `x`, with no float32 array of its size: a row's first slot holds its sum."""
    count, m = len(rows), x.shape[1]
    firsts = first_slots(rows, m)
    sums = _sum_by_row(firsts, terms, count, platform).astype(x.dtype)
    targets = jnp.where(firsts == lax.iota(jnp.int32, count), rows, m)
    dx = jnp.zeros_like(sums, shape=x.shape[1:]).at[targets].set(sums, mode="drop")
    return jnp.broadcast_to(dx, x.shape)


def _is_linear(operands: Operands, options: Options) -> bool:
    return operands.scale is None and options.activation is None


def _names_few_16_bit_rows(operands: Operands, slots: Any) -> bool:
    m = operands.x.shape[1]
    is_few = isinstance(m * slots, int) and 0 < slots * XLA_ROWS_PER_SLOT_TO_SKIP <= m
    return is_few and bit_width(operands.x.dtype) == 16


def pull_back_rows(
    operands: Operands, options: Options, wanted: Gradients, row_gradients: jax.Array
) -> tuple[jax.Array | None, jax.Array | None]:
    """The gradients of `x` and `scale`, from those of the activated rows."""
    m = operands.x.shape[1]
    if wanted.x and _is_linear(operands, options):  # It needs no mask, which is slow on a CPU.
        return jnp.broadcast_to(round_to(row_gradients, operands.x.dtype), operands.x.shape), None
    is_named = jnp.ones(m, bool)
    if operands.indices is not None:
        rows = filled_or_last(operands.indices, m)
        is_named = jnp.zeros_like(rows, bool, (m,)).at[rows].set(True, mode="drop")
    total = sum_splits(operands.x)
    scale = 1.0 if operands.scale is None else operands.scale
    pull_back = jax.vjp(lambda z: fused.apply(options.activation, z), scale * total)[1]
    dz = pull_back(row_gradients)[0]
    dx = dscale = None
    # A row that no slot names may hold anything, NaN included.
    if wanted.x:
        dx = round_to(jnp.where(is_named[:, None], scale * dz, 0), operands.x.dtype)
        dx = jnp.broadcast_to(dx, operands.x.shape)
    if wanted.scale:
        dscale = jnp.where(is_named[:, None], dz * total, 0).sum()
    return dx, dscale


def _pull_back_weights(
    operands: Operands, options: Options, dy: jax.Array, platform: str | None
) -> jax.Array:
    assert operands.indices is not None
    assert operands.weights is not None
    slots = operands.indices.size
    is_small = platform == "cuda" and are_few_to_compare(operands.x.shape[1], slots, dy.shape[1])
    if is_small or _may_regroup(operands.slots_per_row()):  # A step for each slot takes longer.
        rows, _, is_filled = _read_slots(operands, options, operands.indices, None)
        return jnp.where(is_filled, rows * dy[:, None], 0).sum(2).astype(operands.weights.dtype)

    def dot(_: None, rows: jax.Array, __: Any, is_filled: jax.Array) -> tuple[None, jax.Array]:
        return None, jnp.where(is_filled, rows * dy, 0).sum(1)

    return _fold_slots(operands, options, dot, None)[1].T.astype(operands.weights.dtype)


def backward(
    operands: Operands, dy: jax.Array, options: Options, wanted: Gradients, platform: str | None
) -> Gradients:
    """`dy` is the gradient of the sum over slots."""
    if platform == "cpu" and operands.x.shape[0] != 1:
        dy = lax.optimization_barrier(dy)  # Or XLA may make it again for each split.
    row_gradients = dy = dy.astype(jnp.float32)
    dweights = _pull_back_weights(operands, options, dy, platform) if wanted.weights else None
    if operands.indices is not None:
        m, shape = operands.x.shape[1], (*operands.indices.shape, dy.shape[1])
        terms = jnp.broadcast_to(dy[:, None], shape)
        if operands.weights is not None:
            terms *= operands.weights.astype(jnp.float32)[..., None]
        rows = filled_or_last(operands.indices, m).ravel()
        terms = terms.reshape(rows.size, shape[2])
        if (
            wanted.x
            and _is_linear(operands, options)
            and _names_few_16_bit_rows(operands, rows.size)
        ):
            named = _sum_named_rows(rows, terms, operands.x, platform)
            return Gradients(named, dweights, None)
        row_gradients = _sum_by_row(rows, terms, m, platform)
    dx, dscale = pull_back_rows(operands, options, wanted, row_gradients)
    return Gradients(dx, dweights, dscale)
