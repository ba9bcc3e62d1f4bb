"""The layer on this device's tokens, with its backward pass."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_topk._core.pullback import with_pullback
from jax_topk._moe.matmul.problem import Options
from jax_topk._moe.mlp import experts as local
from jax_topk._moe.mlp.exchange import Exchange, plan_exchange
from jax_topk._moe.mlp.experts import Experts, Kept, Tokens

Operands = tuple[Tokens, Experts]


class Settings(NamedTuple):
    options: Options  # The first product's.
    axis_name: Hashable | None
    capacity: int | None


def _plan(operands: Operands, settings: Settings) -> tuple[Tokens, Exchange | None, int | None]:
    tokens, experts = operands
    options, axis_name, capacity = settings
    return plan_exchange(tokens, experts.down.shape[0], axis_name, capacity, options)


def _forward(operands: Operands, settings: Settings, keeps: bool) -> tuple[jax.Array, Kept]:
    tokens, exchange, rows = _plan(operands, settings)
    if exchange is None:
        return local.forward(tokens, operands[1], settings.options, rows, keeps)
    y, kept = local.forward(exchange.send(tokens), operands[1], settings.options, rows, keeps)
    return exchange.sum_back(y, tokens.residual), kept


def _backward(
    operands: Operands, settings: Settings, kept: Kept, dy: jax.Array, wanted: Operands
) -> tuple[Any, Experts]:
    tokens, exchange, _ = _plan(operands, settings)
    # Or XLA could make the backward pass's copies of x in the forward pass, and keep them.
    x, dy = lax.optimization_barrier((tokens.x, dy))
    tokens, experts, options = tokens._replace(x=x), operands[1], settings.options
    if exchange is None:
        dx, dweights, dexperts = local.backward(tokens, experts, options, kept, dy, wanted[1])
    else:
        dx, dweights, dexperts = local.backward(
            exchange.send(tokens), experts, options, kept, exchange.send_rows(dy), wanted[1]
        )
        dx, dweights = exchange.sum_back(dx), exchange.return_choices(dweights)
    dresidual = None if tokens.residual is None else dy.astype(tokens.residual.dtype)
    return tokens._replace(x=dx, weights=dweights, residual=dresidual), dexperts


layer = with_pullback(_forward, _backward)
