"""One checked call of top_k_dot, as the primitive and the kernels see it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Selection = tuple[jax.Array, jax.Array]


class Queries(NamedTuple):
    vectors: jax.Array  # [Q, H, D]. With no head weights, H is 1.
    head_weights: jax.Array | None = None  # float32 [Q, H]
    # int32 [Q], both or neither: a window within the keys.
    begin: jax.Array | None = None
    end: jax.Array | None = None


class Keys(NamedTuple):
    vectors: jax.Array  # [n, D]
    bias: jax.Array | None = None  # float32 [n]

    def bytes_each(self) -> int:
        return self.vectors.shape[-1] * self.vectors.dtype.itemsize


class Search(NamedTuple):
    queries: Queries
    keys: Keys

    def product_type(self) -> np.dtype:
        return jnp.promote_types(self.queries.vectors.dtype, self.keys.vectors.dtype)


class Options(NamedTuple):
    k: int
    is_sorted: bool
    precision: Any
    implementation: str | None


def window_of(queries: Queries) -> dict[str, Any]:
    """As top_k takes it."""
    if queries.begin is None or queries.end is None:
        return {}
    return {"starts": queries.begin, "lengths": queries.end - queries.begin}
