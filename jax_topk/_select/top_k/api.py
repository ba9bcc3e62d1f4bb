"""The public top_k."""

import functools
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.placement import spec_of
from jax_topk._core.tokens import is_mapped_over
from jax_topk._select.keys import is_largest
from jax_topk._select.top_k.primitive import IMPLEMENTATIONS, select_rows
from jax_topk._select.top_k.split import checked_placing, select_sharded_rows, select_split_rows
from jax_topk._select.windows import offset_by


def top_k(
    operand: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    index_offset: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    is_stable: bool = True,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The best `k` entries along an axis, and their indices: a drop-in for `jax.lax.top_k`.

    Floats rank by the sign and magnitude of their bits, +NaN > +inf > +0 > -0 > -inf > -NaN, and
    the lower index wins a tie. The result is the same, bit for bit, on every device.

    >>> top_k(jnp.array([1.0, 7.0, 3.0, 7.0]), 3)
    (Array([7., 7., 3.], dtype=float32), Array([1, 3, 2], dtype=int32))

    Args:
        operand: An array of any real type.
        k: How many to take, a static integer. Only with `lengths` or `starts` may it exceed the
            axis's length.
        axis: The axis to select along.
        mode: "smallest" reverses the order, but not the rule for ties.
        sorted: Best first if true; otherwise the same entries by ascending index.
        lengths: Integers that broadcast to the shape without `axis`. A row competes only in
            `[start, start + length)`, and the rest is not read. Slots left over come last, with
            index -1 and the worst value.
        starts: See `lengths`. Indices still count from the row's beginning.
        index_offset: Broadcasts like `lengths`, and is added to every index but -1. The sums
            must fit int32.
        axis_name: Inside `shard_map`, the mesh axis that `axis` is split over. Indices, `lengths`,
            `starts` and `k` then refer to the whole row, and every device gets the same result.
        is_stable: Accepted so that existing calls run. The result is always stable.
        implementation: "xla", "cpu", "bitonic", "sampled" or "cute". None picks the fastest, but
            never "cute", which compiles a kernel for each shape.

    Returns:
        The values, and their int32 indices.
    """
    operand = arguments.real_array("operand", operand)
    position = arguments.axis_of("operand", operand, axis)
    k = arguments.static_k(k)
    arguments.static_bool("is_stable", is_stable)
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    n, rows = operand.shape[position], operand.shape[:position] + operand.shape[position + 1 :]
    return _top_k(
        operand,
        *checked_placing(k, n, f"axis {axis}", rows, starts, lengths, index_offset, axis_name),
        k=k,
        axis=position,
        axis_name=axis_name,
        gathers=(starts is not None or lengths is not None)
        and is_mapped_over(jax.typeof(operand).sharding.mesh, spec_of(operand)[position]),
        largest=is_largest(mode),
        is_sorted=arguments.static_bool("sorted", sorted),
        implementation=implementation,
    )


@functools.partial(
    jax.jit,
    static_argnames=(
        "k",
        "axis",
        "axis_name",
        "gathers",
        "largest",
        "is_sorted",
        "implementation",
    ),
)
def _top_k(
    operand: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    index_offset: jax.Array | None,
    *,
    axis: int,
    axis_name: Hashable | None,
    gathers: bool,
    **selection: Any,
) -> tuple[jax.Array, jax.Array]:
    rows = jnp.moveaxis(operand, axis, -1)
    select: Any = select_sharded_rows
    if axis_name is not None:
        select = functools.partial(select_split_rows, axis_name=axis_name)
    elif gathers:  # One mesh axis cannot shard both the windows and the rows' entries.
        select = select_rows
    values, indices = select(rows, starts=starts, lengths=lengths, **selection)
    indices = offset_by(index_offset, indices)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
