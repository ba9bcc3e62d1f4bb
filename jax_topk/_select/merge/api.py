"""The public merge_top_k."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._select.keys import is_largest
from jax_topk._select.merge.primitive import Options, merge_p
from jax_topk._select.top_k.primitive import IMPLEMENTATIONS

Selection = tuple[jax.Array, jax.Array]


def merge_top_k(
    a: tuple[ArrayLike, ArrayLike],
    b: tuple[ArrayLike, ArrayLike],
    k: int | None = None,
    *,
    axis: int = -1,
    mode: Literal["largest", "smallest"] = "largest",
    implementation: str | None = None,
) -> Selection:
    """The best `k` of two selections, best first, the lower index winning ties.

    Folding it over the chunks of a row equals `top_k` of the whole row.

    >>> row = jnp.array([4.0, 9.0, 1.0, 9.0, 2.0, 5.0])
    >>> merge_top_k(top_k(row[:3], 2), top_k(row[3:], 2, index_offset=3), 3)
    (Array([9., 9., 5.], dtype=float32), Array([1, 3, 5], dtype=int32))

    Args:
        a: `(values, indices)`, in any order. An entry with a negative index is padding, as is one
            with a traced index of 2**31 or more.
        b: Another such pair, of any width, whose indices have the same numbering. Entries that
            are in both are kept twice.
        k: How many to take; by default, the wider one's width. Spare slots are padded as in
            `top_k`.
        axis: The axis to merge along.
        mode: "smallest" reverses the order, but not the rule for ties.
        implementation: None picks the fastest. One of `top_k`'s names merges through that kernel.
    """
    a, b = _checked_pair("a", a), _checked_pair("b", b)
    position = arguments.axis_of("a", a[0], axis)
    rows_a, rows_b = (x.shape[:position] + x.shape[position + 1 :] for x in (a[0], b[0]))
    if a[0].ndim != b[0].ndim or rows_a != rows_b:
        raise ValueError(f"a and b may differ only along axis, got {a[0].shape} and {b[0].shape}")
    if a[0].dtype != b[0].dtype:
        raise TypeError(f"a and b must hold one type, got {a[0].dtype} and {b[0].dtype}")
    arguments.axis_of("b", b[0], axis)
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    k = max(a[0].shape[position], b[0].shape[position]) if k is None else arguments.static_k(k)
    return _merge(a, b, position, Options(k, is_largest(mode), implementation))


def _checked_pair(name: str, pair: Any) -> Selection:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a (values, indices) pair, got {type(pair).__name__}")
    values = arguments.real_array(f"{name}'s values", pair[0])
    indices = arguments.integers(f"{name}'s indices", pair[1])
    if jnp.iinfo(indices.dtype).max >= arguments.AXIS_LIMIT:
        indices = _narrowed(name, indices)
    if values.shape != indices.shape:
        raise ValueError(
            f"{name} has values of shape {values.shape} but indices of {indices.shape}"
        )
    return values, jnp.asarray(indices.astype(jnp.int32))


def _narrowed(name: str, indices: Any) -> Any:
    """As int32, with none wrapping round. A traced one that is too large becomes padding."""
    most = arguments.AXIS_LIMIT - 1
    xp = np if isinstance(indices, np.ndarray) else jnp
    # Concrete indices stay so, even where a jitted function has closed over them.
    with jax.ensure_compile_time_eval():
        if not isinstance(indices, jax.core.Tracer) and indices.size and indices.max() > most:
            raise ValueError(f"{name}'s indices must fit int32, got {indices.max()}")
    return xp.where((indices >= 0) & (indices <= most), indices.astype(np.int32), -1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _merge(a: Selection, b: Selection, axis: int, options: Options) -> Selection:
    values, indices = merge_p([jnp.moveaxis(x, axis, -1) for x in (*a, *b)], options)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
