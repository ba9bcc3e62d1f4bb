"""The layout with the same number of rows for every expert, made from the packed one by gathers."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._moe.dispatch.reference import Dispatch, take_or_zero, take_tokens


def spread_out(x: jax.Array, experts: jax.Array, packed: Dispatch, capacity: int) -> Dispatch:
    """`packed` places `experts [T, K]` with no limit on the rows. Its own `rows` are not used."""
    sizes = packed.group_sizes
    starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
    ranks = packed.slots - take_or_zero(starts, experts)
    slots = jnp.where((packed.slots >= 0) & (ranks < capacity), experts * capacity + ranks, -1)

    row_experts, row_ranks = (
        lax.broadcasted_iota(jnp.int32, (len(sizes), capacity), axis) for axis in (0, 1)
    )
    is_used = row_ranks < sizes[:, None]
    sources = take_or_zero(packed.row_sources, starts[:, None] + row_ranks)
    sources = jnp.where(is_used, sources, -1).ravel()
    return Dispatch(
        take_tokens(x, sources, experts.shape[1]),
        jnp.full_like(sizes, capacity),
        slots,
        jnp.where(is_used, row_experts, -1).ravel(),
        sources,
    )
