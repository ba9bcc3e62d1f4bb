"""A whole mixture-of-experts layer, built on jax_topk and in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk


class Weights(NamedTuple):
    router: jax.Array  # [D, E]
    up: jax.Array  # [E, D, H]
    down: jax.Array  # [E, H, D]


def make_weights(width: int, hidden: int, experts: int, dtype: str) -> Weights:
    shapes = (width, experts), (experts, width, hidden), (experts, hidden, width)
    keys = jax.random.split(jax.random.key(1), 3)
    return Weights(
        *(
            jax.random.normal(key, shape, dtype) * shape[-2] ** -0.5
            for key, shape in zip(keys, shapes, strict=True)
        )
    )


def _logits(x: jax.Array, weights: Weights) -> jax.Array:
    return jnp.dot(x, weights.router, preferred_element_type=jnp.float32)


def _run_experts(rows: jax.Array, weights: Weights, sizes: jax.Array) -> jax.Array:
    return lax.ragged_dot(jax.nn.silu(lax.ragged_dot(rows, weights.up, sizes)), weights.down, sizes)


def layer(x: jax.Array, weights: Weights, k: int, first_expert: int | jax.Array = 0) -> jax.Array:
    """Where `weights` has only the experts from `first_expert` on, this is their share of it."""
    gates, experts = jax_topk.route(_logits(x, weights), k)
    sent = jax_topk.dispatch(x, experts - first_expert, len(weights.up))
    return jax_topk.reduce_grouped(
        _run_experts(sent.rows, weights, sent.group_sizes), sent.slots, gates
    )


def plain_layer(x: jax.Array, weights: Weights, k: int) -> jax.Array:
    best, experts = lax.top_k(_logits(x, weights), k)
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=len(weights.up))
    rows = _run_experts(x[order // k], weights, sizes)[jnp.argsort(order).reshape(experts.shape)]
    return (rows * jax.nn.softmax(best)[..., None]).sum(1).astype(x.dtype)
