"""Lists of indices, and their inverse: for each row, the slots that name it, in order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core import arguments
from jax_topk._core.bits import bit_width
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.native import LIBRARIES
from jax_topk._core.placement import vary_together
from jax_topk._core.rows import rows_like
from jax_topk._moe.tuning import tuning

_call = partitionable_call("jax_topk_group_slots")


def checked_indices(name: str, indices: Any, m: int) -> jax.Array:
    """`[..., K]` as int32, with those outside `[0, m)` still outside."""
    indices = arguments.integers(name, indices)
    if indices.ndim == 0:
        raise ValueError(f"{name} must be [..., K], got a scalar")
    if isinstance(indices.size, int) and indices.size >= arguments.AXIS_LIMIT:
        raise ValueError(f"{name} has {indices.size} slots; the limit is 2**31 - 1")
    if bit_width(indices.dtype) > 32:  # Narrowing could bring a wild index into range.
        xp = np if isinstance(indices, np.ndarray) else jnp
        indices = xp.where((indices >= 0) & (indices < m), indices, m)
    return jnp.asarray(indices.astype(jnp.int32))


def filled_or_last(indices: jax.Array, rows: int) -> jax.Array:
    """`rows` in place of every index outside `[0, rows)`."""
    return jnp.where((indices >= 0) & (indices < rows), indices, rows)


def first_slots(indices: jax.Array, m: int) -> jax.Array:
    """For each slot, the first that names the same row. For an empty one, their number."""
    count, rows = len(indices), filled_or_last(indices, m)
    firsts = jnp.full(m + 1, count, jnp.int32)
    return firsts.at[rows].min(jnp.where(rows < m, jnp.arange(count, dtype=jnp.int32), count))[rows]


def count_below(ascending: jax.Array, values: jax.Array, *, unroll: bool = False) -> jax.Array:
    """`jnp.searchsorted`, which before jax 0.12 fails in a shard_map over only some mesh axes."""
    length = len(ascending)

    def halve(step: jax.Array, count: jax.Array) -> jax.Array:
        more = count + (1 << (length.bit_length() - 1) >> step)
        last = ascending[jnp.minimum(more, length) - 1]
        return jnp.where((more <= length) & (last < values), more, count)

    count = vary_together(jnp.zeros_like(values, jnp.int32), ascending)[0]
    steps = lax.iota(jnp.int32, length.bit_length())
    return (
        lax.scan(lambda n, i: (halve(i, n), None), count, steps, unroll=unroll)[0]
        if length
        else count
    )


def is_quicker_to_sort(count: int, rows: int) -> bool:
    tuned = tuning()
    rows = max(rows, tuned.rows_that_fill_a_gpu)
    return isinstance(count, int) and count * rows > tuned.max_slots_times_rows


def _starts_of_runs(named: jax.Array, rows: int) -> jax.Array:
    """For 0 to `rows`, how many of the ascending `named` are below it."""
    places = lax.iota(jnp.int32, named.size)
    # Only a run's last slot writes, so no number of repeats makes the writes contend.
    is_last = named != jnp.append(named, rows)[1:]
    ends = jnp.zeros(rows + 1, jnp.int32).at[jnp.where(is_last, named, rows) + 1]
    return lax.cummax(ends.set(places + 1, mode="drop"))


def group_slots(indices: jax.Array, rows: int, *, on_gpu: bool) -> tuple[jax.Array, jax.Array]:
    """For int32 `indices [B, S]`, returns `starts [B, rows + 1]` and `slots [B, S]`.

    Row m is named by `slots[starts[m]:starts[m + 1]]`. What follows the last row's is undefined.
    """
    count = indices.shape[-1]
    if on_gpu and not is_quicker_to_sort(count, rows) and not LIBRARIES["cuda"].problem:
        types = [rows_like(jax.typeof(indices), width, jnp.int32) for width in (rows + 1, count)]
        starts, slots = _call([indices], types, 1)
        return starts, slots
    numbers = lax.broadcasted_iota(jnp.int32, indices.shape, 1)
    # A radix sort takes a pass for each byte of the keys.
    keys = filled_or_last(indices, rows).astype(np.min_scalar_type(rows))
    named, slots = lax.sort((keys, numbers), num_keys=1)
    return jax.vmap(lambda own: _starts_of_runs(own.astype(jnp.int32), rows))(named), slots
