"""Rows of logits that are whole, or split evenly over a mesh axis."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.choice import inner_implementation
from jax_topk._core.mesh_axis import side_by_side
from jax_topk._core.rows import columns_of
from jax_topk._select.gather import take_or
from jax_topk._select.top_k.primitive import select_rows
from jax_topk._select.top_k.split import select_split_rows


class Vocabulary(NamedTuple):
    """Its methods take this device's part of the rows, and give what all devices share."""

    size: int
    axis_name: Hashable | None

    def own_tokens(self, part: jax.Array) -> jax.Array:
        """Each entry's, as int32 that broadcast against `part`."""
        return columns_of(part) + self._first(part)

    def _first(self, part: jax.Array) -> jax.Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name) * part.shape[-1]

    def _over_devices(self, x: jax.Array) -> jax.Array:
        return x if self.axis_name is None else lax.psum(x, self.axis_name)

    def sum(self, part: jax.Array) -> jax.Array:
        return self._over_devices(part.sum(-1, dtype=part.dtype, keepdims=True))

    def take(self, part: jax.Array, tokens: jax.Array) -> jax.Array:
        """Zero for a token that is out of range."""
        places = tokens - self._first(part)
        places = jnp.where((tokens >= 0) & (places < part.shape[-1]), places, -1)
        return self._over_devices(take_or(part, places, jnp.zeros((), part.dtype)))

    def best(
        self, part: jax.Array, k: int, implementation: str | None
    ) -> tuple[jax.Array, jax.Array]:
        inner = inner_implementation(implementation)
        if self.axis_name is None:
            return select_rows(part, k, largest=True, implementation=inner)
        return select_split_rows(
            part,
            k,
            axis_name=self.axis_name,
            starts=None,
            lengths=None,
            largest=True,
            is_sorted=True,
            implementation=inner,
        )

    def whole(self, part: jax.Array) -> jax.Array:
        return side_by_side(part, self.axis_name)
