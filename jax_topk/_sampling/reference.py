"""filter_logits and sample in plain XLA, on a ranking of the row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import bit_width, from_bits, to_bits
from jax_topk._core.rows import columns_of
from jax_topk._core.rowwise import over_shared_axes
from jax_topk._sampling.noise import NoiseSource, gumbel, gumbel_abreast
from jax_topk._select.keys import to_keys
from jax_topk._select.mask.reference import up_to_place
from jax_topk._select.top_k.primitive import select_rows


class Request(NamedTuple):
    """One value for each row. `top_k` is int32, and the others float32."""

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array

    def ranks_needed(self, n: int) -> jax.Array:
        """How far each row must be ranked: 0 if neither top_k nor top_p limits it."""
        has_top_k = (self.top_k > 0) & (self.top_k < n)
        ranks = jnp.where(has_top_k, self.top_k, jnp.where(self.top_p < 1, n, 0))
        return jnp.where(self.temperature > 0, ranks, 1)


def widened(logits: jax.Array) -> jax.Array:
    """On a CPU, XLA is several times slower to compare and choose among narrow floats."""
    return logits.astype(jnp.float32) if logits.itemsize < 4 else logits


def without_nans(logits: jax.Array) -> jax.Array:
    wide = logits if bit_width(logits.dtype) >= 16 else logits.astype(jnp.float32)  # To hold -inf.
    return jnp.where(jnp.isnan(wide), -jnp.inf, wide)


def divide(values: jax.Array, temperature: jax.Array) -> jax.Array:
    """XLA may multiply by a reciprocal, and on a CPU that of a huge number is flushed to 0."""
    shrink = jnp.where(temperature > 2.0**64, np.float32(0.25), np.float32(1))
    return values.astype(jnp.float32) * shrink / (temperature * shrink)


def is_greedy(best: jax.Array, temperature: jax.Array) -> jax.Array:
    """Whether only the best entry stays, undivided. Not every device keeps subnormal numbers."""
    is_positive = temperature >= jnp.finfo(jnp.float32).tiny
    return ~(is_positive & jnp.isfinite(divide(best, temperature)))


def keeps_only_best(best: jax.Array, request: Request) -> jax.Array:
    return (is_greedy(best[..., 0], request.temperature) | (request.min_p > 1))[..., None]


def log_ratios(logits: jax.Array, best: jax.Array, temperature: jax.Array) -> jax.Array:
    """Of each probability to the best one. Halves cannot overflow when they are subtracted."""
    halves = logits.astype(jnp.float32) / 2 - best.astype(jnp.float32) / 2
    return divide(halves, temperature) * 2


def least_logit(best: jax.Array, request: Request) -> jax.Array:
    """The lowest finite one that meets min-p, so that an entry takes only a comparison."""
    temperature, log_min_p = request.temperature[..., None], jnp.log(request.min_p)[..., None]
    best, lowest = best.astype(jnp.float32), jnp.finfo(jnp.float32).min
    nearest = (best / 2 + temperature * (log_min_p / 2)) * 2
    is_short = log_ratios(nearest, best, temperature) < log_min_p
    least = jnp.minimum(jnp.where(is_short, jnp.nextafter(nearest, jnp.inf), nearest), best)
    least = jnp.where(log_min_p > 0, jnp.inf, jnp.where(least > lowest, least, lowest))
    return lax.optimization_barrier(least)  # Or XLA may work it out again for each entry.


def meets_min_p(logits: jax.Array, best: jax.Array, request: Request) -> jax.Array:
    return logits.astype(jnp.float32) >= least_logit(best, request)


def _prefix_length(ranked: jax.Array, request: Request) -> jax.Array:
    """How many of the best-first logits survive, if the row is not greedy."""
    temperature, top_k, top_p, min_p = (setting[..., None] for setting in request)
    is_kept = ((columns_of(ranked) < top_k) | (top_k <= 0)) & (ranked > -jnp.inf)
    ratios = log_ratios(ranked, ranked[..., :1], temperature)
    masses = jnp.where(is_kept, jnp.exp(ratios), 0)
    # Summing from the worst entry up keeps a long tail from being rounded away.
    from_here = lax.cumsum(masses, masses.ndim - 1, reverse=True)
    is_kept &= ~(top_p < 1) | (from_here[..., :1] - from_here < top_p * from_here[..., :1])
    is_kept &= ~(ratios < jnp.log(min_p))
    return is_kept.sum(-1, dtype=jnp.int32)


def _survivors(
    logits: jax.Array, request: Request, max_k: int, implementation: str | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The best `max_k` logits, their tokens, how many survive, and whether the row is greedy."""
    ranked, ranking = select_rows(logits, max_k, largest=True, implementation=implementation)
    greedy = is_greedy(ranked[..., 0], request.temperature)
    length = _prefix_length(ranked, request)
    return ranked, ranking, jnp.where(greedy, 1, jnp.maximum(length, 1)), greedy


def _divided_or_dropped(
    logits: jax.Array, is_kept: jax.Array, greedy: jax.Array, request: Request
) -> jax.Array:
    is_kept &= logits > -jnp.inf
    return jnp.where(
        is_kept, divide(logits, jnp.where(greedy, 1, request.temperature)[..., None]), -jnp.inf
    )


