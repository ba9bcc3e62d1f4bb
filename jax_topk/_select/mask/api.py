"""The public top_k_mask."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._select.keys import is_largest
from jax_topk._select.mask.primitive import Options, top_k_mask_p
from jax_topk._select.tiers import static_bound
from jax_topk._select.windows import as_int32_counts, checked_window


def top_k_mask(
    operand: ArrayLike,
    k: ArrayLike,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """True at exactly the entries that `top_k` picks. Here `k` may be traced, and differ by row.

    >>> top_k_mask(jnp.array([[1, 7, 3, 7], [5, 5, 5, 5]]), jnp.array([1, 3]))
    Array([[False,  True, False, False], [ True,  True,  True, False]], dtype=bool)

    Args:
        operand: An array of any real type.
        k: Integers that broadcast to the shape without `axis`. Each is cut to `[0, length]`.
        axis: The axis to select along.
        mode: "smallest" reverses the order, but not the rule for ties.
        lengths: As in `top_k`. What lies outside `[start, start + length)` is False.
        starts: See `lengths`.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        A bool array shaped like `operand`.
    """
    operand = arguments.real_array("operand", operand)
    position = arguments.axis_of("operand", operand, axis)
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)
    rows = operand.shape[:position] + operand.shape[position + 1 :]
    if k is None:
        raise TypeError("k must be an integer or an array of integers, got None")
    counts = arguments.counts("k", k)
    arguments.check_broadcasts("k", counts.shape, rows)
    window = checked_window(starts, lengths, rows)
    return _top_k_mask(
        operand,
        *map(arguments.from_host, (as_int32_counts(counts), *window)),
        axis=position,
        max_k=static_bound(counts, operand, operand.shape[position]),
        largest=is_largest(mode),
        implementation=implementation,
    )


@functools.partial(jax.jit, static_argnames=("axis", "max_k", "largest", "implementation"))
def _top_k_mask(
    operand: jax.Array,
    k: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    axis: int,
    **selection: Any,
) -> jax.Array:
    rows = jnp.moveaxis(lax.stop_gradient(operand), axis, -1)
    return jnp.moveaxis(top_k_mask_p((rows, k, starts, lengths), Options(**selection)), -1, axis)
