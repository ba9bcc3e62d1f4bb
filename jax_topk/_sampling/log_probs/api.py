"""The public log_probs."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.placement import align_rows
from jax_topk._moe.slots import checked_indices
from jax_topk._sampling.checks import checked_request
from jax_topk._sampling.log_probs.primitive import log_probs_of
from jax_topk._sampling.log_probs.reference import Operands, Options, Results, rank_of
from jax_topk._sampling.reference import without_nans
from jax_topk._sampling.split import needs_whole_rows
from jax_topk._sampling.vocabulary import Vocabulary
from jax_topk._select.gather import pad_to, take_or


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogProbs:
    """Parts of p, the float32 log-probabilities of each row. Read it by attribute.

    >>> found = log_probs(jnp.array([3.0, 5.0, 1.0]), 0, top_k=1, num_top=2)
    >>> found.chosen.item(), found.rank.item(), found.top.tolist(), found.top_tokens.tolist()
    (-inf, 1, [0.0, -inf], [1, -1])

    Attributes:
        chosen: p of each token, or -inf if it was filtered out or is out of range.
        rank: int32: how many logits come ahead of it in `top_k`'s order, with NaN as -inf, whatever
            the settings. -1 if it is out of range.
        top: `[..., num_top]`: the best finite entries of p, best first, and then -inf.
        top_tokens: Their int32 tokens, and then -1.
    """

    chosen: jax.Array
    rank: jax.Array
    top: jax.Array
    top_tokens: jax.Array


def log_probs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    num_top: int = 0,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> LogProbs:
    """Parts of `p = log_softmax(filter_logits(logits, ...))`, which is never stored.

    With no settings these are the model's own log-probabilities, and with `sample`'s, those of the
    draw. Where only the best entry is kept, its p is 0.

    >>> round(log_probs(jnp.array([2.0, 2.0]), 1).chosen.item(), 3)
    -0.693

    Args:
        logits: Floats `[..., n]`. This and the settings are as in `filter_logits`.
        tokens: Integers, shaped like `logits` without the last axis.
        temperature: 0 keeps only the best entry.
        top_k: 0 or below means all.
        top_p: 1 or above means all.
        min_p: 0 or below means all.
        num_top: How many of the best entries to give, a static integer.
        axis_name: Inside `shard_map`, the mesh axis that the last axis is split over. Tokens refer
            to the whole row, and every device gets the same result.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        A `LogProbs`. Gradients of its `chosen` and `top` reach `logits` and `temperature`; which
        entries are kept counts as constant.
    """
    logits, request, filters, vocabulary = checked_request(
        logits, temperature, top_k, top_p, min_p, axis_name, implementation
    )
    tokens = arguments.integers("tokens", tokens)
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"tokens must be shaped like logits without the last axis, {logits.shape[:-1]}, "
            f"got {tokens.shape}"
        )
    tokens = checked_indices("tokens", tokens[..., None], vocabulary.size)[..., 0]
    num_top = arguments.static_size("num_top", arguments.static_int("num_top", num_top))
    return _log_probs(
        Operands(logits, request, tokens), Options(filters, num_top, vocabulary, num_top > 0)
    )


def _of_whole_rows(operands: Operands, options: Options) -> Results:
    n = operands.logits.shape[-1]
    whole = options._replace(num_top=min(options.num_top, n), vocabulary=Vocabulary(n, None))
    return log_probs_of(operands, whole)


def _of_the_best(operands: Operands, options: Options) -> Results:
    """Only they can survive, so only they are gathered."""
    logits, tokens = without_nans(operands.logits), operands.tokens[..., None]
    vocabulary, max_k = options.vocabulary, options.filters.max_k
    assert max_k is not None
    best, best_tokens = vocabulary.best(logits, max_k, options.implementation)
    rank = rank_of(tokens, lax.stop_gradient(logits), vocabulary)
    found = _of_whole_rows(Operands(best, operands.request, rank[..., 0]), options)
    return found._replace(rank=rank, top_tokens=take_or(best_tokens, found.top_tokens, -1))


@functools.partial(jax.jit, static_argnums=1)
def _log_probs(operands: Operands, options: Options) -> LogProbs:
    vocabulary, num_top = options.vocabulary, options.num_top
    options = options._replace(num_top=min(max(num_top, 1), vocabulary.size))
    logits, tokens = align_rows(operands.logits, operands.tokens)
    request = jax.tree.map(lambda x: lax.broadcast_to_rank(x, tokens.ndim), operands.request)
    operands = operands._replace(request=request)
    if vocabulary.size == 0:
        none = logits if vocabulary.axis_name is None else vocabulary.whole(logits)
        nothing = none.astype(jnp.float32), none.astype(jnp.int32)
        found = Results(*pad_to(nothing[0], nothing[1], 1, True), *nothing)
    elif vocabulary.axis_name is None:
        found = log_probs_of(Operands(logits, request, tokens), options)
    elif not options.filters.has_filter():
        found = log_probs_of(operands, options)
    elif needs_whole_rows(vocabulary, options.filters):
        found = _of_whole_rows(operands._replace(logits=vocabulary.whole(operands.logits)), options)
    else:
        found = _of_the_best(operands, options)
    top, top_tokens = pad_to(
        found.top[..., :num_top], found.top_tokens[..., :num_top], num_top, True
    )
    return LogProbs(found.chosen[..., 0], found.rank[..., 0], top, top_tokens)
