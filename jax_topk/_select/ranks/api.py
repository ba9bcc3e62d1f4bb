"""The public max_over_ranks."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._core.mesh_axis import device_count, gather_exactly
from jax_topk._select.ranks.primitive import Options, max_over_ranks_p

# float32 holds every integer up to here.
_MAX_STACKED_RANKS = 2**24 + 1


@functools.partial(jax.jit, static_argnums=1)
def _max_over_ranks(x: jax.Array, options: Options) -> list[jax.Array]:
    return max_over_ranks_p(x, options)


def max_over_ranks(
    x: ArrayLike,
    *,
    axis: int = 0,
    axis_name: Hashable | None = None,
    stacked: bool = False,
    implementation: str | None = None,
) -> Any:
    """The largest value along an axis, and the smallest rank that holds it, in one pass.

    The ranks equal `numpy.argmax`: the first NaN wins, and -0 and +0 tie. The gradient goes to the
    winner alone.

    >>> max_over_ranks(jnp.array([[1.0, 8.0], [5.0, 8.0]]))
    (Array([5., 8.], dtype=float32), Array([1, 0], dtype=int32))

    Args:
        x: An array of any real type, with at least one rank.
        axis: The axis of the ranks.
        axis_name: Inside `shard_map`, a mesh axis whose devices are the ranks. `x` is then this
            device's own array, and `axis` is ignored.
        stacked: Whether to return one float32 array `[..., 2]` of value and rank.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        The values and their int32 ranks, unless `stacked`.
    """
    x = arguments.real_array("x", x)
    if axis_name is not None:
        device_count(axis_name)
        x, axis = gather_exactly(x, axis_name), 0
    position = arguments.axis_of("x", x, axis)
    stacked = arguments.static_bool("stacked", stacked)
    if x.shape[position] == 0:
        raise ValueError(f"x needs at least one rank along axis {axis}, got shape {x.shape}")
    if stacked and x.shape[position] > _MAX_STACKED_RANKS:
        raise ValueError(f"stacked=True cannot hold {x.shape[position]} ranks exactly in float32")
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)
    results = _max_over_ranks(x, Options(position, stacked, implementation))
    return results[0] if stacked else tuple(results)
