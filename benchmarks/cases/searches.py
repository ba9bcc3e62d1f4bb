"""top_k_dot. A shape is queries × keys × width, in bfloat16 unless stated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, beside_plain, normal

MOST_STORED_PRODUCTS = 2**29


def _vectors(*shape: int, seed: int = 0) -> jax.Array:
    return normal(*shape, dtype="bfloat16", seed=seed)


def _in_chunks(queries: Any, keys: Any, weights: Any, lengths: Any, k: int) -> Any:
    """Plain JAX has no room for all the scores."""
    heads = 1 if weights is None else weights.shape[-1]
    return jax.lax.map(
        lambda own: plain.top_k_dot(own[0], keys, k, *own[1:]),
        (queries, weights, lengths),
        batch_size=max(1, MOST_STORED_PRODUCTS // (len(keys) * heads)),
    )


def _ours(queries: Any, keys: Any, weights: Any, lengths: Any, k: int) -> Any:
    return jax_topk.top_k_dot(queries, keys, k, head_weights=weights, lengths=lengths)


def neighbours(count: int, n: int, width: int, k: int) -> Case:
    return beside_plain(
        f"nearest neighbours, {count} × {n} × {width}, k = {k}",
        functools.partial(_ours, k=k),
        functools.partial(_in_chunks, k=k),
        lambda: (_vectors(count, width), _vectors(n, width, seed=1), None, None),
    )


def precise_neighbours(count: int, n: int, width: int, k: int) -> Case:
    return beside_plain(
        f"nearest neighbours, {count} × {n} × {width}, k = {k}, float32 at the highest precision",
        functools.partial(jax_topk.top_k_dot, k=k, precision="highest"),
        functools.partial(plain.top_k_dot, k=k, precision="highest"),
        lambda: (normal(count, width), normal(n, width, seed=1)),
    )


def indexer(count: int, n: int, k: int = 2048, *, caches: int = 1, is_causal: bool = False) -> Case:
    """DeepSeek-V3.2's, with 64 heads of 128."""

    def arguments() -> tuple[Any, ...]:
        lengths = jnp.linspace(k, n, count).astype(jnp.int32) if is_causal else None
        queries, keys = _vectors(caches, count, 64, 128), _vectors(caches, n, 128, seed=1)
        return queries, keys, normal(caches, count, 64), lengths

    notes = ", causal" * is_causal + f", {caches} caches" * (caches > 1)
    ours, theirs = (
        jax.vmap(functools.partial(f, k=k), (0, 0, 0, None)) for f in (_ours, _in_chunks)
    )
    return beside_plain(f"an indexer, {count} × {n} × 128{notes}", ours, theirs, arguments)


def autoencoder_step(tokens: int, features: int, width: int, k: int) -> Case:
    """The loss, and its gradients for the encoder and the decoder."""

    def loss(library: Any, weights: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
        strengths, active = library.top_k_dot(x, weights[0], k)
        rebuilt = library.reduce_grouped(weights[1], active, jax.nn.relu(strengths))
        return ((rebuilt - x).astype(jnp.float32) ** 2).mean()

    def arguments() -> tuple[Any, ...]:
        weights = tuple(_vectors(features, width, seed=seed) * width**-0.5 for seed in (1, 2))
        return weights, _vectors(tokens, width)

    ours, theirs = (jax.value_and_grad(functools.partial(loss, each)) for each in (jax_topk, plain))
    label = f"an autoencoder's training step, {tokens} × {features} × {width}"
    return beside_plain(label, ours, theirs, arguments)


CASES = {
    "search-many-queries": neighbours(4096, 2**20, 128, 10),
    "search-wide": neighbours(256, 1_000_003, 768, 100),
    "search-few-queries": neighbours(16, 2**23, 384, 10),
    "search-encoder": neighbours(4096, 32768, 768, 32),
    "search-centroids": neighbours(10**6, 1024, 128, 1),
    "search-precise": precise_neighbours(1024, 10**6, 128, 10),
    "search-precise-few-queries": precise_neighbours(64, 4 * 10**6, 256, 2),
    "search-indexer": indexer(2048, 32768),
    "search-indexer-decode": indexer(1, 131072, caches=32),
}
