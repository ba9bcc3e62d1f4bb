"""Each operation as one would write it in plain JAX, with no care for ties, NaN or wild indices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk

Pair = tuple[jax.Array, jax.Array]


def pair(name: str, **options: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """jax_topk's function of that name, and its twin here."""
    ours, theirs = getattr(jax_topk, name), globals()[name]
    return functools.partial(ours, **options), functools.partial(theirs, **options)


def top_k(x: jax.Array, k: int, axis: int = -1, lengths: jax.Array | None = None) -> Any:
    if lengths is not None:
        x = jnp.where(
            lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) < lengths[..., None], x, -jnp.inf
        )
    return lax.top_k(x, k, axis=axis)


def merge_top_k(a: Pair, b: Pair, k: int) -> Pair:
    values, indices = (jnp.concatenate(parts, -1) for parts in zip(a, b, strict=True))
    best, places = lax.top_k(values, k)
    return best, jnp.take_along_axis(indices, places, -1)


def _kth_largest(x: jax.Array, k: int | jax.Array) -> jax.Array:
    if isinstance(k, int):
        return lax.top_k(x, k)[0][:, -1:]
    return jnp.take_along_axis(jnp.sort(x), -k[:, None], -1)


def top_k_mask(x: jax.Array, k: int | jax.Array) -> jax.Array:
    return x >= _kth_largest(x, k)


def max_over_ranks(x: jax.Array, axis: int) -> Pair:
    return x.max(axis), x.argmax(axis)


def filter_logits(
    logits: jax.Array, temperature: Any = 1, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> jax.Array:
    x = logits.astype(jnp.float32) / temperature
    if top_k is not None:
        best = lax.top_k(x, top_k)[0]
        x = jnp.where(x >= best[:, -1:], x, -jnp.inf)
    if top_p is not None:
        ranked = jnp.sort(x, descending=True) if top_k is None else best
        chances = jax.nn.softmax(ranked)
        kept = jnp.where(chances.cumsum(-1) - chances < top_p, ranked, jnp.inf)
        x = jnp.where(x >= kept.min(-1, keepdims=True), x, -jnp.inf)
    if min_p is not None:
        x = jnp.where(x >= x.max(-1, keepdims=True) + jnp.log(min_p), x, -jnp.inf)
    return x


def sample(key: jax.Array, logits: jax.Array, temperature: float = 1, **filters: Any) -> jax.Array:
    if temperature == 0:
        return logits.argmax(-1)
    return jax.random.categorical(key, filter_logits(logits, temperature, **filters))


def log_probs(logits: jax.Array, tokens: jax.Array, num_top: int, **settings: Any) -> Any:
    p, own = jax.nn.log_softmax(filter_logits(logits, **settings)), tokens[:, None]
    rank = (logits > jnp.take_along_axis(logits, own, -1)).sum(-1)
    top, best = lax.top_k(p, num_top)
    return jnp.take_along_axis(p, own, -1)[:, 0], rank, top, jnp.where(top > -jnp.inf, best, -1)


def dot_scores(queries: jax.Array, keys: jax.Array, head_weights: Any, precision: Any) -> jax.Array:
    products = jnp.einsum(
        "...d,nd->...n", queries, keys, precision=precision, preferred_element_type=jnp.float32
    )
    if head_weights is None:
        return products
    return (jax.nn.relu(products) * head_weights[..., None]).sum(-2)


def top_k_dot(
    queries: jax.Array,
    keys: jax.Array,
    k: int,
    head_weights: Any = None,
    lengths: Any = None,
    precision: Any = None,
) -> Any:
    return top_k(dot_scores(queries, keys, head_weights, precision), k, lengths=lengths)


def route(logits: jax.Array, k: int, selection_bias: jax.Array | None = None) -> Pair:
    scores = jax.nn.softmax(logits.astype(jnp.float32))
    experts = lax.top_k(scores if selection_bias is None else scores + selection_bias[None], k)[1]
    weights = jnp.take_along_axis(scores, experts, -1)
    return weights / weights.sum(-1, keepdims=True), experts


def route_in_groups(
    logits: jax.Array, k: int, bias: jax.Array, num_groups: int, top_groups: int
) -> Pair:
    scores = jax.nn.sigmoid(logits)
    grouped = (scores + bias[None]).reshape(len(logits), num_groups, -1)
    is_in = top_k_mask(lax.top_k(grouped, 2)[0].sum(-1), top_groups)[..., None]
    experts = lax.top_k(jnp.where(is_in, grouped, -jnp.inf).reshape(logits.shape), k)[1]
    weights = jnp.take_along_axis(scores, experts, -1)
    return weights / weights.sum(-1, keepdims=True), experts


def dispatch(x: jax.Array, experts: jax.Array, num_experts: int) -> tuple[jax.Array, ...]:
    """The rows, the groups' sizes and the slots."""
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=num_experts)
    return x[order // experts.shape[-1]], sizes, jnp.argsort(order).reshape(experts.shape)


def reduce_grouped(x: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    return (x[indices] * weights[..., None]).sum(1).astype(x.dtype)


def swiglu(x: jax.Array) -> jax.Array:
    return jax.nn.silu(x[:, ::2]) * x[:, 1::2]


def quantize(x: jax.Array, dtype: Any = jnp.float8_e4m3fn) -> Pair:
    blocks = x.astype(jnp.float32).reshape(len(x), -1, 32)
    exponents = jnp.ceil(jnp.log2(abs(blocks).max(-1, keepdims=True) / float(jnp.finfo(dtype).max)))
    data = (blocks * jnp.exp2(-exponents)).astype(dtype)
    return data.reshape(x.shape), (exponents[..., 0] + 127).astype(jnp.uint8)


def dequantize(data: jax.Array, scales: jax.Array) -> jax.Array:
    factors = jnp.exp2(scales.astype(jnp.float32) - 127)
    return (data.astype(jnp.float32).reshape(*scales.shape, 32) * factors[..., None]).reshape(
        data.shape
    )
