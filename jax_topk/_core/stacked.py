"""The layout of operations on whole arrays, which are all stacked on one leading axis.

That axis is what vmap adds. An operand that vmap does not map has size 1 there, and is not copied.
Callers pass unstacked operands, and kernels get stacked ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_topk._core.operation import Rules
from jax_topk._core.placement import spec_of, whole_on_each_device, with_spec
from jax_topk._core.primitive import Rule, jvp_in


def stack_size(operands: Any, axis: int = 0) -> int:
    return next((x.shape[axis] for x in jax.tree.leaves(operands) if x.shape[axis] != 1), 1)


def over_stack(function: Callable[[Any], Any], operands: Any) -> Any:
    """Applies a function of unstacked operands."""
    if stack_size(operands) == 1:
        return jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], operands)))
    axes = jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, operands)
    squeezed = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, operands)
    return jax.vmap(function, (axes,))(squeezed)


def _call(bind: Rule, operands: Any, options: Any) -> Any:
    stack = jax.tree.map(lambda x: x[None], whole_on_each_device(operands))
    return jax.tree.map(lambda y: y[0], bind(stack, options))


def _batch(bind: Rule, operands: Any, axes: Sequence[int | None], options: Any) -> Any:
    arrays, tree = jax.tree.flatten(operands)
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(whole_on_each_device(arrays), axes, strict=True)
    ]
    outer, inner = stack_size(moved), stack_size(moved, axis=1)
    # vmap expects its axis to be sharded as it was.
    spec = next(spec_of(x)[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)

    def fold(x: jax.Array) -> jax.Array:
        if x.shape[:2] == (1, 1):
            return x[0]
        rest = x.shape[2:]
        return jnp.broadcast_to(x, (outer, inner, *rest)).reshape(outer * inner, *rest)

    def unfold(y: jax.Array) -> jax.Array:
        y = y.reshape(outer, inner, *y.shape[1:])
        return with_spec(y, (spec, *spec_of(y)[1:]))

    return jax.tree.map(unfold, bind(jax.tree.unflatten(tree, map(fold, moved)), options)), 0


@functools.lru_cache(maxsize=1024)
def _shapes(reference: Rule, types: Sequence[tuple[Any, Any]], tree: Any, options: Any) -> Any:
    operands = tree.unflatten([jax.ShapeDtypeStruct(*shape_type) for shape_type in types])
    return jax.eval_shape(lambda one: reference(one, options), operands)


def stacked(reference: Rule, *, lowered: Rule | None = None, jvp: Rule | None = None) -> Rules:
    """`reference(operands, options)` takes unstacked operands, and gives shapes and derivatives.

    `lowered` takes its place as the Rules' reference, where the target makes a difference.
    """

    def for_stack(operands: Any, options: Any, _: Any = None) -> Any:
        return over_stack(lambda one: reference(one, options), operands)

    def result_types(operands: Any, options: Any) -> Any:
        avals, tree = jax.tree.flatten(operands)
        whole = avals[0].sharding.update(spec=PartitionSpec())
        like, size = avals[0].update(shape=(), weak_type=False, sharding=whole), stack_size(avals)
        shapes = _shapes(reference, tuple((x.shape[1:], x.dtype) for x in avals), tree, options)
        return jax.tree.map(lambda y: like.update(shape=(size, *y.shape), dtype=y.dtype), shapes)

    def through_reference(_: Rule, operands: Any, tangents: Any, options: Any) -> Any:
        arrays = jax.tree.leaves(operands)
        tree: Any = jax.tree.structure(operands)
        moved = {i: x for i, x in enumerate(tree.flatten_up_to(tangents)) if x is not None}
        return jvp_in(lambda *own: for_stack(tree.unflatten(own), options), arrays, moved)

    return Rules(lowered or for_stack, result_types, _call, _batch, jvp or through_reference)
