"""Calls an FFI handler, where it has batch axes in a way that XLA can split along them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk._core.rowwise import new_primitive

TARGETS: list[str] = []


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> str:
    """Shardy's rule: the batch axes are shared, and every other axis stays whole."""
    sizes = list(operands[0].shape[:batch_rank])

    def factor(number: int) -> str:
        return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch_rank)
        sizes.extend(aval.shape[batch_rank:])
        return f"[{', '.join(map(factor, [*range(batch_rank), *own]))}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (operands, results))
    listed = ", ".join(f"{factor(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(batch_rank, len(sizes))))
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{whole}}}, custom>"


def _partitioning(
    operands: Sequence[Any], results: Sequence[Any], batch_rank: int
) -> dict[str, Any]:
    batch_axes: dict[str, Any] = {"num_batch_dims": ir.StringAttr.get(str(batch_rank))}
    extra: dict[str, Any] = {"mhlo.frontend_attributes": ir.DictAttr.get(batch_axes)}
    # The rule holds sizes, so a symbolic shape goes without.
    if all(isinstance(size, int) for aval in results for size in aval.shape):
        rule = _sharding_rule(operands, results, batch_rank)
        extra["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return extra


def _may_be_split(ctx: mlir.LoweringRuleContext) -> bool:
    devices = ctx.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return any(
            size > 1 and name not in devices.manual_axes
            for name, size in devices.mesh.shape.items()
        )
    return not isinstance(devices, mlir.ShardingContext) or devices.num_devices > 1


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Any,
    batch_rank: int,
    shared: int,
    attributes: Any,
) -> Any:
    # XLA splits every operand of a call, so one that the rows share is repeated for each. Where
    # nothing can be split, the call declares no batch axes instead.
    def repeated(*arrays: jax.Array) -> list[jax.Array]:
        copies = [lax.broadcast(x, arrays[0].shape[:batch_rank]) for x in arrays[-shared:]]
        return _call(target, [*arrays[:-shared], *copies], results, batch_rank, **dict(attributes))

    if shared and _may_be_split(ctx):
        return mlir.lower_fun(repeated, multiple_results=True)(ctx, *operands)
    extra = _partitioning(ctx.avals_in, results, 0 if shared else batch_rank)
    return jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *operands, **dict(attributes))


_call_p = new_primitive("jax_topk_custom_call", lambda *_, results, **__: results)
mlir.register_lowering(_call_p, _lower)


def _call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    batch_rank: int,
    shared: Sequence[jax.Array] = (),
    **attrs: Any,
) -> list[jax.Array]:
    return _call_p.bind(
        *operands,
        *shared,
        shared=len(shared),
        target=target,
        results=tuple(results),
        batch_rank=batch_rank,
        attributes=tuple(attrs.items()),
    )


def partitionable_call(target: str) -> functools.partial[list[jax.Array]]:
    """Returns `call(operands, result_types, batch_rank, **attributes)`, for use in a lowering.

    `shared=` adds operands that have no batch axes. The handler gets them as they are, or repeated.
    """
    TARGETS.append(target)
    jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return functools.partial(_call, target)


def whole_call(target: str) -> Callable[..., Sequence[jax.Array]]:
    """Returns `call(operands, result_types, **attributes)`, for a handler that XLA cannot split."""
    TARGETS.append(target)
    return lambda operands, results, **attrs: jax.ffi.ffi_call(target, results)(*operands, **attrs)
