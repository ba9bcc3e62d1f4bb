"""One device's experts at work on a list of tokens, forward and backward."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.choice import inner_implementation
from jax_topk._moe.dispatch.api import dispatch
from jax_topk._moe.dispatch.reference import Dispatch, take_or_zero
from jax_topk._moe.matmul import activation, gradients
from jax_topk._moe.matmul.primitive import product_p
from jax_topk._moe.matmul.problem import Factors, Options, Weights
from jax_topk._moe.reduce.primitive import copy_rows, sum_rows


class Tokens(NamedTuple):
    x: jax.Array  # [T, D]
    experts: jax.Array  # int32 [T, k]
    weights: jax.Array  # [T, k]
    residual: jax.Array | None = None  # [T, D]


class Experts(NamedTuple):
    up: tuple[Weights, ...]  # One matrix, or the gate and the linear part.
    down: Weights
    up_bias: tuple[jax.Array, ...]
    down_bias: tuple[jax.Array, ...]  # One, or none.


class Kept(NamedTuple):
    sizes: jax.Array
    slots: jax.Array
    sources: jax.Array
    sums: tuple[jax.Array, ...]  # The activation's input.


def place(experts: jax.Array, count: int, options: Options, **capacity: int | None) -> Dispatch:
    """Where `dispatch` would put each choice, with no rows copied."""
    implementation = inner_implementation(options.implementation)
    return dispatch(experts[:, :0], experts, count, implementation=implementation, **capacity)


def forward(
    tokens: Tokens, experts: Experts, options: Options, rows: int | None, keeps: bool
) -> tuple[jax.Array, Kept]:
    """`options` are the first product's. At most `rows` choices are in range, if that is known."""
    placed = place(tokens.experts, experts.down.shape[0], options, capacity=rows)
    sizes, choices = placed.group_sizes, max(tokens.experts.shape[1], 1)
    # What is kept leaves the program, where jax_debug_nans would look at unwritten rows.
    first = dataclasses.replace(options, choices=choices, keeps_sums=keeps, clears_spare_rows=keeps)
    hidden, sums = product_p(
        Factors((tokens.x,), experts.up, sizes, experts.up_bias, placed.row_sources), first
    )
    second = dataclasses.replace(options, activation=None)
    outputs = product_p(
        Factors((hidden,), (experts.down,), sizes, experts.down_bias), second
    ).result
    y = sum_rows(outputs, placed.slots, options.without_cuda(), tokens.weights, tokens.residual)
    return y, Kept(sizes, placed.slots, placed.row_sources, sums)


def backward(
    tokens: Tokens, experts: Experts, options: Options, kept: Kept, dy: jax.Array, wanted: Any
) -> tuple[Any, Any, Experts]:
    """The gradients of x, of the router's weights, and of the experts that are `wanted`.

    A router weight's is `<dy @ down.T, hidden>`, so the second product need not be made again.
    """
    sizes, slots, sources, sums = kept
    implementation = options.without_cuda()
    assert options.activation is not None

    # These copies live for a product or two, which run faster for not gathering.
    def rows_of(per_token: jax.Array) -> jax.Array:
        return copy_rows(per_token, sources, slots.shape[1], implementation)

    dy_rows = rows_of(dy)
    row_weights = take_or_zero(tokens.weights.ravel(), sources).astype(jnp.float32)
    dhidden = gradients.rows_gradient([dy_rows], [experts.down], sizes, options)
    dsums, row_dweights, weighted_hidden = activation.pull_back_p(
        activation.Operands(sums, dhidden, row_weights),
        activation.Options(options.activation, dy.dtype, implementation),
    )

    dweights = take_or_zero(row_dweights, slots)
    for bias in experts.down_bias:
        chosen = take_or_zero(bias, tokens.experts).astype(jnp.float32)
        dweights += jnp.where(slots < 0, 0, (chosen * dy[:, None].astype(jnp.float32)).sum(-1))

    def matrix_gradient(name: str, is_wanted: Any, rows: Any, dsums: Any, weights: Weights) -> Any:
        if not gradients.is_wanted(name, is_wanted):
            return gradients.no_gradient(weights)
        return gradients.weights_gradient(rows, dsums, weights, sizes, options)

    x_rows = rows_of(tokens.x)
    dexperts = Experts(
        tuple(
            matrix_gradient("up", wanted.up[i], x_rows, dsums[i], up)
            for i, up in enumerate(experts.up)
        ),
        matrix_gradient("down", wanted.down, weighted_hidden, dy_rows, experts.down),
        tuple(
            gradients.bias_gradient(dsums[i], bias, sizes, options)
            for i, bias in enumerate(experts.up_bias)
        ),
        tuple(
            gradients.bias_gradient(dy_rows, bias, sizes, options, row_weights)
            for bias in experts.down_bias
        ),
    )
    dx = sum_rows(gradients.rows_gradient(dsums, experts.up, sizes, options), slots, implementation)
    return dx, dweights.astype(tokens.weights.dtype), dexperts
