"""Times a whole mixture-of-experts layer, built on jax_topk and in plain JAX."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk
from benchmarks import timing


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


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    sizes = {"tokens": 4096, "width": 2048, "hidden": 768, "experts": 32, "k": 8}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    size = parser.parse_args(arguments)
    x = jax.random.normal(jax.random.key(0), (size.tokens, size.width), jnp.bfloat16)
    weights = make_weights(size.width, size.hidden, size.experts, "bfloat16")

    def with_gradients(function: Callable[..., jax.Array], x: jax.Array, weights: Weights) -> Any:
        output, pull_back = jax.vjp(function, x, weights)
        return pull_back(output)

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; times in microseconds")
    for name, function in (("jax_topk", layer), ("plain JAX", plain_layer)):
        forward = functools.partial(function, k=size.k)
        passes = forward, functools.partial(with_gradients, forward)
        times = timing.measure([timing.compiled_call(run, x, weights) for run in passes])
        print(f"{name:10} forward {times[0]:9.1f}   forward and backward {times[1]:9.1f}")


if __name__ == "__main__":
    main()
