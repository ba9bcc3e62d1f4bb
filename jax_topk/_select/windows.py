"""`starts` and `lengths`: the part of each row that competes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.arguments import check_broadcasts, integers
from jax_topk._core.placement import align_rows

_INT32 = np.iinfo(np.int32)

Integers = jax.Array | np.ndarray


def per_row_integers(name: str, value: Any, rows: tuple[int, ...]) -> Integers | None:
    if value is None:
        return None
    array = integers(name, value)
    check_broadcasts(name, array.shape, rows)
    return array


def _fits_int32(array: Integers) -> bool:
    if isinstance(array, np.ndarray):
        return array.size == 0 or _INT32.min <= int(array.min()) <= int(array.max()) <= _INT32.max
    return jnp.iinfo(array.dtype).max <= _INT32.max


def _magnitudes(array: Integers, on_host: bool) -> tuple[Any, Any]:
    """max(array, 0) and max(-array, 0), unsigned, so that neither overflows."""
    unsigned = np.dtype(np.uint64) if on_host else jax.dtypes.canonicalize_dtype(np.uint64)
    wrapped: Any = array.astype(np.uint64 if isinstance(array, np.ndarray) else unsigned)
    positive, negative = ((array > 0).astype(wrapped.dtype), (array < 0).astype(wrapped.dtype))
    parts = wrapped * positive, ~wrapped * negative + negative
    if isinstance(array, np.ndarray):
        above, below = (np.minimum(part, np.iinfo(unsigned).max).astype(unsigned) for part in parts)
        return above, below
    return parts


def checked_window(
    starts: Any, lengths: Any, rows: tuple[int, ...]
) -> tuple[Integers | None, Integers | None]:
    return as_int32_window(
        per_row_integers("starts", starts, rows), per_row_integers("lengths", lengths, rows)
    )


def as_int32_counts(counts: Integers) -> Integers:
    """Cut to `[0, 2**31)` where they do not fit. A negative count may stay negative."""
    narrowed = as_int32_window(None, counts)[1]
    assert narrowed is not None
    return narrowed


def as_int32_window(
    starts: Integers | None, lengths: Integers | None
) -> tuple[Integers | None, Integers | None]:
    """The same windows in int32, whatever integers described them. Kernels do the rest."""
    given = [array for array in (starts, lengths) if array is not None]
    if not all(map(_fits_int32, given)):
        on_host = all(isinstance(array, np.ndarray) for array in given)
        xp: Any = np if on_host else jnp
        skipped = 0
        if starts is not None:
            starts, skipped = _magnitudes(starts, on_host)
            starts = xp.minimum(starts, _INT32.max)
        if lengths is not None:
            lengths = xp.maximum(_magnitudes(lengths, on_host)[0], skipped) - skipped
            lengths = xp.minimum(lengths, _INT32.max)
    return (
        None if starts is None else starts.astype(np.int32),
        None if lengths is None else lengths.astype(np.int32),
    )


def window_ends(
    n: int, starts: jax.Array | None, lengths: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`[begin, end)` within a row of `n`, from int32 bounds. The twin of `TopKProblem::window`."""
    if starts is None:
        assert lengths is not None
        starts = jnp.zeros_like(lengths)
    begin = jnp.clip(starts, 0, n)
    if lengths is None:
        return begin, jnp.full_like(begin, n)
    return begin, begin + jnp.clip(jnp.maximum(lengths, 0) + jnp.minimum(starts, 0), 0, n - begin)


def offset_by(offsets: jax.Array | None, indices: jax.Array) -> jax.Array:
    """Padding stays -1."""
    if offsets is None:
        return indices
    indices, offsets = align_rows(indices, offsets.astype(jnp.int32))
    return jnp.where(indices < 0, -1, indices + offsets[..., None])
