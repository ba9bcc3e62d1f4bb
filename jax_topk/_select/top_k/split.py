"""top_k of rows that are split over a mesh axis: a local top_k, an all-gather and a merge."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.mesh_axis import device_count, gather_exactly
from jax_topk._select.numbered import select_numbered
from jax_topk._select.top_k.primitive import select_rows
from jax_topk._select.windows import window_ends


def select_split_rows(
    rows: jax.Array,
    k: int,
    *,
    axis_name: Hashable,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    is_sorted: bool,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    n, devices = rows.shape[-1], device_count(axis_name)
    first = lax.axis_index(axis_name) * n
    is_dense = starts is None and lengths is None
    if not is_dense:
        bounds = (
            None if x is None else jnp.broadcast_to(x, rows.shape[:-1]) for x in (starts, lengths)
        )
        begin, end = window_ends(n * devices, *bounds)
        starts, lengths = begin - first, end - begin
    values, indices = select_rows(
        rows, min(k, n), starts=starts, lengths=lengths, is_sorted=False, **options
    )

    def side_by_side(part: jax.Array) -> jax.Array:
        parts = jnp.moveaxis(gather_exactly(part, axis_name), 0, -2)
        return parts.reshape(*part.shape[:-1], devices * part.shape[-1])

    indices = side_by_side(jnp.where(indices < 0, -1, indices + first))
    return select_numbered(
        side_by_side(values), indices, k, is_sorted=is_sorted, are_rising=is_dense, **options
    )
