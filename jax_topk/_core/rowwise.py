"""Primitives whose operands and results all start with the same batch axes, one row to an entry.

The batch axes are never flattened, so they keep their sharding. Operands after the first are one
value for each row. On an axis that vmap added, an operand that it does not map has size 1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import PartitionSpec


def varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """Inside shard_map, makes each array vary over every mesh axis that any of them does."""
    axes = frozenset().union(*map(varying_axes, arrays))
    lacking = [tuple(sorted(axes - varying_axes(array), key=str)) for array in arrays]
    return [
        lax.pcast(array, names, to="varying") if names else array
        for array, names in zip(arrays, lacking, strict=True)
    ]


def with_spec(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """Reshards over explicit mesh axes, if the array's type says otherwise."""
    sharding = jax.typeof(array).sharding
    if tuple(sharding.spec) == tuple(spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec)))


def spec_of(array: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def align_rows(*arrays: jax.Array, rows: int = 1) -> list[jax.Array]:
    """Places the first `rows` arrays alike, each row on one device. The others hold a value for
    each row: they are broadcast, and placed likewise."""
    batch = arrays[0].shape[:-1]
    spread = [*arrays[:rows], *(jnp.broadcast_to(array, batch) for array in arrays[rows:])]
    leader = next((array for array in spread if any(spec_of(array)[: len(batch)])), None)
    if leader is None:
        return vary_together(*(with_spec(array, (None,) * array.ndim) for array in spread))
    sharding = jax.typeof(leader).sharding.update(
        spec=PartitionSpec(*spec_of(leader)[: len(batch)])
    )
    return vary_together(*(jax.sharding.reshard(array, sharding) for array in spread))


def rows_like(aval: Any, width: int, dtype: Any) -> Any:
    """The type of a result with `width` entries for each row of `aval`."""
    return aval.update(shape=(*aval.shape[:-1], width), dtype=jnp.dtype(dtype), weak_type=False)


def columns_of(rows: jax.Array) -> jax.Array:
    """Each entry's place in its row, as int32 that broadcast against `rows`."""
    return lax.broadcast_to_rank(jnp.arange(rows.shape[-1], dtype=jnp.int32), rows.ndim)


def mapped_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Moves the axis that vmap maps to the front, and adds it where it is missing."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return [
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]


def new_primitive(name: str, abstract_eval: Callable[..., Sequence[Any]]) -> Primitive:
    """A primitive with several results that, called eagerly, compiles itself."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run)
    return primitive


def full_type(rows: Any, *per_row: Any) -> Any:
    """The type that `rows` would have if every row of the results had its own."""
    batch = lax.broadcast_shapes(rows.shape[:-1], *(x.shape for x in per_row))
    aval = jax.typeof(rows) if isinstance(rows, jax.Array) else rows
    return aval.update(shape=(*batch, rows.shape[-1]))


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


def rowwise_primitive(name: str, abstract_eval: Callable[..., Sequence[Any]]) -> Primitive:
    """`abstract_eval` gets the rows' `full_type`."""
    primitive = new_primitive(
        name, lambda *avals, **params: abstract_eval(full_type(*avals), **params)
    )

    def batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
        moved = [
            x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        is_sharded = any(any(spec_of(x)) for x in moved)
        results = primitive.bind(*(unshared if is_sharded else vary_together)(*moved), **params)
        return results, [0] * len(results)

    batching.primitive_batchers[primitive] = batch
    return primitive
