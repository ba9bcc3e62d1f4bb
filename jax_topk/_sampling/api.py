"""The public filter_logits and sample."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._sampling.noise import is_reproducible, noise_source
from jax_topk._sampling.primitive import Options, filter_logits_p, sample_p
from jax_topk._sampling.reference import Request
from jax_topk._select.tiers import static_bound
from jax_topk._select.windows import as_int32_counts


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
    logits, request, max_k = _checked(logits, temperature, top_k, top_p, min_p, implementation)
    return _filter_logits(logits, request, Options(max_k, min_p is not None, implementation))


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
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
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        int32 tokens, shaped like `logits` without the last axis.
    """
    logits, request, max_k = _checked(logits, temperature, top_k, top_p, min_p, implementation)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {logits.shape}, with no token to draw")
    keys = _checked_keys(key, logits.shape[:-1])
    logits, request = lax.stop_gradient((logits, request))
    options = Options(max_k, min_p is not None, implementation)
    count = math.prod(logits.shape[:-1])
    fits = not isinstance(count, int) or count < 2**32
    if implementation != "xla" and fits and is_reproducible(keys):
        return _sample(keys, logits, request, options)
    draw: Any = jax.random.categorical
    for _ in range(keys.ndim):
        draw = jax.vmap(draw)
    filtered = _filter_logits(logits, request, options)
    return draw(keys, filtered).astype(jnp.int32)


def _checked(
    logits: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any, implementation: str | None
) -> tuple[jax.Array, Request, int | None]:
    """Also returns the most entries that a row can keep, or None if no row needs ranking."""
    logits = arguments.float_array("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., n], got a scalar")
    n, rows = logits.shape[arguments.axis_of("logits", logits, -1)], logits.shape[:-1]
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)

    def per_row(name: str, array: Any) -> Any:
        if array.ndim == logits.ndim and array.shape[-1] == 1:
            array = array[..., 0]
        arguments.check_broadcasts(name, array.shape, rows)
        return array

    def floats(name: str, value: Any) -> jax.Array:
        value = float(value) if isinstance(value, int) else value  # It may not fit int32.
        if isinstance(value, list | tuple):
            try:
                value = arguments.from_host(value, jnp.float32)
            except (TypeError, ValueError) as error:
                raise TypeError(f"{name} must be an array of numbers, got {value!r}") from error
        return per_row(name, arguments.real_array(name, value).astype(jnp.float32))

    counts = per_row("top_k", arguments.counts("top_k", 0 if top_k is None else top_k))
    request = Request(
        floats("temperature", temperature),
        arguments.from_host(as_int32_counts(counts)),
        floats("top_p", 1.0 if top_p is None else top_p),
        floats("min_p", 0.0 if min_p is None else min_p),
    )
    if isinstance(temperature, int | float) and temperature <= 0:
        return logits, request, 1
    if not isinstance(counts, np.ndarray) or counts.size == 0:
        return logits, request, n
    if counts.max() <= 0 and (top_p is None or (isinstance(top_p, int | float) and top_p >= 1)):
        return logits, request, None
    return logits, request, static_bound(counts, logits, n) if counts.min() > 0 else n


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
    for_kernel = options.max_k is not None or options.has_min_p
    noise = noise_source(keys, logits.shape[:-1], for_kernel)
    return sample_p((logits, request, noise), options)[..., 0]
