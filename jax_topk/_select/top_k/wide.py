"""top_k of 64-bit types, from selections of 32-bit keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.rows import columns_of
from jax_topk._core.rowwise import has_rows_up_to
from jax_topk._select.gather import take_exactly, take_or, values_of_keys
from jax_topk._select.keys import to_keys
from jax_topk._select.top_k.tuning import tuning

_WORST_WORD = np.uint32(2**32 - 1)
_MIDDLE_WORD = np.uint32(2**31)  # A radix select tells it from 0 and the worst by its first digit.
Select = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # The k smallest of uint32 rows.


def best_first(rows: jax.Array, select: Select, largest: bool) -> tuple[jax.Array, jax.Array]:
    """`select` must give its winners best first too.

    The winners by high word alone are right but for the last one's ties, of which they have the
    earliest. So the best later ties by low word join them, and a sort of both picks the winners.
    """
    keys = to_keys(rows, largest)
    high = (keys >> 32).astype(jnp.uint32)
    best_high, early = select(high)
    k, last = early.shape[-1], to_bits(early[..., -1:])
    is_late_tie = (high == best_high[..., -1:]) & (to_bits(columns_of(rows)) > last)
    # A late tie whose low word is the worst loses to all the early ones, like any other entry.
    best_low, late = select(jnp.where(is_late_tie, keys.astype(jnp.uint32), _WORST_WORD))
    indices = jnp.concatenate([early, jnp.where(best_low < _WORST_WORD, late, -1)], -1)
    keys = take_or(keys, indices, np.uint64(2**64 - 1))
    keys, indices = (part[..., :k] for part in lax.sort((keys, indices), num_keys=1))
    return values_of_keys(keys, indices, rows.dtype, largest), indices


def _beside(last: jax.Array, keys: jax.Array, if_equal: jax.typing.ArrayLike) -> jax.Array:
    return jnp.where(keys == last, if_equal, jnp.where(keys < last, np.uint32(0), _WORST_WORD))


def by_index(rows: jax.Array, select: Select, largest: bool) -> tuple[jax.Array, jax.Array]:
    """`select` must give its winners by index too. Nothing is sorted.

    Two selections find the words of the last winner's key. The third only tells whether a key is
    ahead of that one, equal to it or behind it.
    """

    def last_winner(words: jax.Array) -> jax.Array:
        return select(words)[0].max(-1, keepdims=True)

    keys = to_keys(rows, largest)
    high, low = (keys >> 32).astype(jnp.uint32), keys.astype(jnp.uint32)
    last_high = last_winner(high)
    last_low = last_winner(_beside(last_high, high, low))
    indices = select(_beside(last_high, high, _beside(last_low, low, _MIDDLE_WORD)))[1]
    return take_exactly(rows, indices, largest), indices


def by_index_after_a_sort(
    rows: jax.Array, k: int, select: Select, largest: bool
) -> tuple[jax.Array, jax.Array]:
    """As `by_index`, in fewer launches: a sort of the bare keys finds the last winner's."""
    last = lax.sort(to_keys(rows, largest), is_stable=False)[..., k - 1 : k]
    keys = to_keys(lax.optimization_barrier(rows), largest)  # Or XLA would copy them for the sort.
    indices = select(_beside(last, keys, _MIDDLE_WORD))[1]
    return take_exactly(rows, indices, largest), indices


def are_few(rows: jax.Array, k: int) -> bool:
    """Whether the winners are few enough to compare in pairs, and not simply the rows."""
    return k < rows.shape[-1] and has_rows_up_to(rows, tuning().wide_max_pairs // k**2)


def ordered_by_counting(values: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The winners by index. A sort or a gather would take more launches."""
    places = (indices[..., None, :] < indices[..., None]).sum(-1, jnp.int32)
    is_there = places[..., None, :] == columns_of(indices)[..., None]
    bits, indices = (
        jnp.where(is_there, x[..., None, :], 0).max(-1) for x in (to_bits(values), indices)
    )
    return from_bits(bits, values.dtype), indices
