"""Selection among entries that already have indices, as merging needs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import bit_width, to_bits
from jax_topk._select import tuning
from jax_topk._select.gather import pad_to, take_exactly, take_or
from jax_topk._select.keys import to_keys
from jax_topk._select.top_k.primitive import select_rows

_WORST = np.uint32(2**32 - 1)


def _unordered_winners(
    values: jax.Array, indices: jax.Array, k: int, largest: bool, implementation: str | None
) -> tuple[jax.Array, jax.Array]:
    """One selection finds the last winner's key, and a second the lowest indices of its ties."""

    def select(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        return select_rows(keys, k, largest=False, is_sorted=False, implementation=implementation)

    keys = jnp.where(indices < 0, _WORST, to_keys(lax.stop_gradient(values), largest))
    last = select(keys)[0].max(-1, keepdims=True)
    ranks = jnp.where(keys < last, np.uint32(0), indices.astype(jnp.uint32) + 1)
    places = select(jnp.where((keys > last) | (indices < 0), _WORST, ranks))[1]
    return take_exactly(values, places, largest), take_or(indices, places, -1)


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
    n = indices.shape[-1]
    is_long = n >= max(tuning.MIN_NUMBERED_TO_THIN, k * tuning.NUMBERED_PER_WINNER_TO_THIN)
    if is_long and k > 0 and not are_rising and bit_width(values.dtype) <= 32:
        values, indices = _unordered_winners(values, indices, k, largest, implementation)
    if not are_rising:
        # As unsigned numbers, the indices of padding come last.
        rising, order = select_rows(
            indices.astype(jnp.uint32), indices.shape[-1], largest=False, **options
        )
        options["lengths"] = (indices >= 0).sum(-1, dtype=jnp.int32)
        values, indices = take_exactly(values, order, largest), rising.astype(jnp.int32)
    values, places = select_rows(values, k, largest=largest, is_sorted=is_sorted, **options)
    return values, take_or(indices, places, -1)
