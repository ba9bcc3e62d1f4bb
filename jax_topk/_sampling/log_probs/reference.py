"""log_probs in plain XLA, on top_k and filter_logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.rows import columns_of
from jax_topk._sampling import primitive as sampler
from jax_topk._sampling.reference import Request, divide, is_greedy, log_ratios, without_nans
from jax_topk._sampling.vocabulary import Vocabulary
from jax_topk._select.keys import to_keys


class Operands(NamedTuple):
    logits: jax.Array
    request: Request
    tokens: jax.Array  # int32, one for each row.


class Options(NamedTuple):
    filters: sampler.Options
    num_top: int  # From 1 to the vocabulary's size.
    vocabulary: Vocabulary  # It is split only if there is no filter.

    @property
    def implementation(self) -> str | None:
        return self.filters.implementation

    def has_filter(self) -> bool:
        return self.filters.max_k is not None or self.filters.has_min_p


class Results(NamedTuple):
    """As LogProbs, but all with a last axis."""

    chosen: jax.Array
    rank: jax.Array
    top: jax.Array
    top_tokens: jax.Array


def rank_of(tokens: jax.Array, logits: jax.Array, vocabulary: Vocabulary) -> jax.Array:
    """`tokens` is `[..., 1]`, and `logits` has no NaN."""
    keys = to_keys(logits, True)
    own = vocabulary.take(keys, tokens)
    is_ahead = (keys < own) | ((keys == own) & (vocabulary.own_tokens(logits) < tokens))
    exists = (tokens >= 0) & (tokens < vocabulary.size)
    return jnp.where(exists, vocabulary.sum(is_ahead.astype(jnp.int32)), -1)


def _survives_dividing(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    return divide(logits, temperature[..., None]) > -jnp.inf


def survivors(operands: Operands, options: Options) -> jax.Array:
    """A mask, for the rows that are not greedy."""
    logits, request, _ = operands
    if options.has_filter():
        return sampler.filter_logits_p((logits, request), options.filters) > -jnp.inf
    return _survives_dividing(without_nans(logits), request.temperature)


def log_probs_in_xla(operands: Operands, options: Options, is_cpu: bool = False) -> Results:
    """A row that is not greedy keeps a prefix of its ranking, so a rank tells what survives."""
    logits, temperature = without_nans(operands.logits), operands.request.temperature
    tokens, vocabulary = operands.tokens[..., None], options.vocabulary
    ranked, top_tokens = vocabulary.best(logits, options.num_top, options.implementation)
    best, is_kept = ranked[..., :1], survivors(operands, options)
    if is_cpu and options.num_top == 1:  # If `top` goes unused, XLA can then drop the ranking.
        best = logits.max(-1, keepdims=True)
    masses = jnp.exp(log_ratios(logits, best, temperature[..., None]))
    log_total = jnp.log(vocabulary.sum(jnp.where(is_kept, masses, 0)))
    greedy = is_greedy(best[..., 0], temperature)[..., None]

    def log_prob(logits: jax.Array, ranks: jax.Array) -> jax.Array:
        found = jnp.where(greedy, 0, log_ratios(logits, best, temperature[..., None]) - log_total)
        if options.has_filter():
            survives = ranks < vocabulary.sum(is_kept.astype(jnp.int32))
        else:  # That saves a pass.
            survives = _survives_dividing(logits, temperature)
        return jnp.where(jnp.where(greedy, ranks == 0, (ranks >= 0) & survives), found, -jnp.inf)

    rank = rank_of(tokens, logits, vocabulary)
    top = log_prob(ranked, columns_of(ranked))
    chosen = log_prob(vocabulary.take(logits, tokens), rank)
    return Results(chosen, rank, top, jnp.where(top > -jnp.inf, top_tokens, -1))
