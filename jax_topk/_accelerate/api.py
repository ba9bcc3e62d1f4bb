"""The public accelerate."""

import functools

import jax
from jax import lax

from jax_topk._accelerate import ragged_dot, selections
from jax_topk._accelerate.takeover import take_over


def accelerate() -> None:
    """From now on, runs JAX's own operations on our kernels, in every library of this process.

    `lax.top_k`, `lax.approx_max_k` and `lax.approx_min_k` become `top_k` on CUDA and on a CPU, and
    `lax.ragged_dot` and its gradients become `grouped_matmul` on CUDA. What was compiled earlier is
    compiled again. `jax.export` is not affected, and a second call does nothing.

    >>> accelerate()
    >>> jax.lax.top_k(jnp.array([1.0, 7.0, 3.0]), 2)[1]
    Array([1, 2], dtype=int32)
    """
    _accelerate_once()


@functools.cache
def _accelerate_once() -> None:
    for platform in ("cpu", "cuda"):
        take_over(lax.top_k_p, platform, selections.for_top_k)
        take_over(lax.approx_top_k_p, platform, selections.for_approx_top_k)
    take_over(ragged_dot.primitive(), "cuda", ragged_dot.for_ragged_dot)
    jax.clear_caches()
