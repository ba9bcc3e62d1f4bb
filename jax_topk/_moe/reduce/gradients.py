"""Derivatives of reduce_grouped with a float result."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.arguments import WIDE_TYPES
from jax_topk._core.pullback import with_pullback
from jax_topk._moe.reduce import fused
from jax_topk._moe.reduce.primitive import BackwardOptions, backward_p, float_sum_p
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk.mx._array import MXArray


def _forward(operands: Operands, options: Options, keeps: bool) -> tuple[jax.Array, None]:
    return float_sum_p(operands, options), None


def _backward(operands: Operands, options: Options, _: None, dy: Any, wanted: Any) -> Operands:
    if isinstance(operands.x, MXArray) and any(jax.tree.leaves(wanted.x)):
        raise TypeError("x is an MXArray, which has no gradient; put jax.lax.stop_gradient on it")
    if dy.dtype not in WIDE_TYPES or options.epilogue:
        dy = dy.astype(jnp.float32)
    if epilogue := options.epilogue:
        # Computing the epilogue's input again costs less than keeping it in float32.
        plain = dataclasses.replace(options, epilogue=None, out_type=jnp.dtype(jnp.float32))
        total = reduce_to_floats(operands, plain)
        dy = jax.vjp(lambda block: fused.apply(epilogue, block), total)[1](dy)[0]
    flags = Gradients(*(flag is True for flag in (wanted.x, wanted.weights, wanted.scale)))
    gradients = Gradients(None, None, None)
    if any(flags):
        gradients = backward_p(
            (operands._replace(residual=None), dy), BackwardOptions(options, flags)
        )
    residual = operands.residual
    return Operands(
        gradients.x if flags.x else jax.tree.map(lambda _: None, operands.x),
        None,
        gradients.weights,
        gradients.scale,
        None if residual is None else dy.astype(residual.dtype),
    )


reduce_to_floats = with_pullback(_forward, _backward)
