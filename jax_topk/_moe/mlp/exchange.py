"""Takes tokens to the devices that hold their experts, and brings back what those make of them."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._moe.dispatch.reference import Dispatch, take_or_zero
from jax_topk._moe.matmul.problem import Options
from jax_topk._moe.mlp.experts import Tokens, place
from jax_topk._moe.reduce.primitive import copy_rows, sum_rows


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Either every token goes to every device, or each choice to its own, in `capacity` rows."""

    axis_name: Hashable
    own_experts: int
    options: Options
    by_choice: Dispatch | None

    def _swap(self, rows: jax.Array) -> jax.Array:
        return lax.all_to_all(rows, self.axis_name, 0, 0, tiled=True)

    def send_rows(self, per_token: jax.Array) -> jax.Array:
        if self.by_choice is None:
            return lax.all_gather(per_token, self.axis_name, tiled=True)
        sources, choices = self.by_choice.row_sources, self.by_choice.slots.shape[1]
        return self._swap(copy_rows(per_token, sources, choices, self.options.without_cuda()))

    def _send_choices(self, per_choice: jax.Array) -> jax.Array:
        if self.by_choice is None:
            return self.send_rows(per_choice)
        return self._swap(take_or_zero(per_choice.ravel(), self.by_choice.row_sources))[:, None]

    def send(self, tokens: Tokens) -> Tokens:
        """The experts are then numbered from this device's first."""
        # Counted from 1 on the way, since a row that carries no choice is zero.
        experts = self._send_choices(tokens.experts + 1) - 1
        first = lax.axis_index(self.axis_name) * self.own_experts
        return Tokens(self.send_rows(tokens.x), experts - first, self._send_choices(tokens.weights))

    def sum_back(self, rows: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        """The transpose of `send_rows`."""
        if self.by_choice is None:
            devices = lax.axis_size(self.axis_name)
            slots = lax.iota(jnp.int32, rows.shape[0]).reshape(devices, rows.shape[0] // devices).T
        else:
            slots = self.by_choice.slots
        return sum_rows(self._swap(rows), slots, self.options.without_cuda(), residual=residual)

    def return_choices(self, per_choice: jax.Array) -> jax.Array:
        if self.by_choice is None:
            return self.sum_back(per_choice)
        return take_or_zero(self._swap(per_choice)[:, 0], self.by_choice.slots)


def plan_exchange(
    tokens: Tokens, own_experts: int, axis_name: Any, capacity: int | None, options: Options
) -> tuple[Tokens, Exchange | None, int | None]:
    """The tokens without the choices past `capacity`, how they travel, and how many can arrive."""
    devices = 1 if axis_name is None else lax.axis_size(axis_name)
    count, choices = tokens.experts.shape
    is_fixed = isinstance(count, int) and isinstance(capacity, int)
    by_choice = max_rows = None
    if capacity is not None and not (is_fixed and capacity >= count * choices):
        owners = tokens.experts // max(own_experts, 1)
        placed = place(owners, devices, options, expert_capacity=capacity)
        tokens = tokens._replace(experts=jnp.where(placed.slots < 0, -1, tokens.experts))
        # An empty array that is kept for the backward pass of a shard_map crashes jax 0.11.2.
        max_rows = jax.core.max_dim(devices * capacity, 1)
        # Otherwise sending each token once, to everyone, is less traffic.
        if capacity != 0 and (not is_fixed or capacity < count):
            by_choice = placed
    exchange = None if axis_name is None else Exchange(axis_name, own_experts, options, by_choice)
    return tokens, exchange, max_rows
