"""Primitives from one pytree of arrays to another, all stacked on one leading axis.

That axis is what vmap adds. An operand that vmap does not map has size 1 there, and is not copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.no_derivative import refused_tangent
from jax_topk._core.rowwise import new_primitive, spec_of, vary_together, with_spec


def stack_size(operands: Any, axis: int = 0) -> int:
    return next((x.shape[axis] for x in jax.tree.leaves(operands) if x.shape[axis] != 1), 1)


def over_stack(function: Callable[[Any], Any], operands: Any) -> Any:
    """Applies a function of unstacked operands."""
    if stack_size(operands) == 1:
        return jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], operands)))
    axes = jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, operands)
    squeezed = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, operands)
    return jax.vmap(function, (axes,))(squeezed)


def whole_on_each_device(operands: Any) -> Any:
    """Gathers over explicit mesh axes, and inside shard_map makes all operands vary alike."""
    arrays, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(
        tree, vary_together(*(with_spec(x, (None,) * x.ndim) for x in arrays))
    )


class StackedPrimitive:
    """Call it with unstacked operands, and options that can be hashed.

    `reference(operands, options)` takes unstacked operands, and defines the results' shapes.
    `lower(operands, options, platform)` takes stacked ones. `no_derivative` is the error for
    differentiating it; without one, the reference is differentiated.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[[Any, Any], Any],
        lower: Callable[[Any, Any, str | None], Any],
        no_derivative: str | None = None,
    ) -> None:
        self._reference, self._no_derivative = reference, no_derivative
        self._primitive = new_primitive(name, self._abstract_eval)
        batching.primitive_batchers[self._primitive] = self._batch
        ad.primitive_jvps[self._primitive] = self._jvp

        def lower_flat(*arrays: jax.Array, tree: Any, options: Any, platform: str | None) -> Any:
            return jax.tree.leaves(lower(tree.unflatten(arrays), options, platform))

        lower_by_platform(self._primitive, lower_flat)

    def __call__(self, operands: Any, options: Any) -> Any:
        arrays, tree = jax.tree.flatten(whole_on_each_device(operands))
        results = self._primitive.bind(*(x[None] for x in arrays), tree=tree, options=options)
        shapes = self._shapes(tuple((x.shape, x.dtype) for x in arrays), tree, options)
        return jax.tree.unflatten(jax.tree.structure(shapes), [result[0] for result in results])

    def reference(self, operands: Any, options: Any) -> Any:
        """The reference, for stacked operands."""
        return over_stack(lambda one: self._reference(one, options), operands)

    @functools.lru_cache(maxsize=256)  # noqa: B019 (primitives live for good)
    def _shapes(self, types: Sequence[tuple[Any, Any]], tree: Any, options: Any) -> Any:
        operands = tree.unflatten([jax.ShapeDtypeStruct(*shape_type) for shape_type in types])
        return jax.eval_shape(lambda one: self._reference(one, options), operands)

    def _abstract_eval(self, *avals: Any, tree: Any, options: Any) -> list[Any]:
        shapes = self._shapes(tuple((x.shape[1:], x.dtype) for x in avals), tree, options)
        whole = avals[0].sharding.update(spec=PartitionSpec())
        size = stack_size(avals)
        return [
            avals[0].update(shape=(size, *y.shape), dtype=y.dtype, weak_type=False, sharding=whole)
            for y in jax.tree.leaves(shapes)
        ]

    def _batch(self, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
        moved = [
            x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(whole_on_each_device(list(arrays)), axes, strict=True)
        ]
        outer, inner = stack_size(moved), stack_size(moved, axis=1)

        def fold(x: jax.Array) -> jax.Array:
            if x.shape[:2] == (1, 1):
                return x[0]
            rest = x.shape[2:]
            return jnp.broadcast_to(x, (outer, inner, *rest)).reshape(outer * inner, *rest)

        results = self._primitive.bind(*map(fold, moved), **params)
        results = [y.reshape(outer, inner, *y.shape[1:]) for y in results]
        # vmap expects its axis to be sharded as it was.
        spec = next(
            spec_of(x)[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None
        )
        return [with_spec(y, (spec, *spec_of(y)[1:])) for y in results], [0] * len(results)

    def _jvp(self, primals: Any, tangents: Any, *, tree: Any, options: Any) -> Any:
        if self._no_derivative:
            results = self._primitive.bind(*primals, tree=tree, options=options)
            return results, [refused_tangent(y, tangents, self._no_derivative) for y in results]

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(self.reference(tree.unflatten(arrays), options))

        return jax.jvp(flat, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))
