"""Shapes from real models, and kinds of data to fill them with."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Workload(NamedTuple):
    rows: int
    n: int
    k: int
    dtype: str = "float32"


WORKLOADS = {
    "deepseek-v3-router-decode": Workload(128, 256, 8),
    "deepseek-v3-router": Workload(16384, 256, 8),
    "gpt-oss-router": Workload(65536, 32, 4, "bfloat16"),
    "qwen3-next-router": Workload(32768, 512, 10, "bfloat16"),
    "sparse-autoencoder": Workload(4096, 16384, 32, "bfloat16"),
    "llama-3-sampling": Workload(1, 128256, 50),
    "qwen3-sampling": Workload(64, 151936, 50),
    "gemma-3-sampling": Workload(256, 262144, 64, "bfloat16"),
    "sparse-attention-decode": Workload(16, 131072, 2048),
    "sparse-attention-prefill": Workload(4096, 32768, 2048),
    "retrieval": Workload(64, 1_000_000, 100),
    "gradient-compression": Workload(1, 2**24, 167_772),
}

# These take seconds on a CPU, where some of the others take minutes.
QUICK = ["deepseek-v3-router", "qwen3-sampling", "sparse-attention-decode", "retrieval"]

# Each is a function of normal and of uniform numbers.
DATA: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "normal": lambda normal, uniform: normal,
    "narrow": lambda normal, uniform: 1 + 1e-3 * uniform,
    "ascending": lambda normal, uniform: uniform.cumsum(-1),
    "constant": lambda normal, uniform: jnp.ones_like(normal),
    "mostly-zero": lambda normal, uniform: jax.nn.relu(normal - 2.6),
    "mostly-masked": lambda normal, uniform: jnp.where(uniform < 0.005, normal, -jnp.inf),
}


def make_scores(workload: Workload, data: str = "normal") -> jax.Array:
    @jax.jit
    def make(keys: jax.Array) -> jax.Array:
        shape = workload.rows, workload.n
        scores = DATA[data](jax.random.normal(keys[0], shape), jax.random.uniform(keys[1], shape))
        return scores.astype(workload.dtype)

    return make(jax.random.split(jax.random.key(0)))
