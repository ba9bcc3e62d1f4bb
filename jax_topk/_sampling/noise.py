"""The noise of jax.random.categorical, addressed by row, so that rows can be split and stacked."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p


class NoiseSource(NamedTuple):
    """uint32 for each row: a threefry key, and the row's number among those that share it."""

    key_high: jax.Array
    key_low: jax.Array
    row: jax.Array


@functools.cache
def _threefry_type() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def is_reproducible(key: jax.Array) -> bool:
    """Whether `gumbel` gives the noise that JAX would draw from this key, as JAX is set up now."""
    config: Any = jax.config
    return (
        key.dtype == _threefry_type()
        and config.jax_threefry_partitionable
        and not config.jax_high_dynamic_range_gumbel
        and getattr(config, "jax_legacy_random_uniform", True)
    )


def noise_source(key: jax.Array, rows: tuple[int, ...]) -> NoiseSource:
    """For one key, or one for each row."""
    words = jax.random.key_data(key)
    count = math.prod(rows)
    row = jnp.zeros((), jnp.uint32) if key.ndim else lax.iota(jnp.uint32, count).reshape(rows)
    return NoiseSource(words[..., 0], words[..., 1], row)


def _high_word_of_product(a: jax.Array, b: int) -> jax.Array:
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, np.uint32(b >> 16), np.uint32(b & 0xFFFF)
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((middle & 0xFFFF) + a_low * b_high >> 16)


def gumbel(source: NoiseSource, n: int, tokens: jax.Array) -> jax.Array:
    """The twin of gumbel.cuh. An entry's counter is its place in the flattened logits."""
    key_high, key_low, row = (words[..., None] for words in source)
    first = row * np.uint32(n)
    low = first + tokens.astype(jnp.uint32)
    high = _high_word_of_product(row, n) + (low < first).astype(jnp.uint32)
    zeros = jnp.zeros_like(low)
    a, b = threefry2x32_p.bind(key_high + zeros, key_low + zeros, high, low)
    uniform = lax.bitcast_convert_type((a ^ b) >> 9 | np.uint32(0x3F800000), jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))
