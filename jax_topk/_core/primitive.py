"""The one place that makes a JAX primitive, and helpers for writing its rules."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def define_primitive(
    name: str,
    result_types: Rule,
    lowering: Rule,
    *,
    run: Rule | None = None,
    batch: Rule | None = None,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
) -> Primitive:
    """A primitive with a list of results. Without `run`, an eager call compiles it."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_compiled(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run or run_compiled)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, lowering)
    if batch:
        batching.primitive_batchers[primitive] = batch
    if jvp:
        ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    return primitive


def split_count(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA's partitioner may yet spread the operands."""
    devices: Any = ctx.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        sizes = devices.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in devices.manual_axes)
    return devices.num_devices


def mapped_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Moves the axis that vmap maps to the front, and adds it where it is missing."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return [
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]


def jvp_in(function: Callable[..., Any], primals: Sequence[Any], tangents: dict[int, Any]) -> Any:
    """`jax.jvp`, in only the arguments whose places `tangents` has."""

    def of_moving(moving: dict[int, Any]) -> Any:
        return function(*(moving.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in tangents},), (tangents,))


def has_fixed_shapes(arrays: Any) -> bool:
    return all(isinstance(size, int) for x in jax.tree.leaves(arrays) for size in x.shape)
