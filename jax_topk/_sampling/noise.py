"""The noise of jax.random.categorical, addressed by row, so that rows can be split and stacked."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import bit_width

_MAX_CONSTANT_ROWS = 4096  # As a constant, their numbers need no launch.
_ROWS_ABREAST = 128


class NoiseSource(NamedTuple):
    """For each row: a threefry key, and the row's unsigned number among those that share it.

    `rows` is how many do, and is given only to ask for jax_high_dynamic_range_gumbel's noise.
    """

    key_high: jax.Array
    key_low: jax.Array
    row: jax.Array
    rows: jax.Array | None = None


@functools.cache
def _threefry_type() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def is_reproducible(key: jax.Array) -> bool:
    """Whether `gumbel` gives the noise that JAX would draw from this key, as JAX is set up now."""
    config: Any = jax.config
    return (
        key.dtype == _threefry_type()
        and config.jax_threefry_partitionable
        and getattr(config, "jax_legacy_random_uniform", True)
    )


def _row_numbers(count: int, for_kernel: bool) -> jax.Array:
    if not for_kernel and isinstance(count, int) and count <= 2**16:
        return lax.iota(np.min_scalar_type(max(count - 1, 0)), count)  # See `_uniform`.
    if not (for_kernel and isinstance(count, int) and 1 < count <= _MAX_CONSTANT_ROWS):
        return lax.iota(jnp.uint32, count)
    # XLA would turn a plain list of them back into a launch.
    return lax.optimization_barrier(np.arange(count, dtype=np.uint32)[:, None])


def noise_source(key: jax.Array, rows: tuple[int, ...], for_kernel: bool = False) -> NoiseSource:
    """For one key, or one for each row."""
    words = jax.random.key_data(key)
    count = math.prod(rows)
    row = jnp.zeros((), jnp.uint32 if for_kernel else jnp.uint8)
    if not key.ndim:
        words = words.reshape(*(1,) * len(rows), 2)
        row = _row_numbers(count, for_kernel).reshape(rows)
    config: Any = jax.config
    if config.jax_debug_key_reuse:  # Reading a key's words does not count as using it.
        jax.vmap(jax.random.bits)(key.reshape(-1))
    sharing = jnp.asarray(1 if key.ndim else count, jnp.uint32)
    is_wide = config.jax_high_dynamic_range_gumbel
    return NoiseSource(words[..., 0], words[..., 1], row, sharing if is_wide else None)


def _high_word_of_product(a: jax.Array, b: int) -> jax.Array:
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, np.uint32(b >> 16), np.uint32(b & 0xFFFF)
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((middle & 0xFFFF) + a_low * b_high >> 16)


def _random_bits(key_high: jax.Array, key_low: jax.Array, high: Any, low: Any) -> jax.Array:
    """Threefry-2x32. JAX's own is a loop on a CPU, which goes through memory in every round."""
    schedule = key_high, key_low, key_high ^ key_low ^ np.uint32(0x1BD11BDA)
    a, b = high + key_high, low + key_low
    for step in range(1, 6):
        for rotation in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            a += b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + schedule[step % 3], b + schedule[(step + 1) % 3] + step
    return a ^ b


def _uniform(source: NoiseSource, n: int, tokens: jax.Array, skipped_rows: Any = None) -> jax.Array:
    """An entry's counter is its place in the flattened logits, after `skipped_rows` rows."""
    low, high = tokens.astype(jnp.uint32), np.uint32(0)
    for numbers in jax.tree.leaves((source.row, skipped_rows)):
        rows = numbers[..., None].astype(jnp.uint32)
        first = rows * np.uint32(n)
        low += first
        if n << bit_width(numbers.dtype) > 2**32:  # A narrow type may rule out a high word.
            high = high + _high_word_of_product(rows, n) + (low < first).astype(jnp.uint32)
    # If LLVM sees that the counters count up, it gives each round a second addition.
    low ^= lax.optimization_barrier(np.uint32(0))
    bits = _random_bits(source.key_high[..., None], source.key_low[..., None], high, low)
    return lax.bitcast_convert_type(bits >> 9 | np.uint32(0x3F800000), jnp.float32) - 1


def gumbel(source: NoiseSource, n: int, tokens: jax.Array) -> jax.Array:
    """The twin of gumbel.cuh."""
    uniform = _uniform(source, n, tokens)
    if source.rows is None:
        return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))
    finer = uniform + 2.0**-23 * _uniform(source, n, tokens, source.rows) + 2.0**-47
    return -jnp.log(-jnp.log1p(-jnp.where(uniform < 0.5, finer, uniform)))


def gumbel_abreast(source: NoiseSource, n: int) -> jax.Array:
    """Every token's noise. On a CPU, XLA fills no vector from one short row, so rows are lanes."""
    batch = lax.broadcast_shapes(*(x.shape for x in jax.tree.leaves(source)))
    rows = math.prod(batch)

    def in_lanes(x: jax.Array) -> jax.Array:
        if x.size == 1:
            return x.reshape(1, 1, 1)
        padded = jnp.pad(jnp.broadcast_to(x, batch).ravel(), (0, -rows % _ROWS_ABREAST))
        return padded.reshape(-1, 1, _ROWS_ABREAST)

    tokens = lax.broadcasted_iota(jnp.int32, (1, n, 1, 1), 1)
    noise = lax.optimization_barrier(gumbel(jax.tree.map(in_lanes, source), n, tokens))
    return noise.swapaxes(1, 2).reshape(-1, n)[:rows].reshape(*batch, n)
