"""The public filter_logits and sample."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_topk._sampling.checks import checked_request
from jax_topk._sampling.noise import is_reproducible, noise_source
from jax_topk._sampling.primitive import filter_logits_p, sample_p
from jax_topk._sampling.problem import Options
from jax_topk._sampling.reference import Request
from jax_topk._sampling.split import needs_whole_rows, sample_split


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Applies temperature, top-k, top-p and min-p, in that order, along the last axis.

    Each setting is a scalar or one value for each row, traced or not. Rank is by the undivided
    logits, the lower index wins a tie, and the best entry is always kept.

    >>> filter_logits(jnp.array([1.0, 4.0, 2.0, 2.0]), temperature=2.0, top_k=2)
    Array([-inf,   2.,   1., -inf], dtype=float32)

    Args:
        logits: Floats `[..., n]`. A NaN counts as -inf.
        temperature: Divides the logits. If it is 0 or below, or NaN, or the best entry comes out
            infinite, only the best entry is kept, undivided.
        top_k: Keeps this many. 0 or below means all.
        top_p: Of those, renormalised, keeps the fewest best whose probability reaches this. 1 or
            above, or NaN, means all.
        min_p: Drops entries whose probability is under this many times the best one's.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        The divided logits as float32, with -inf for those that were dropped.
    """
    checked = checked_request(logits, temperature, top_k, top_p, min_p, None, implementation)
    return _filter_logits(*checked[:3])


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Draws the token that `jax.random.categorical(key, filter_logits(logits, ...))` would.

    >>> logits = jnp.array([[1.0, 4.0, 2.0], [9.0, 0.0, 1.0]])
    >>> sample(jax.random.key(0), logits, temperature=jnp.array([0.0, 1.0]), top_p=0.9)
    Array([1, 0], dtype=int32)

    Args:
        key: One PRNG key, or one for each row. With one for each, a row's token does not depend
            on the rest of the batch.
        logits: Floats `[..., n]`. This and the other arguments are as in `filter_logits`.
        temperature: 0 takes the best token.
        top_k: 0 or below means all.
        top_p: 1 or above means all.
        min_p: 0 or below means all.
        axis_name: Inside `shard_map`, the mesh axis that the last axis is split over. Every device
            gets the token of the whole row.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        int32 tokens, shaped like `logits` without the last axis.
    """
    logits, request, options, vocabulary = checked_request(
        logits, temperature, top_k, top_p, min_p, axis_name, implementation
    )
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {logits.shape}, with no token to draw")
    keys = _checked_keys(key, logits.shape[:-1])
    logits, request = lax.stop_gradient((logits, request))
    count = math.prod(logits.shape[:-1])
    fits = not isinstance(count, int) or count < 2**32
    is_addressed = fits and is_reproducible(keys)
    if axis_name is not None:
        if not needs_whole_rows(vocabulary, options):
            return sample_split(keys, logits, request, vocabulary, options, is_addressed)
        logits = vocabulary.whole(logits)
    if implementation != "xla" and is_addressed:
        return _sample(keys, logits, request, options)
    draw: Any = jax.random.categorical
    for _ in range(keys.ndim):
        draw = jax.vmap(draw)
    filtered = _filter_logits(logits, request, options)
    return draw(keys, filtered).astype(jnp.int32)


def _checked_keys(key: Any, rows: tuple[int, ...]) -> jax.Array:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a PRNG key, got {key!r}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(jnp.asarray(key))
        except TypeError as error:
            raise TypeError(f"key must be a PRNG key, got {key.dtype}{list(key.shape)}") from error
    if key.shape == (*rows, 1):
        key = key.reshape(rows)
    if key.shape not in ((), rows):
        raise ValueError(
            f"key must be one key, or one for each of the rows {rows}, got shape {key.shape}"
        )
    return key


@functools.partial(jax.jit, static_argnums=2)
def _filter_logits(logits: jax.Array, request: Request, options: Options) -> jax.Array:
    if logits.shape[-1] == 0:
        return logits.astype(jnp.float32)
    return filter_logits_p((logits, request), options)


@functools.partial(jax.jit, static_argnums=3)
def _sample(keys: jax.Array, logits: jax.Array, request: Request, options: Options) -> jax.Array:
    noise = noise_source(keys, logits.shape[:-1], for_kernel=options.has_filter())
    return sample_p((logits, request, noise), options)[..., 0]
