"""The right answers for top_k_dot, from all the scores in float64."""

import jax
import numpy as np

import jax_topk
from tests.support import oracle


def wide(x):
    return np.asarray(x).astype(np.float64)


def scores(queries, keys, bias=None, head_weights=None):
    with np.errstate(invalid="ignore"):
        found = wide(queries) @ wide(keys).T
        if head_weights is not None:
            found = (np.maximum(found, 0) * wide(head_weights)[..., None]).sum(-2)
        found = found + (0.0 if bias is None else wide(bias)) + 0.0
    return np.where(np.isnan(found), np.nan, found)


def top_k_dot(queries, keys, k, bias=None, head_weights=None, **options):
    return oracle.top_k(scores(queries, keys, bias, head_weights).astype("f4"), k, **options)


def gradients(indices, dy, queries, keys, bias=None, head_weights=None):
    """Of `(dy * scores).sum()`, for queries with one batch axis."""
    queries, keys = wide(queries), wide(keys)
    by_score = np.zeros((len(queries), len(keys) + 1))
    np.put_along_axis(by_score, np.asarray(indices), wide(dy), 1)
    by_score = by_score[:, :-1]
    found = {} if bias is None else {"bias": by_score.sum(0)}
    if head_weights is None:
        return found | {"queries": by_score @ keys, "keys": by_score.T @ queries}
    products = queries @ keys.T
    by_product = by_score[:, None] * wide(head_weights)[..., None] * (products > 0)
    return found | {
        "queries": by_product @ keys,
        "keys": np.einsum("qhn,qhd->nd", by_product, queries),
        "head_weights": (by_score[:, None] * np.maximum(products, 0)).sum(-1),
    }


def make_search(count, n, depth, heads=None, has_bias=False, dtype="f4", seed=0, most=2):
    """Small whole numbers, so that every sum is exact and ties abound."""
    rng = np.random.default_rng([seed, count, n, depth])

    def whole(*shape, dtype="f4"):
        return rng.integers(-most, most + 1, shape).astype(dtype)

    lead = (count,) if heads is None else (count, heads)
    operands = {"queries": whole(*lead, depth, dtype=dtype), "keys": whole(n, depth, dtype=dtype)}
    if heads is not None:
        operands["head_weights"] = whole(*lead)
    return operands | ({"bias": whole(n)} if has_bias else {})


def check_mapped(run, examples, mapped, k):
    """Under vmap, by `run(search, operands)`. Those not `mapped` are the first example's."""
    stacked = {name: np.stack([each[name] for each in examples]) for name in mapped}
    found = run(jax.vmap(lambda own: jax_topk.top_k_dot(k=k, **examples[0] | own)), stacked)
    for example, got in zip(examples, zip(*found, strict=True), strict=True):
        own = examples[0] | {name: example[name] for name in mapped}
        jax.tree.map(oracle.assert_same_bits, got, top_k_dot(k=k, **own))
