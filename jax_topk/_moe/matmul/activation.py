"""A product's activation in plain XLA, and the operation for its derivative."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.operation import Operation
from jax_topk._core.placement import vary_together
from jax_topk._core.stacked import over_stack, stacked
from jax_topk._core.triton import triton_kernel
from jax_topk._moe.reduce import fused


def activate(activation: fused.Fused | None, sums: Sequence[jax.Array]) -> jax.Array:
    """In float32. Two arrays of sums stand for the interleaving of their columns."""
    block = jnp.stack([part.astype(jnp.float32) for part in sums], -1)
    return fused.apply(activation, block.reshape(block.shape[0], block.shape[1] * len(sums)))


class Operands(NamedTuple):
    """For the result `weights[:, None] * activate(sums)`."""

    sums: tuple[jax.Array, ...]
    dy: jax.Array
    weights: jax.Array | None = None  # float32 [M]


class Options(NamedTuple):
    activation: fused.Fused
    out_type: Any
    implementation: str | None


class PulledBack(NamedTuple):
    dsums: tuple[jax.Array, ...]
    dweights: jax.Array | None  # This and the next are None without weights.
    result: jax.Array | None  # Made again, so that the forward pass need not keep it.


def _reference(operands: Operands, options: Options) -> PulledBack:
    sums = [part.astype(jnp.float32) for part in operands.sums]
    dy, dweights, result = operands.dy.astype(jnp.float32), None, None
    # An empty slice forgets the mesh axes that it varies over.
    activated, pull_back = jax.vjp(
        lambda sums: vary_together(activate(options.activation, sums), dy)[0], sums
    )
    if operands.weights is not None:
        dweights = (dy * activated).sum(1)
        result = (operands.weights[:, None] * activated).astype(options.out_type)
        dy *= operands.weights[:, None]
    return PulledBack(tuple(x.astype(options.out_type) for x in pull_back(dy)[0]), dweights, result)


def _in_triton(operands: Operands, options: Options) -> PulledBack:
    # A user's activation has a derivative only through its reference.
    if not fused.is_swiglu(options.activation):
        return over_stack(lambda one: _reference(one, options), operands)
    from jax_topk._moe.matmul.triton_activation import pull_back

    return PulledBack(*pull_back(*operands, options.activation.args, options.out_type))


pull_back_p = Operation(
    "jax_topk_activation_backward",
    stacked(_reference),
    triton_kernel(_in_triton, is_default=lambda _, options: fused.is_swiglu(options.activation)),
)
