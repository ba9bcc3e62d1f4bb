"""Replaces the lowering of one of JAX's primitives, and keeps JAX's own for what we leave."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_topk._core.primitive import split_count

# A rule that binds its own primitive would meet itself again, so it lowers that for another
# platform. For these primitives, JAX has the same rules there as on CUDA and on a CPU.
_UNTOUCHED_PLATFORM = "rocm"


class Call(NamedTuple):
    """One use of the primitive."""

    operands: Sequence[Any]  # Their types.
    results: Sequence[Any]
    params: dict[str, Any]
    platform: str
    devices: int  # Over which XLA may spread it.


# Gives a function from the operands to all the results, or None to leave the call to JAX.
Replacer = Callable[[Call], Callable[..., Sequence[jax.Array]] | None]


def take_over(primitive: Primitive, platform: str, replacer: Replacer) -> None:
    plain_context = jax.make_jaxpr(jax.lax.neg)(0.0).eqns[0].ctx

    def lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        is_on_host = platform not in ctx.module_context.platforms  # By `compute_on`.
        if not is_on_host and not ctx.module_context.lowering_parameters.for_export:
            call = Call(ctx.avals_in, ctx.avals_out, params, platform, split_count(ctx))
            if replacement := replacer(call):
                return mlir.lower_fun(replacement)(ctx, *values)

        own = mlir.lower_fun(
            functools.partial(primitive.bind, **params), primitive.multiple_results
        )
        with contextlib.ExitStack() as stack:
            if is_on_host:  # Its context would choose the CPU's rule, whatever the platform.
                mesh = jax.sharding.get_abstract_mesh()
                stack.enter_context(plain_context.manager)
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            return own(ctx.replace(platforms=[_UNTOUCHED_PLATFORM]), *values)

    mlir.register_lowering(primitive, lower, platform=platform)
