"""The inverse of a list of indices: for each row, the slots that name it, in order."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.native import LIBRARIES
from jax_topk._core.rowwise import rows_like

# Each block of the kernel reads every slot, for a few hundred rows.
# Past this product a sort is quicker.
_MOST_SLOTS_TIMES_ROWS = 2**35
_ROWS_THAT_FILL_A_GPU = 2**16

_call = partitionable_call("jax_topk_group_slots")


def filled_or_last(indices: jax.Array, rows: int) -> jax.Array:
    """`rows` in place of every index outside `[0, rows)`."""
    return jnp.where((indices >= 0) & (indices < rows), indices, rows)


def group_slots(indices: jax.Array, rows: int, platform: str | None) -> tuple[jax.Array, jax.Array]:
    """For int32 `indices [B, S]`, returns `starts [B, rows + 1]` and `slots [B, S]`.

    Row m is named by `slots[starts[m]:starts[m + 1]]`. What follows the last row's is undefined.
    """
    count = indices.shape[-1]
    is_small = count * max(rows, _ROWS_THAT_FILL_A_GPU) <= _MOST_SLOTS_TIMES_ROWS
    if platform == "cuda" and is_small and not LIBRARIES["cuda"].problem:
        types = [rows_like(jax.typeof(indices), width, jnp.int32) for width in (rows + 1, count)]
        starts, slots = _call([indices], types, 1)
        return starts, slots
    numbers = lax.broadcasted_iota(jnp.int32, indices.shape, 1)
    named, slots = lax.sort((filled_or_last(indices, rows), numbers), num_keys=1)
    wanted = jnp.arange(rows + 1, dtype=jnp.int32)
    return jax.vmap(lambda row: jnp.searchsorted(row, wanted, method="scan_unrolled"))(named), slots
