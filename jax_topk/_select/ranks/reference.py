"""max_over_ranks in plain XLA."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import bit_width, from_bits, to_bits
from jax_topk._core.operation import Target
from jax_topk._core.primitive import has_fixed_shapes
from jax_topk._select import tuning
from jax_topk._select.gather import take_or
from jax_topk._select.keys import NATIVE_TYPES, to_keys, worst_value

Pair = tuple[jax.Array, jax.Array]


def take_rank(x: jax.Array, ranks: jax.Array, axis: int) -> jax.Array:
    """Linear in `x`."""
    return take_or(jnp.moveaxis(x, axis, -1), ranks[..., None], jnp.zeros((), x.dtype))[..., 0]


def stack(values: jax.Array, ranks: jax.Array) -> jax.Array:
    return jnp.stack([values.astype(jnp.float32), ranks.astype(jnp.float32)], -1)


def _exact_order(x: jax.Array) -> jax.Array:
    """Integers that order as numpy.argmax does: the zeros tie, and NaNs tie above all."""
    keys = to_keys(x, largest=False)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return keys
    if float(jnp.finfo(x.dtype).min) < 0 and not x.dtype.name.endswith("fnuz"):
        zero = keys.dtype.type(1 << (bit_width(x.dtype) - 1))
        keys = jnp.where(keys == zero - 1, zero, keys)
    return jnp.where(jnp.isnan(x), ~keys.dtype.type(0), keys)


def _goes_abreast(x: jax.Array, axis: int) -> bool:
    ranks, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_thin = has_fixed_shapes(x) and inner in tuning.COLUMNS_FOR_RANKS_ABREAST
    return is_thin and ranks >= tuning.MIN_RANKS_TO_GO_ABREAST


def _abreast(x: jax.Array, axis: int, padding: Any) -> jax.Array:
    count = tuning.RANKS_ABREAST
    x = lax.pad(x, padding, [(0, -size % count * (i == axis), 0) for i, size in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // count, count, *x.shape[axis + 1 :])


def _first_largest(
    x: jax.Array, axis: int, order: Callable[[jax.Array], jax.Array], goes_abreast: bool
) -> Pair:
    """It reduces the bits as they lie, since XLA would write out any array made of them."""

    def better(a: Pair, b: Pair) -> Pair:
        own, other = order(from_bits(a[0], x.dtype)), order(from_bits(b[0], x.dtype))
        reaches, is_reached = (own >= other) | (own != own), (other >= own) | (other != other)
        wins = reaches & (~is_reached | (a[1] < b[1]))
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    carrier = f"uint{max(bit_width(x.dtype), 8)}"
    bits = to_bits(x).astype(carrier)
    others = [i for i in range(x.ndim) if i != axis]
    ranks = jnp.zeros_like(x, jnp.int32) + jnp.expand_dims(
        jnp.arange(x.shape[axis], dtype=jnp.int32), others
    )
    worst = worst_value(x.dtype, largest=True).view(carrier), np.int32(2**31 - 1)
    if goes_abreast:
        folded = _abreast(bits, axis, worst[0]), _abreast(ranks, axis, worst[1])
        bits, ranks = lax.reduce(folded, worst, better, (axis,))
    bits, ranks = lax.reduce((bits, ranks), worst, better, (axis,))
    return from_bits(bits, x.dtype), ranks


def _by_argmax(x: jax.Array, axis: int) -> Pair:
    ranks = lax.argmax(_exact_order(x), axis, jnp.int32)
    return from_bits(take_rank(to_bits(x), ranks, axis), x.dtype), ranks


def max_over_ranks_reference(
    x: jax.Array, axis: int, stacked: bool, target: Target
) -> list[jax.Array]:
    keeps_subnormals = target.platform == "cuda" and x.dtype in NATIVE_TYPES
    goes_abreast = target == Target("cuda", is_split=False) and _goes_abreast(x, axis)
    if target == Target("cpu", is_split=False) and x.shape[axis] >= tuning.MIN_RANKS_FOR_CPU_ARGMAX:
        values, ranks = _by_argmax(x, axis)
    elif target.platform == "cuda" and x.dtype.kind in "iu" and not goes_abreast:
        # Whole bytes of integer need no care, and XLA shares its own reductions out better.
        values, ranks = x.max(axis), lax.argmax(x, axis, jnp.int32)
    else:
        order = (lambda x: x) if keeps_subnormals else _exact_order
        values, ranks = _first_largest(x, axis, order, goes_abreast)
    return [stack(values, ranks)] if stacked else [values, ranks]
