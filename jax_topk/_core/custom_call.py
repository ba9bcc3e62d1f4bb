"""Calls an FFI handler, where it has batch axes in a way that XLA can split along them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk._core.primitive import define_primitive, has_fixed_shapes, split_count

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
    if has_fixed_shapes(results):
        rule = _sharding_rule(operands, results, batch_rank)
        extra["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return extra


def _smallest_batch(own: tuple[int, ...], batch: tuple[int, ...]) -> tuple[int, ...]:
    """What a handler takes for a first operand: some first and some last axes may stay at 1."""
    if isinstance(count := math.prod(batch), int) and count >= 2**31:
        return batch
    full = [axis for axis, size in enumerate(own) if size != 1]
    return tuple(
        size if full and full[0] <= axis <= full[-1] else 1 for axis, size in enumerate(batch)
    )


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Any,
    batch_rank: int,
    shared: int,
    in_words: bool,
    attributes: Any,
) -> Any:
    # XLA splits every operand of a call, so what rows share is repeated for each. Where nothing can
    # be split, the call declares no batch axes instead.
    batch, is_split = results[0].shape[:batch_rank], split_count(ctx) > 1
    types: Any = ctx.avals_in
    own = len(operands) - shared
    shapes = [(*batch, *x.shape[batch_rank:]) for x in types[:own]]
    shapes += [(*batch, *x.shape) if is_split else x.shape for x in types[own:]]
    if not is_split:
        least = _smallest_batch(types[0].shape[:batch_rank], batch)
        shapes[0] = (*least, *shapes[0][batch_rank:])
        if in_words:
            for i, x in enumerate(types[1:], 1):
                shapes[i] = x.shape if all(size == 1 for size in x.shape[:-1]) else shapes[i]

    def repeated(*arrays: jax.Array) -> list[jax.Array]:
        copies = list(map(jnp.broadcast_to, arrays, shapes))
        if in_words and is_split:  # As one array, they cost one launch between them.
            copies[1:] = [jnp.concatenate(copies[1:], -1)]
        count = len(copies) if is_split else own
        return _call(
            target,
            copies[:count],
            results,
            batch_rank,
            copies[count:],
            in_words,
            **dict(attributes),
        )

    if shapes != [x.shape for x in types] or (shared and is_split):
        return mlir.lower_fun(repeated, multiple_results=True)(ctx, *operands)
    is_shared = shared or any(shape[:batch_rank] != batch for shape in shapes)
    extra = _partitioning(types, results, 0 if is_shared else batch_rank)
    return jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *operands, **dict(attributes))


_call_p = define_primitive("jax_topk_custom_call", lambda *_, results, **__: results, _lower)


def _call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    batch_rank: int,
    shared: Sequence[jax.Array] = (),
    in_words: bool = False,
    **attrs: Any,
) -> list[jax.Array]:
    return _call_p.bind(
        *operands,
        *shared,
        shared=len(shared),
        in_words=in_words,
        target=target,
        results=tuple(results),
        batch_rank=batch_rank,
        attributes=tuple(attrs.items()),
    )


def partitionable_call(target: str) -> functools.partial[list[jax.Array]]:
    """Returns `call(operands, result_types, batch_rank, **attributes)`, for use in a lowering.

    `shared=` adds operands that have no batch axes. The handler gets them as they are, or repeated.
    `in_words=True` says that those after the first are `[*batch, words]`, and that the handler
    takes them joined or apart, and each for every row or once for all.
    """
    TARGETS.append(target)
    jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return functools.partial(_call, target)


def whole_call(target: str) -> Callable[..., Sequence[jax.Array]]:
    """Returns `call(operands, result_types, **attributes)`, for a handler that XLA cannot split."""
    TARGETS.append(target)
    return lambda operands, results, **attrs: jax.ffi.ffi_call(target, results)(*operands, **attrs)
