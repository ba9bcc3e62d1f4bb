"""Lowers a primitive through a JAX function that is told its platform."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir


def may_be_split(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA's partitioner may yet spread the operands over devices."""
    devices = ctx.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return any(
            size > 1 and name not in devices.manual_axes
            for name, size in devices.mesh.shape.items()
        )
    return not isinstance(devices, mlir.ShardingContext) or devices.num_devices > 1


def lower_by_platform(
    primitive: Primitive, function: Callable[..., Any], *, tells_split: bool = False
) -> None:
    """`function` gets `platform="cpu"`, `"cuda"`, or None for another; and if asked, `is_split`."""

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        params |= {"is_split": may_be_split(ctx)} if tells_split else {}
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands, **params)

    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(
            primitive, functools.partial(rule, platform=platform), platform=platform
        )
