"""The gradients of a grouped product's operands, from those of its sums."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._moe.matmul.primitive import outer_p, product_p
from jax_topk._moe.matmul.problem import Factors, Options, OuterFactors, Weights
from jax_topk.mx._array import MXArray


def is_wanted(name: str, wanted: Any) -> bool:
    """Whether the gradient of one argument is."""
    if isinstance(wanted, MXArray) and any(jax.tree.leaves(wanted)):
        raise TypeError(
            f"{name} is an MXArray, which has no gradient; put jax.lax.stop_gradient on it"
        )
    return any(jax.tree.leaves(wanted))


def no_gradient(operand: Any) -> Any:
    return jax.tree.map(lambda _: None, operand)


def rows_gradient(
    dsums: Sequence[jax.Array], weights: Sequence[Weights], sizes: jax.Array, options: Options
) -> jax.Array:
    """`options` are the forward product's, but for the `out_type`, which is the gradient's."""
    backward = Options(
        options.out_type,
        options.precision,
        options.without_cuda() if isinstance(weights[0], MXArray) else options.implementation,
        transposed=not options.transposed,
        clears_spare_rows=options.clears_spare_rows,
    )
    return product_p(Factors(tuple(dsums), tuple(weights), sizes), backward).result


def weights_gradient(
    rows: jax.Array, dsums: jax.Array, weights: Any, sizes: jax.Array, options: Options
) -> jax.Array:
    left, right = (dsums, rows) if options.transposed else (rows, dsums)
    backward = Options(weights.dtype, options.precision, options.implementation)
    return outer_p(OuterFactors(left, right, sizes), backward)


def bias_gradient(
    dsums: jax.Array,
    bias: jax.Array,
    sizes: jax.Array,
    options: Options,
    row_weights: jax.Array | None = None,
) -> jax.Array:
    """Each group's sum of its rows, as an outer product with one column."""
    weights = (
        jnp.ones_like(dsums, shape=dsums.shape[:1])
        if row_weights is None
        else row_weights.astype(dsums.dtype)
    )
    backward = Options(bias.dtype, lax.Precision.HIGHEST, options.without_cuda())
    return outer_p(OuterFactors(weights[:, None], dsums, sizes), backward)[:, 0]
