"""The layout of operations whose arrays all start with the same batch axes, one row to an entry.

The batch axes are never flattened, so they keep their sharding. Arrays after the first hold one
value for each row. On an axis that vmap added, an operand that it does not map has size 1.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.operation import Rules
from jax_topk._core.placement import align_rows, spec_of, vary_together
from jax_topk._core.primitive import Rule


def full_type(rows: Any, *per_row: Any) -> Any:
    """The type that `rows` would have if every row of the results had its own."""
    batch = lax.broadcast_shapes(rows.shape[:-1], *(x.shape for x in per_row))
    aval = jax.typeof(rows) if isinstance(rows, jax.Array) else rows
    return aval.update(shape=(*batch, rows.shape[-1]))


def has_rows_up_to(operands: Any, most: int) -> bool:
    """False for a symbolic batch."""
    count = math.prod(full_type(*jax.tree.leaves(operands)).shape[:-1])
    return isinstance(count, int) and count <= most


def unshared(rows: jax.Array, *per_row: jax.Array) -> list[jax.Array]:
    """Gives every row of the results its own copy of each operand."""
    return align_rows(jnp.broadcast_to(rows, full_type(rows, *per_row).shape), *per_row)


def over_shared_axes(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function whose operands must agree in their batch axes. Any may be None."""
    rank = operands[0].ndim - 1
    for axis in range(rank):
        is_shared = [x is None or x.shape[axis] == 1 for x in operands]
        if not all(is_shared) and any(x.shape[axis] == 1 for x in jax.tree.leaves(operands)):
            axes = tuple(None if shared else axis for shared in is_shared)
            squeezed = [
                x if x is None or own is not None else x.squeeze(axis)
                for x, own in zip(operands, axes, strict=True)
            ]
            return jax.vmap(functools.partial(over_shared_axes, function), axes, axis)(*squeezed)
    return function(*operands)


def _call(bind: Rule, operands: Any, options: Any) -> Any:
    arrays, tree = jax.tree.flatten(operands)
    return bind(jax.tree.unflatten(tree, align_rows(*arrays)), options)


def _call_keeping_scalars(bind: Rule, operands: Any, options: Any) -> Any:
    arrays, tree = jax.tree.flatten(operands)
    if any(any(spec_of(x)) for x in arrays):
        return _call(bind, operands, options)
    ones = (1,) * (arrays[0].ndim - 1)
    kept = [
        x.reshape(ones) if i and x.size == 1 else aligned
        for i, (x, aligned) in enumerate(zip(arrays, align_rows(*arrays), strict=True))
    ]
    return bind(jax.tree.unflatten(tree, vary_together(*kept)), options)


def _batch(bind: Rule, operands: Any, axes: Sequence[int | None], options: Any) -> Any:
    arrays, tree = jax.tree.flatten(operands)
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    place = unshared if any(any(spec_of(x)) for x in moved) else vary_together
    return bind(jax.tree.unflatten(tree, place(*moved)), options), 0


def rowwise(
    reference: Rule, result_types: Rule, jvp: Rule | None = None, keeps_scalars: bool = False
) -> Rules:
    """`result_types` gets the rows' `full_type`, and the options.

    With `keeps_scalars`, a single value has size 1 on every axis, unless the rows are explicitly
    sharded.
    """

    def types(operands: Any, options: Any) -> Any:
        return result_types(full_type(*jax.tree.leaves(operands)), options)

    return Rules(reference, types, _call_keeping_scalars if keeps_scalars else _call, _batch, jvp)
