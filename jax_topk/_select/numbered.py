"""Selection among entries that already have indices, as merging needs."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.bits import to_bits
from jax_topk._select.gather import pad_to, take_exactly, take_or
from jax_topk._select.top_k.primitive import select_rows


def select_numbered(
    values: jax.Array,
    indices: jax.Array,
    k: int,
    *,
    largest: bool,
    implementation: str | None,
    is_sorted: bool = True,
    are_rising: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """A negative index is padding. `are_rising` promises none, and indices in ascending order."""
    if indices.shape[-1] == 0:
        return pad_to(values, indices, k, largest)
    # The zero makes vmap map the indices wherever it maps the values, as a sharded gather needs.
    indices += (to_bits(values) & 0).astype(jnp.int32)
    options: dict[str, Any] = {"implementation": implementation}
    if not are_rising:
        # As unsigned numbers, the indices of padding come last.
        rising, order = select_rows(
            indices.astype(jnp.uint32), indices.shape[-1], largest=False, **options
        )
        options["lengths"] = (indices >= 0).sum(-1, dtype=jnp.int32)
        values, indices = take_exactly(values, order, largest), rising.astype(jnp.int32)
    values, places = select_rows(values, k, largest=largest, is_sorted=is_sorted, **options)
    return values, take_or(indices, places, -1)
