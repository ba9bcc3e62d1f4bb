"""The public grouped_matmul."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_topk._core import arguments
from jax_topk._core.placement import whole_on_each_device
from jax_topk._core.pullback import with_pullback
from jax_topk._moe.matmul import activation as activations
from jax_topk._moe.matmul import checks, gradients
from jax_topk._moe.matmul.primitive import IMPLEMENTATIONS, product_p
from jax_topk._moe.matmul.problem import Factors, Options, Product
from jax_topk._moe.reduce.fused import Fused, checked_width
from jax_topk._moe.reduce.reference import round_to
from jax_topk.mx._array import MXArray


def grouped_matmul(
    rows: ArrayLike,
    weights: ArrayLike | MXArray,
    group_sizes: ArrayLike,
    *,
    transposed: bool = False,
    bias: ArrayLike | None = None,
    activation: Fused | None = None,
    out_type: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies each group of rows by its own matrix, as `jax.lax.ragged_dot` does.

    Group e is the next `group_sizes[e]` rows, and gets `activation(rows @ weights[e] + bias[e])`,
    in float32 and rounded once. Rows past the last group give zero.

    >>> rows, weights = jnp.array([[1.0], [2.0], [5.0]]), jnp.array([[[3.0]], [[4.0]]])
    >>> grouped_matmul(rows, weights, jnp.array([1, 1])).ravel()
    Array([3., 8., 0.], dtype=float32)

    Args:
        rows: `[M, K]` of bfloat16, float16 or float32.
        weights: `[E, K, N]` of such a type, or an `mx.MXArray`, which takes the rows' type.
        group_sizes: Integers `[E]`. A negative size counts as 0, and groups are cut at M.
        transposed: Whether `weights` is `[E, N, K]`, as an `mx.MXArray` must be.
        bias: `[E, N]`.
        activation: With `reduction=r`, it turns N columns into N / r.
        out_type: A float dtype. By default that of the product.
        precision: As for `jnp.dot`.
        implementation: "xla", "triton" or "cuda". None picks the fastest.

    Returns:
        `[M, N / r]`. Gradients reach `rows`, float `weights` and `bias`.
    """
    rows = checks.wide_floats("rows", rows)
    if rows.ndim != 2:
        raise ValueError(f"rows must be [M, K], got shape {rows.shape}; batch with jax.vmap")
    transposed = arguments.static_bool("transposed", transposed)
    weights = checks.checked_weights(
        "weights", weights, transposed, rows.shape[1], f"rows of shape {rows.shape}"
    )
    factors = Factors(
        (rows,),
        (weights,),
        _checked_sizes(group_sizes, weights.shape[0]),
        checks.checked_bias("bias", bias, weights, transposed),
    )
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    options = Options(
        factors.product_type() if out_type is None else arguments.float_type("out_type", out_type),
        checks.checked_precision(precision),
        implementation,
        transposed,
        activation,
    )
    checked_width("activation", activation, options.columns(weights), "weights")
    return _grouped_matmul(factors, options)


def _checked_sizes(value: Any, groups: int) -> jax.Array:
    sizes = arguments.integers("group_sizes", value)
    if sizes.shape != (groups,):
        raise ValueError(
            f"group_sizes must have one entry for each of the {groups} matrices, got {sizes.shape}"
        )
    return checks.narrowed_sizes(sizes)


def _forward(factors: Factors, options: Options, keeps: bool) -> Product:
    keeps_sums = keeps and options.activation is not None
    return product_p(factors, dataclasses.replace(options, keeps_sums=keeps_sums))


def _backward(
    factors: Factors, options: Options, sums: tuple[jax.Array, ...], dy: jax.Array, wanted: Any
) -> Factors:
    (rows,), (weights,), sizes = factors[:3]
    if options.activation:
        dtype = jnp.promote_types(dy.dtype, factors.product_type())
        (dy,) = activations.pull_back_p(
            activations.Operands(sums, dy),
            activations.Options(options.activation, dtype, options.without_cuda()),
        ).dsums
    # The tensor cores take both factors in one type.
    dsums = dy.astype(factors.product_type())
    found = gradients.no_gradient(factors)
    if wanted.rows[0]:
        backward = dataclasses.replace(options, out_type=rows.dtype)
        found = found._replace(rows=(gradients.rows_gradient([dsums], [weights], sizes, backward),))
    if gradients.is_wanted("weights", wanted.weights[0]):
        dweights = gradients.weights_gradient(rows, dsums, weights, sizes, options)
        found = found._replace(weights=(dweights,))
    if any(wanted.bias):
        found = found._replace(bias=(gradients.bias_gradient(dy, factors.bias[0], sizes, options),))
    return found


_multiply = with_pullback(_forward, _backward)


@functools.partial(jax.jit, static_argnums=1)
def _grouped_matmul(factors: Factors, options: Options) -> jax.Array:
    factors = whole_on_each_device(factors)
    if options.out_type in arguments.WIDE_TYPES:
        return _multiply(factors, options)
    in_float32 = dataclasses.replace(options, out_type=jnp.dtype(jnp.float32))
    return round_to(_multiply(factors, in_float32), options.out_type)
