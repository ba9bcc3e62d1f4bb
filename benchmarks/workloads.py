"""Shapes from real models, and kinds of data to fill them with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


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

# Those of the docs' table.
SHAPES = {
    "router-decode": Workload(128, 256, 8),
    "router-32": Workload(65536, 32, 4, "bfloat16"),
    "router-128": Workload(65536, 128, 8),
    "router-256": Workload(65536, 256, 8),
    "router-512": Workload(32768, 512, 10, "bfloat16"),
    "sort-128": Workload(65536, 128, 128),
    "short-1k": Workload(32768, 1024, 32),
    "short-4k": Workload(8192, 4096, 64, "bfloat16"),
    "sae-16k": Workload(4096, 16384, 32, "bfloat16"),
    "sae-32k": Workload(4096, 32768, 64),
    "vocab-1": Workload(1, 128256, 50),
    "vocab-64": Workload(64, 151936, 50),
    "vocab-odd": Workload(64, 50257, 50),
    "vocab-256": Workload(256, 262144, 64, "bfloat16"),
    "beam": Workload(32, 513024, 8),
    "indexer-1": Workload(1, 131072, 2048),
    "indexer-16": Workload(16, 131072, 2048),
    "indexer-64": Workload(64, 131072, 2048),
    "indexer-256": Workload(256, 131072, 2048),
    "indexer-32k": Workload(128, 32768, 2048),
    "indexer-1m": Workload(128, 1048576, 512),
    "prefill-8k": Workload(8192, 8192, 2048),
    "prefill-32k": Workload(4096, 32768, 2048),
    "prefill-bf16": Workload(4096, 65536, 512, "bfloat16"),
    "retrieval": Workload(256, 1000000, 100),
    "giant-row": Workload(1, 134217728, 1024),
    "large-k": Workload(32, 1048576, 16384),
    "gradient-1pct": Workload(1, 16777216, 167772),
}

# These take seconds on a CPU, where some of the others take minutes.
QUICK = ["deepseek-v3-router", "qwen3-sampling", "sparse-attention-decode", "retrieval"]


def _columns(x: Any, xp: Any) -> Any:
    return xp.arange(x.shape[-1], dtype="uint32")[None]


def _lowered_at_strata(normal: Any, _: Any, xp: Any) -> Any:
    """Lowers the vectors that the grid path would sample from float32, if its seed were 0."""
    count = 8192
    share = (2**32 - 1) // count
    luck = np.arange(1, count + 1, dtype="uint32") * np.uint32(0x9E3779B1)
    luck = (luck ^ luck >> 15) * np.uint32(0x85EBCA6B)
    fractions = share * np.arange(count) + (share * luck.astype("int64") >> 32)
    drawn = (normal.shape[-1] // 4 * fractions >> 32).astype("uint32")
    vectors = _columns(normal, xp) // 4
    nearest = xp.asarray(drawn)[xp.minimum(xp.searchsorted(drawn, vectors), count - 1)]
    return xp.where(nearest == vectors, normal - 100, normal)


def _in_runs(normal: Any, _: Any, xp: Any) -> Any:
    return normal[:, _columns(normal, xp)[0] // 16]


# Each is a function of rows of normal and of uniform numbers, and of numpy or jax.numpy.
DATA: dict[str, Callable[[Any, Any, Any], Any]] = {
    "normal": lambda normal, uniform, xp: normal,
    "narrow": lambda normal, uniform, xp: 1 + 1e-3 * uniform,
    "ascending": lambda normal, uniform, xp: uniform.cumsum(-1) / uniform.shape[-1],
    "constant": lambda normal, uniform, xp: xp.ones_like(normal),
    "mostly-zero": lambda normal, uniform, xp: xp.maximum(normal - 2.6, 0),
    "mostly-masked": lambda normal, uniform, xp: xp.where(uniform < 0.005, normal, -np.inf),
    # These three are made to mislead a sample.
    "periodic": lambda normal, uniform, xp: normal + 9 * (_columns(normal, xp) % 8 == 0),
    "runs": _in_runs,
    "lowered": _lowered_at_strata,
}


def make_scores(workload: Workload, data: str = "normal") -> jax.Array:
    @jax.jit
    def make(keys: jax.Array) -> jax.Array:
        shape = workload.rows, workload.n
        numbers = jax.random.normal(keys[0], shape), jax.random.uniform(keys[1], shape)
        return DATA[data](*numbers, jnp).astype(workload.dtype)

    return make(jax.random.split(jax.random.key(0)))
