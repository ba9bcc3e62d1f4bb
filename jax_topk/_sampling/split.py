"""Draws from a vocabulary that is split over devices, with no gather of its rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.mesh_axis import side_by_side
from jax_topk._sampling.noise import gumbel, noise_source
from jax_topk._sampling.primitive import filter_logits_p
from jax_topk._sampling.problem import Options
from jax_topk._sampling.reference import Request, divide, is_greedy, luckiest, without_nans
from jax_topk._sampling.vocabulary import Vocabulary
from jax_topk._select.gather import take_or


def needs_whole_rows(vocabulary: Vocabulary, options: Options) -> bool:
    return options.has_min_p if options.max_k is None else options.max_k == vocabulary.size


def _noise(keys: jax.Array, rows: Any, n: int, is_addressed: bool) -> Callable[..., jax.Array]:
    """From tokens to their noise."""
    if is_addressed:
        source = jax.tree.map(lambda x: jnp.broadcast_to(x, rows), noise_source(keys, rows))
        return functools.partial(gumbel, source, n)
    make: Any = functools.partial(
        jax.random.gumbel, shape=(*rows[keys.ndim :], n), dtype=jnp.float32
    )
    for _ in range(keys.ndim):
        make = jax.vmap(make)
    return lambda tokens: take_or(
        make(keys), jnp.broadcast_to(tokens, (*rows, tokens.shape[-1])), 0
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def sample_split(
    keys: jax.Array,
    part: jax.Array,
    request: Request,
    vocabulary: Vocabulary,
    options: Options,
    is_addressed: bool,
) -> jax.Array:
    """`is_addressed` tells whether `gumbel` gives these keys' noise."""
    part, n = without_nans(part), vocabulary.size
    noise_of = _noise(keys, part.shape[:-1], n, is_addressed)
    best, tokens = vocabulary.best(part, options.max_k or 1, options.implementation)
    if options.max_k is not None:
        return luckiest(filter_logits_p((best, request), options) + noise_of(tokens), tokens, n)

    own = vocabulary.own_tokens(part)
    temperature = jnp.broadcast_to(request.temperature, part.shape[:-1])
    divided = jnp.where(part > -jnp.inf, divide(part, temperature[..., None]), -jnp.inf)
    scores = divided + noise_of(own)
    bids = scores.max(-1), lax.argmax(scores, scores.ndim - 1, jnp.int32) + own[..., 0]
    scores, bidders = (side_by_side(x[..., None], vocabulary.axis_name) for x in bids)
    greedy = is_greedy(best[..., 0], temperature)
    return jnp.where(greedy, tokens[..., 0], luckiest(scores, bidders, n))
