"""What dispatch returns, and dispatch in plain XLA."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._moe.slots import group_slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Tokens in the order of their experts. Read it by attribute; its integers are int32.

    >>> sent = dispatch(jnp.array([[1.0], [2.0]]), jnp.array([[1], [-1]]), 2)
    >>> sent.slots.tolist(), sent.row_experts.tolist(), sent.row_sources.tolist()
    ([[0], [-1]], [1, -1], [0, -1])

    Attributes:
        rows: `[capacity, D]`, an `mx.MXArray` if `x` is one. Unused rows are zero. They come last,
            or with `expert_capacity`, last among each expert's.
        group_sizes: `[num_experts]`, for `grouped_matmul`. With `expert_capacity`, each is that.
        slots: Shaped like `experts`: the row that each choice went to, or -1 if it was dropped. It
            is `reduce_grouped`'s `indices`.
        row_experts: `[capacity]`: each row's expert, or -1.
        row_sources: `[capacity]`: the place of each row's choice in `experts.ravel()`, or -1.
    """

    rows: Any  # An array or an MXArray.
    group_sizes: jax.Array
    slots: jax.Array
    row_experts: jax.Array
    row_sources: jax.Array


class Options(NamedTuple):
    experts: int
    capacity: int | None  # None for a row for each choice, which may be a symbolic number.
    implementation: str | None
    expert_capacity: int | None = None  # The primitive never sees one.


def take_or_zero(rows: jax.Array, indices: jax.Array) -> jax.Array:
    """Whole rows, or zeros for an index of -1."""
    if rows.shape[0] == 0:
        return jnp.zeros((*indices.shape, *rows.shape[1:]), rows.dtype)
    # Under vmap along an explicitly sharded axis, JAX will not choose the sharding itself.
    sharding = jax.typeof(indices).sharding
    return rows.at[indices].get(
        mode="fill",
        fill_value=0,
        wrap_negative_indices=False,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def take_tokens(x: jax.Array, sources: jax.Array, choices: int) -> jax.Array:
    """The token behind each of `row_sources`, bit for bit."""
    tokens = jnp.where(sources >= 0, sources // jnp.maximum(choices, 1), -1)
    return from_bits(take_or_zero(to_bits(x), tokens), x.dtype)


def dispatch_reference(operands: tuple[jax.Array, jax.Array], options: Options) -> Dispatch:
    """For `x [T, D]` and `experts [T, K]`."""
    x, experts = operands
    count = experts.size
    capacity = count if options.capacity is None else options.capacity
    starts, order = (
        part[0] for part in group_slots(experts.reshape(1, count), options.experts, on_gpu=False)
    )
    starts = jnp.minimum(starts, capacity)
    places = jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, count), unique_indices=True)
    rows = lax.iota(jnp.int32, capacity)
    is_used = rows < starts[-1]
    sources = jnp.where(is_used, take_or_zero(order, rows), -1)
    return Dispatch(
        take_tokens(x, sources, experts.shape[1]),
        starts[1:] - starts[:-1],
        jnp.where(places < starts[-1], places, -1).reshape(experts.shape),
        jnp.where(is_used, take_or_zero(experts.reshape(count), sources), -1),
        sources,
    )