def filter_reference(
    logits: jax.Array, request: Request, max_k: int, implementation: str | None
) -> jax.Array:
    """No row needs more than `max_k` ranks, which is at least 1. `implementation` is top_k's."""
    logits = without_nans(logits)
    ranked, ranking, count, greedy = _survivors(logits, request, max_k, implementation)
    is_unranked = ~greedy & (request.ranks_needed(logits.shape[-1]) == 0)
    is_likely = meets_min_p(logits, ranked[..., :1], request)
    is_kept = up_to_place(logits, ranking, count, True) | (is_unranked[..., None] & is_likely)
    return _divided_or_dropped(logits, is_kept, greedy, request)


def _noise_for(logits: jax.Array, noise: NoiseSource) -> jax.Array:
    return gumbel(noise, logits.shape[-1], columns_of(logits))


def draw(filtered: jax.Array, noise: NoiseSource, stores_scores: bool) -> jax.Array:
    """On a CPU, XLA makes scores that are not stored inside the argmax's scalar loop."""

    def token(rows: jax.Array, *own: jax.Array) -> jax.Array:
        noisy = rows + _noise_for(rows, NoiseSource(*own))
        noisy = lax.optimization_barrier(noisy) if stores_scores else noisy
        return lax.argmax(noisy, rows.ndim - 1, jnp.int32)[..., None]

    return over_shared_axes(token, filtered, *jax.tree.leaves(noise))


def draw_abreast(filtered: jax.Array, noise: NoiseSource) -> jax.Array:
    noisy = filtered + gumbel_abreast(noise, filtered.shape[-1])
    return lax.argmax(noisy, filtered.ndim - 1, jnp.int32)[..., None]


def best_token(logits: jax.Array) -> jax.Array:
    return lax.argmin(to_keys(without_nans(logits), True), logits.ndim - 1, jnp.int32)[..., None]


def filter_unranked(logits: jax.Array, request: Request) -> jax.Array:
    """With neither top_k nor top_p."""
    is_first = columns_of(logits) == best_token(logits)
    logits = without_nans(logits)
    best = logits.max(-1, keepdims=True)
    greedy = is_greedy(best[..., 0], request.temperature)
    is_kept = is_first | (~greedy[..., None] & meets_min_p(logits, best, request))
    return _divided_or_dropped(logits, is_kept, greedy, request)


def filter_unranked_with_a_branch(
    logits: jax.Array, request: Request, has_min_p: bool
) -> jax.Array:
    """Only a row that keeps one entry needs all of that."""
    best = without_nans(logits.astype(jnp.float32)).max(-1, keepdims=True)

    def usual() -> jax.Array:
        own = logits.astype(jnp.float32)
        is_kept = (own > -jnp.inf) & (meets_min_p(own, best, request) if has_min_p else True)
        return jnp.where(is_kept, divide(own, request.temperature[..., None]), -jnp.inf)

    is_usual = ~keeps_only_best(best, request)
    return lax.cond(is_usual.all(), usual, lambda: filter_unranked(logits, request))


def _first_highest(scores: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    rising = bits ^ (bits >> 31 & 0x7FFFFFFF)  # In fewer instructions than `to_keys`.
    return lax.argmax(rising, scores.ndim - 1, jnp.int32)[..., None]


def draw_with_min_p(logits: jax.Array, request: Request, noise: NoiseSource) -> jax.Array:
    """In two passes, for a device that keeps subnormal numbers."""
    best = without_nans(logits).max(-1, keepdims=True).astype(jnp.float32)
    is_alone, logits = keeps_only_best(best, request), logits.astype(jnp.float32)
    noisy = divide(logits, request.temperature[..., None]) + _noise_for(logits, noise)
    is_kept = logits >= jnp.where(is_alone, best, least_logit(best, request))
    return _first_highest(jnp.where(is_kept, jnp.where(is_alone, logits, noisy), -jnp.inf))


def draw_unfiltered(logits: jax.Array, temperature: jax.Array, noise: NoiseSource) -> jax.Array:
    """In one pass, for a device that keeps subnormal numbers.

    Where a quotient overflows, the logit stands in for it. A power of two shrinks the other scores
    so far that the order is kept.
    """
    logits, temperature = without_nans(logits).astype(jnp.float32), temperature[..., None]
    shrink = from_bits(to_bits(jnp.minimum(temperature, 1)) & 0x7F800000, jnp.float32) / 2
    divided = divide(logits, temperature)
    is_soft = (temperature >= jnp.finfo(jnp.float32).tiny) & jnp.isfinite(divided)
    return _first_highest(
        jnp.where(is_soft, (divided + _noise_for(logits, noise)) * shrink, logits)
    )


def luckiest(noisy: jax.Array, tokens: jax.Array, n: int) -> jax.Array:
    """The lowest of the tokens, all below `n`, that have the highest score."""
    return jnp.where(noisy == noisy.max(-1, keepdims=True), tokens, n).min(-1)


def draw_from_ranking(
    logits: jax.Array, request: Request, noise: NoiseSource, max_k: int, implementation: str | None
) -> jax.Array:
    """No row keeps more than `max_k` entries, so only those get noise."""
    ranked, tokens, count, greedy = _survivors(without_nans(logits), request, max_k, implementation)
    filtered = _divided_or_dropped(ranked, columns_of(ranked) < count[..., None], greedy, request)
    n = logits.shape[-1]
    noisy = filtered + gumbel(noise, n, tokens)
    return luckiest(noisy, tokens, n)[..., None]
