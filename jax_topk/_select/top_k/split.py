"""top_k of rows that are split over a mesh axis: a local top_k, an all-gather and a merge."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_topk._core import arguments
from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.mesh_axis import device_count, side_by_side
from jax_topk._core.placement import spec_of, with_spec
from jax_topk._core.tokens import shard_count
from jax_topk._select.numbered import select_numbered
from jax_topk._select.top_k.primitive import select_rows
from jax_topk._select.windows import checked_window, per_row_integers, window_ends


def whole_length(own_length: int, axis_name: Hashable | None) -> int:
    n = own_length * (1 if axis_name is None else device_count(axis_name))
    if n >= arguments.AXIS_LIMIT:
        raise ValueError(
            f"the row has {n} entries over axis_name={axis_name!r}; the limit is 2**31 - 1"
        )
    return n


def checked_placing(
    k: int,
    own_length: int,
    source: str,
    rows: tuple[int, ...],
    starts: Any,
    lengths: Any,
    index_offset: Any,
    axis_name: Hashable | None,
) -> list[Any]:
    """`starts`, `lengths` and `index_offset`. They and k refer to the row over all devices."""
    n = whole_length(own_length, axis_name)
    if k > n and lengths is None and starts is None:
        raise ValueError(f"k={k} exceeds the {n} entries of {source}; pass lengths= to pad instead")
    window = checked_window(starts, lengths, rows)
    offset = per_row_integers("index_offset", index_offset, rows)
    if (
        isinstance(offset, np.ndarray)
        and offset.size
        and not -arguments.AXIS_LIMIT
        <= int(offset.min())
        <= int(offset.max())
        <= arguments.AXIS_LIMIT - n
    ):
        raise ValueError(f"index_offset={index_offset} takes indices outside int32")
    return [arguments.from_host(each) for each in (*window, offset)]


def select_split(
    select: Callable[[int, bool, Any, Any], tuple[jax.Array, jax.Array]],
    shape: tuple[int, ...],
    k: int,
    *,
    axis_name: Hashable,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    is_sorted: bool,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`select(k, is_sorted, starts, lengths)` works on this device's part, of that `shape`."""
    n, devices = shape[-1], device_count(axis_name)
    first = lax.axis_index(axis_name) * n
    is_dense = starts is None and lengths is None
    if not is_dense:
        bounds = (None if x is None else jnp.broadcast_to(x, shape[:-1]) for x in (starts, lengths))
        begin, end = window_ends(n * devices, *bounds)
        starts, lengths = begin - first, end - begin
    values, indices = select(min(k, n), False, starts, lengths)
    indices = side_by_side(jnp.where(indices < 0, -1, indices + first), axis_name)
    values = side_by_side(values, axis_name)
    return select_numbered(values, indices, k, is_sorted=is_sorted, are_rising=is_dense, **options)


def select_split_rows(rows: jax.Array, k: int, **options: Any) -> tuple[jax.Array, jax.Array]:
    shared = {name: options[name] for name in ("largest", "implementation")}

    def select(k: int, is_sorted: bool, starts: Any, lengths: Any) -> tuple[jax.Array, jax.Array]:
        return select_rows(rows, k, is_sorted=is_sorted, starts=starts, lengths=lengths, **shared)

    return select_split(select, rows.shape, k, **options)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _reshard_exactly(x: jax.Array, spec: tuple[Any, ...]) -> jax.Array:
    return from_bits(with_spec(to_bits(x), spec), x.dtype)


_reshard_exactly.defjvp(
    lambda spec, primals, tangents: (
        _reshard_exactly(primals[0], spec),
        with_spec(tangents[0], spec),
    )
)


def select_sharded_rows(
    rows: jax.Array,
    k: int,
    *,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    is_sorted: bool,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """Where an explicit mesh axis shards the rows themselves, it moves only their winners."""
    (*batch, entry), sharding = spec_of(rows), jax.typeof(rows).sharding
    devices, lead = shard_count(sharding.mesh, entry), rows.shape[:-1]
    n, is_dense = rows.shape[-1] // devices, starts is None and lengths is None
    if devices == 1 or not 0 < k < n:
        return select_rows(rows, k, starts=starts, lengths=lengths, is_sorted=is_sorted, **options)

    # Each device's part becomes a row of its own.
    in_parts = sharding.update(spec=PartitionSpec(*batch, entry, None))
    parts = lax.reshape(rows, (*lead, devices, n), out_sharding=in_parts)
    firsts = lax.broadcast_to_rank(jnp.arange(devices, dtype=jnp.int32) * n, rows.ndim)
    if not is_dense:
        bounds = jax.tree.map(lambda x: jnp.broadcast_to(x, lead), (starts, lengths))
        # As in `align_rows`, the results lie like the first operand whose batch is sharded.
        specs = filter(any, (batch, *map(spec_of, jax.tree.leaves(bounds))))
        bounds = jax.tree.map(lambda x: with_spec(x, batch)[..., None], bounds)
        batch = list(next(specs, batch))
        begin, end = window_ends(n * devices, *bounds)
        starts, lengths = begin - firsts, end - begin
    values, indices = select_rows(
        parts, k, starts=starts, lengths=lengths, is_sorted=False, **options
    )
    indices = jnp.where(indices < 0, -1, indices + firsts[..., None])
    values, indices = (
        _reshard_exactly(x, (*batch, None, None)).reshape(*lead, devices * k)
        for x in (values, indices)
    )
    return select_numbered(values, indices, k, is_sorted=is_sorted, are_rising=is_dense, **options)
