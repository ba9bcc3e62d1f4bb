"""route in plain XLA, on top_k."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._select.gather import take_or
from jax_topk._select.keys import to_keys
from jax_topk._select.mask.reference import up_to_place
from jax_topk._select.top_k.primitive import select_rows

# Their order is part of the FFI signature.
SCORES = ("softmax", "sigmoid", "sqrt_softplus", "identity")
_OUT_KEY = np.uint32(2**32 - 1)
_NAN_KEY = _OUT_KEY - np.uint32(1)


@dataclasses.dataclass(frozen=True)
class Router:
    k: int
    score: str
    groups: int  # 0 for none.
    top_groups: int
    sums_top_two: bool
    normalize: bool
    scale: float

    @property
    def drops_groups(self) -> bool:
        return self.top_groups < self.groups


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
    """Far below zero, softplus is the exponential, and underflows."""
    is_low = logits < -20
    return jnp.where(is_low, logits, jnp.log(jax.nn.softplus(jnp.where(is_low, 0, logits)))) / 2


def _scores(logits: jax.Array, score: str) -> jax.Array:
    if score == "identity":
        return logits
    if score == "sqrt_softplus":
        is_low = logits < -20  # There the plain formula's derivative comes to 0 / 0.
        high = jnp.sqrt(jax.nn.softplus(jnp.where(is_low, 0, logits)))
        return jnp.where(is_low, jnp.exp(jnp.where(is_low, logits, 0) / 2), high)
    return jax.nn.softmax(logits) if score == "softmax" else jax.nn.sigmoid(logits)


def _over_sum(values: jax.Array, scores: jax.Array) -> jax.Array:
    """`values` over the sum of each row of `scores`, or zero where that is zero."""
    # In the kernel's order: with both signs, the order decides whether a sum comes to zero.
    first, rest = scores[..., 0], jnp.moveaxis(scores[..., 1:], -1, 0)
    total = jax.lax.scan(lambda total, score: (total + score, None), first, rest, unroll=16)[0]
    is_zero = total[..., None] == 0
    return jnp.where(is_zero, 0, values / jnp.where(is_zero, 1, total[..., None]))


@jax.custom_jvp
def _shares(scores: jax.Array) -> jax.Array:
    return _over_sum(scores, scores)


@_shares.defjvp
def _shares_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX's rule for a quotient squares the sum, which underflows long before the sum does."""
    (scores,), (moved,) = primals, tangents
    shares = _shares(scores)
    return shares, _over_sum(moved - shares * moved.sum(-1, keepdims=True), scores)


def weights_of(logits: jax.Array, experts: jax.Array, router: Router) -> jax.Array:
    """The differentiable half of a router."""
    logits = logits.astype(jnp.float32)
    chosen = take_or(logits, experts, np.float32(0))
    if router.normalize and router.score == "identity":
        weights = _shares(chosen)
    elif router.normalize:
        # A softmax of the scores' logarithms cannot come to 0 / 0.
        log_score = {"sigmoid": jax.nn.log_sigmoid, "sqrt_softplus": _log_sqrt_softplus}
        logs = log_score.get(router.score, lambda x: x)(chosen)
        most = jax.lax.stop_gradient(logs).max(-1, keepdims=True)
        weights = jax.nn.softmax(
            jnp.where(jnp.isinf(most), jnp.where(logs == most, 0, -jnp.inf), logs)
        )
    elif router.score == "softmax":
        weights = take_or(jax.nn.softmax(logits), experts, np.float32(0))
    else:
        weights = _scores(chosen, router.score)
    return weights * np.float32(router.scale)


def _keys_of_scores(scores: jax.Array) -> jax.Array:
    """NaN ranks last, and the zeros tie."""
    return jnp.where(jnp.isnan(scores), _NAN_KEY, to_keys(jnp.where(scores == 0, 0, scores), True))


def _in_best_groups(scores: jax.Array, router: Router, implementation: str | None) -> jax.Array:
    grouped = scores.reshape(*scores.shape[:-1], router.groups, scores.shape[-1] // router.groups)
    _, best = select_rows(
        _keys_of_scores(grouped),
        1 + router.sums_top_two,
        largest=False,
        implementation=implementation,
    )
    keys = _keys_of_scores(take_or(grouped, best, np.float32(0)).sum(-1))
    _, ranking = select_rows(keys, router.top_groups, largest=False, implementation=implementation)
    is_best = up_to_place(keys, ranking, jnp.full_like(ranking[..., 0], router.top_groups), False)
    return (is_best[..., None] | jnp.zeros_like(grouped, bool)).reshape(scores.shape)


def route_reference(
    logits: jax.Array, bias: jax.Array | None, router: Router, implementation: str | None
) -> list[jax.Array]:
    """`implementation` is top_k's."""
    if bias is None and not router.drops_groups:
        _, experts = select_rows(logits, router.k, largest=True, implementation=implementation)
    else:
        scores = _scores(logits.astype(jnp.float32), router.score)
        if bias is not None:
            scores += jax.lax.broadcast_to_rank(bias, scores.ndim)
        keys = _keys_of_scores(scores)
        if router.drops_groups:
            keys = jnp.where(_in_best_groups(scores, router, implementation), keys, _OUT_KEY)
        _, experts = select_rows(keys, router.k, largest=False, implementation=implementation)
    return [weights_of(logits, experts, router), experts]
