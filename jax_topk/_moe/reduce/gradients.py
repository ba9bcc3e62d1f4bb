"""Reverse-mode derivatives of reduce_grouped with a float result."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_topk._core.arguments import WIDE_TYPES
from jax_topk._moe.reduce import fused
from jax_topk._moe.reduce.primitive import backward_p, forward_p
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk.mx._array import MXArray


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    gradients: Gradients
    residual: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def reduce_to_floats(operands: Operands, options: Options) -> jax.Array:
    return forward_p(operands, options)


def _forward(marked: Operands, options: Options) -> tuple[jax.Array, tuple[Operands, _Wanted]]:
    def is_wanted(operand: Any) -> bool:
        return any(leaf.perturbed for leaf in jax.tree.leaves(operand))

    if isinstance(marked.x, MXArray) and is_wanted(marked.x):
        raise TypeError("x is an MXArray, which has no gradient; put jax.lax.stop_gradient on it")
    operands = custom_vjp_primal_tree_values(marked)
    gradients = Gradients(*map(is_wanted, (marked.x, marked.weights, marked.scale)))
    wanted = _Wanted(gradients, is_wanted(marked.residual))
    return reduce_to_floats(operands, options), (operands, wanted)


def _backward(options: Options, saved: tuple[Operands, _Wanted], dy: Any) -> tuple[Operands]:
    operands, wanted = saved
    if isinstance(dy, SymbolicZero):
        return (Operands(None),)
    if dy.dtype not in WIDE_TYPES or options.epilogue:
        dy = dy.astype(jnp.float32)
    if epilogue := options.epilogue:
        # Computing the epilogue's input again costs less than keeping it in float32.
        plain = dataclasses.replace(options, epilogue=None, out_type=jnp.dtype(jnp.float32))
        total = reduce_to_floats(operands, plain)
        dy = jax.vjp(lambda block: fused.apply(epilogue, block), total)[1](dy)[0]
    gradients = Gradients(None, None, None)
    if any(wanted.gradients):
        gradients = backward_p((operands._replace(residual=None), dy), (options, wanted.gradients))
    residual = operands.residual
    dresidual = dy.astype(residual.dtype) if residual is not None and wanted.residual else None
    return (Operands(gradients.x, None, gradients.weights, gradients.scale, dresidual),)


reduce_to_floats.defvjp(_forward, _backward, symbolic_zeros=True)
