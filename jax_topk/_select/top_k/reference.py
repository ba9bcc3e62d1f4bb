"""top_k in plain XLA. It sorts integer keys, which unlike lax.top_k leaves a batch sharded."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.bits import bit_width, from_bits, to_bits
from jax_topk._core.rows import columns_of
from jax_topk._select.gather import take_exactly
from jax_topk._select.keys import NATIVE_TYPES, from_keys, to_keys
from jax_topk._select.top_k.tuning import tuning
from jax_topk._select.windows import window_ends


def _is_sorted_by_radix(keys: jax.Array) -> bool:
    """On a GPU, given a stable sort of one key."""
    least = tuning().min_radix_row_per_key_byte * min(keys.dtype.itemsize, 4)
    return not isinstance(keys.size, int) or (keys.shape[-1] > least and keys.size > 2 * least)


def is_best_of_few(rows: jax.Array, k: int, is_sorted: bool) -> bool:
    """Whether each result is quicker to work out on its own, from the whole row."""
    is_few = k * rows.shape[-1] <= tuning().max_n_times_k_for_xla
    return is_few and (is_sorted or k == 1) and rows.dtype in NATIVE_TYPES


def _best_of_few(keys: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Column by column: once it is fused, XLA may give a reduction a warp for each row."""
    each = [keys[..., i : i + 1] for i in range(keys.shape[-1])]
    best, indices = jnp.zeros_like(keys[..., :k]), jnp.zeros_like(keys[..., :k], jnp.int32)
    for i, key in enumerate(each):
        ahead = [other <= key for other in each[:i]] + [other < key for other in each[i + 1 :]]
        is_here = sum(x.astype(jnp.int32) for x in ahead) == columns_of(indices)
        best, indices = jnp.where(is_here, key, best), jnp.where(is_here, i, indices)
    return best, indices


def top_k_reference(
    rows: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    k: int,
    largest: bool,
    is_sorted: bool,
    on_gpu: bool,
) -> tuple[jax.Array, jax.Array]:
    n = rows.shape[-1]
    keys = to_keys(rows, largest)
    # Zeros that depend on the keys, so that XLA makes keys and indices in one kernel.
    zeros = (lax.population_count(keys) >> 7).astype(jnp.int32)
    indices = zeros + columns_of(rows)
    if starts is None and lengths is None:
        if k == n and not is_sorted:
            return rows, indices
        if is_best_of_few(rows, k, is_sorted):
            keys, indices = _best_of_few(keys, k)
            return from_bits(from_keys(keys, rows.dtype, largest), rows.dtype), indices
        narrow = keys.astype(jnp.uint16) if bit_width(rows.dtype) <= 16 else keys
        # A GPU's other stable sorts carry a second set of indices.
        is_stable = not on_gpu or _is_sorted_by_radix(narrow)
        keys, indices = lax.sort((narrow, indices), is_stable=is_stable, num_keys=2 - is_stable)
        if is_sorted and (rows.dtype in NATIVE_TYPES or bit_width(rows.dtype) == 64):
            bits = from_keys(to_bits(keys[..., :k]), rows.dtype, largest)  # It spares a gather.
            return from_bits(bits, rows.dtype), indices[..., :k]
    else:
        begin, end = window_ends(n, starts, lengths)
        is_outside = (indices < begin[..., None]) | (indices >= end[..., None])
        parts = is_outside, keys, jnp.where(is_outside, -1, indices)
        indices = lax.sort(parts, is_stable=not on_gpu, num_keys=2 + on_gpu)[-1]
    indices = indices[..., :k]
    if not is_sorted:
        indices = from_bits(lax.sort(to_bits(indices), is_stable=False), jnp.int32)  # -1 goes last.
    return take_exactly(rows, indices, largest), indices
