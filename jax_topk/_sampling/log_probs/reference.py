"""log_probs in plain XLA, on top_k and filter_logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.rows import columns_of
from jax_topk._sampling import problem as sampler
from jax_topk._sampling.primitive import filter_logits_p
from jax_topk._sampling.reference import (
    Request,
    divide,
    keeps_only_best,
    log_ratios,
    meets_min_p,
    widened,
    without_nans,
)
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
    gives_top: bool  # Or else only a derivative reads the top, and XLA can drop it if none does.

    @property
    def implementation(self) -> str | None:
        return self.filters.implementation


class Results(NamedTuple):
    """As LogProbs, but all with a last axis."""

    chosen: jax.Array
    rank: jax.Array
    top: jax.Array
    top_tokens: jax.Array


class Summary(NamedTuple):
    """All that has to be read from whole rows. Each has a last axis."""

    ranked: jax.Array  # The best logits.
    top_tokens: jax.Array
    total: jax.Array  # Of the survivors' probabilities, as multiples of the best one.
    chosen: jax.Array  # The token's logit.
    rank: jax.Array
    kept: jax.Array | None = None  # How many survive. XLA counts only if they are ranked.


def rank_of(tokens: jax.Array, logits: jax.Array, vocabulary: Vocabulary) -> jax.Array:
    """`tokens` is `[..., 1]`, and `logits` has no NaN."""
    keys = to_keys(logits, True)
    own = vocabulary.take(keys, tokens)
    is_ahead = (keys < own) | ((keys == own) & (vocabulary.own_tokens(logits) < tokens))
    exists = (tokens >= 0) & (tokens < vocabulary.size)
    return jnp.where(exists, vocabulary.sum(is_ahead.astype(jnp.int32)), -1)


def _survives_unranked(
    logits: jax.Array, best: jax.Array, request: Request, options: Options
) -> jax.Array:
    """With neither top_k nor top_p, in a row that keeps more than its best entry."""
    is_kept = divide(logits, request.temperature[..., None]) > -jnp.inf
    return is_kept & meets_min_p(logits, best, request) if options.filters.has_min_p else is_kept


def survivors(operands: Operands, best: jax.Array, options: Options) -> jax.Array:
    """A mask, for the rows that keep more than their best entry."""
    logits, request, _ = operands
    if options.filters.max_k is None:
        return _survives_unranked(without_nans(widened(logits)), best, request, options)
    return filter_logits_p((logits, request), options.filters) > -jnp.inf


def _top(logits: jax.Array, options: Options, is_cpu: bool) -> tuple[jax.Array, jax.Array]:
    if options.gives_top or options.vocabulary.axis_name is not None:
        return options.vocabulary.best(logits, options.num_top, options.implementation)
    best = logits.max(-1, keepdims=True)
    if is_cpu:  # There top_k is quicker than another reduction.
        return best, options.vocabulary.best(logits, 1, options.implementation)[1]
    places = jnp.where(logits == best, columns_of(logits), logits.shape[-1] - 1)
    return best, places.min(-1, keepdims=True)


def results_of(summary: Summary, request: Request, options: Options) -> Results:
    """A row keeps a prefix of its ranking, so a rank tells what survives."""
    best, temperature = summary.ranked[..., :1], request.temperature[..., None]
    is_alone, log_total = keeps_only_best(best, request), jnp.log(summary.total)

    def log_prob(logits: jax.Array, ranks: jax.Array) -> jax.Array:
        found = jnp.where(is_alone, 0, log_ratios(logits, best, temperature) - log_total)
        if summary.kept is None:
            survives = _survives_unranked(logits, best, request, options)
        else:
            survives = ranks < summary.kept
        return jnp.where(jnp.where(is_alone, ranks == 0, (ranks >= 0) & survives), found, -jnp.inf)

    top = log_prob(summary.ranked, columns_of(summary.ranked))
    chosen = log_prob(summary.chosen, summary.rank)
    return Results(chosen, summary.rank, top, jnp.where(top > -jnp.inf, summary.top_tokens, -1))


def log_probs_in_xla(operands: Operands, options: Options, is_cpu: bool = False) -> Results:
    logits, request = without_nans(operands.logits), operands.request
    tokens, vocabulary = operands.tokens[..., None], options.vocabulary
    ranked, top_tokens = _top(logits, options, is_cpu)
    is_kept = survivors(operands, ranked[..., :1], options)
    masses = jnp.exp(log_ratios(logits, ranked[..., :1], request.temperature[..., None]))
    summary = Summary(
        ranked,
        top_tokens,
        vocabulary.sum(jnp.where(is_kept, masses, 0)),
        vocabulary.take(logits, tokens),
        rank_of(tokens, logits, vocabulary),
        None if options.filters.max_k is None else vocabulary.sum(is_kept.astype(jnp.int32)),
    )
    return results_of(summary, request, options)
