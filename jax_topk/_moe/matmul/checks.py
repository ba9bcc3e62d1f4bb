"""The checks of arguments that grouped_matmul and expert_mlp share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core import arguments
from jax_topk._moe.matmul.problem import Weights
from jax_topk.mx._array import MXArray

_SAME_PRECISION = {
    lax.DotAlgorithmPreset.DEFAULT: lax.Precision.DEFAULT,
    lax.DotAlgorithmPreset.F32_F32_F32: lax.Precision.HIGHEST,
}
_PRECISIONS = lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST


def wide_floats(name: str, value: Any) -> jax.Array:
    array = arguments.float_array(name, value)
    if array.dtype not in arguments.WIDE_TYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {array.dtype}")
    arguments.check_axis_lengths(name, array.shape)
    return array


def checked_weights(name: str, value: Any, transposed: bool, depth: int, source: str) -> Weights:
    """`source` says where their `depth` comes from."""
    is_mx = isinstance(value, MXArray)
    weights = MXArray(value.data, value.scales) if is_mx else wide_floats(name, value)
    if is_mx and not transposed:
        raise ValueError(
            f"{name} is an MXArray, whose blocks run along its last axis, so it needs "
            "transposed=True and the shape [E, N, K]"
        )
    if len(weights.shape) != 3 or weights.shape[2 if transposed else 1] != depth:
        layout = f"[E, N, {depth}]" if transposed else f"[E, {depth}, N]"
        raise ValueError(
            f"{name} must be {layout} with transposed={transposed}, to match {source}, "
            f"got shape {weights.shape}"
        )
    return weights


def checked_bias(
    name: str, value: Any, weights: Weights, transposed: bool
) -> tuple[jax.Array, ...]:
    """One bias, or none."""
    shape = weights.shape[0], weights.shape[1 if transposed else 2]
    bias = arguments.shaped_floats(name, value, shape, "[E, N]")
    return () if bias is None else (bias,)


def narrowed_sizes(sizes: Any) -> jax.Array:
    """As int32, without wrapping round."""
    if jnp.iinfo(sizes.dtype).max >= arguments.AXIS_LIMIT:
        xp = np if isinstance(sizes, np.ndarray) else jnp
        sizes = xp.clip(sizes, 0, arguments.AXIS_LIMIT - 1)
    return jnp.asarray(sizes.astype(jnp.int32))


def plain_precision(parameter: Any) -> Any:
    """From that of a dot's primitive, to a `lax.Precision` or else an algorithm."""
    if isinstance(parameter, tuple):
        return max(parameter, key=_PRECISIONS.index)
    return _SAME_PRECISION.get(parameter, parameter or lax.Precision.DEFAULT)


@functools.lru_cache(maxsize=64)
def _precision_of_dot(precision: Any, default: Any) -> Any:
    del default  # It is read below, and is here for the cache.
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    program = jax.make_jaxpr(functools.partial(lax.dot, precision=precision))(matrix, matrix)
    return plain_precision(program.eqns[-1].params["precision"])


def checked_precision(precision: Any) -> Any:
    """What `jnp.dot` would use here: a `lax.Precision`, or an algorithm."""
    config: Any = jax.config
    try:
        return _precision_of_dot(precision, config.jax_default_matmul_precision)
    except (TypeError, ValueError) as error:
        raise ValueError(f"precision must be one that jnp.dot takes, got {precision!r}") from error
