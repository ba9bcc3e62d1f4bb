"""Programs that between them call every kind of kernel, and what checks their results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from tests.support import expert_oracle, oracle, search_oracle
from tests.support.inputs import BF16, make_rows
from tests.support.moe_oracle import check_dispatch, check_route
from tests.support.sampling_oracle import check_filtered, check_log_probs

SELECTIONS_N, N = 70000, 20000
BIAS = np.linspace(0, 0.1, 64, dtype="f4")
ROUTER = {
    "score": "sigmoid",
    "selection_bias": BIAS,
    "num_groups": 8,
    "top_groups": 4,
    "scale": 2.5,
}


def selections(x, lengths):
    return (
        jax_topk.top_k(x[:, :100], 8, mode="smallest"),
        jax_topk.top_k(x, 50, starts=3, lengths=lengths),
        jax_topk.top_k(x, 20000, sorted=False),
        jax_topk.top_k(x, 20000),
        jax_topk.max_over_ranks(x, axis=1),
    )


def check_selections(function, rows, platform, seed=0):
    x, lengths = (
        make_rows("normal", (rows, SELECTIONS_N), seed=seed),
        30 * np.arange(rows, dtype="i4") ** 9,
    )
    want = (
        oracle.top_k(x[:, :100], 8, mode="smallest"),
        oracle.top_k(x, 50, starts=3, lengths=lengths),
        oracle.top_k(x, 20000, sorted=False),
        oracle.top_k(x, 20000),
        (x.max(1), x.argmax(1).astype("i4")),
    )
    got = function(*jax.device_put((x, lengths), jax.devices(platform)[0]))
    jax.tree.map(oracle.assert_same_bits, got, want)


def uses_operands(rows, seed=0):
    counts = np.arange(1, rows + 1, dtype="i4") * 70
    return 3 * make_rows("normal", (rows, N), seed=seed), counts, np.array([0, seed], "u4")


def row_wise_uses(x, counts, key):
    return (
        jax_topk.top_k_mask(x, counts, starts=3, lengths=N - 9),
        jax_topk.filter_logits(x, top_k=counts, top_p=0.9),
        jax_topk.sample(key, x, top_k=counts, top_p=0.9),
        jax_topk.route(x[:, :64], 4, **ROUTER),
    )


def uses(x, counts, key):
    *results, (weights, experts) = row_wise_uses(x, counts, key)
    return *results, (weights, experts), vars(jax_topk.dispatch(x[:, :8], experts, 64))


def check_uses(function, rows, platform, seed=0):
    x, counts, key = operands = uses_operands(rows, seed)
    results = function(*jax.device_put(operands, jax.devices(platform)[0]))
    mask, filtered, tokens, routed, sent = jax.tree.map(np.asarray, results)
    oracle.assert_same_bits(mask, oracle.top_k_mask(x, counts, starts=3, lengths=N - 9))
    check_filtered(filtered, x, top_k=counts, top_p=0.9)
    np.testing.assert_array_equal(tokens, jax.random.categorical(key, filtered))
    check_route(routed, x[:, :64], 4, **ROUTER)
    check_dispatch(jax_topk.Dispatch(**sent), x[:, :8], routed[1], 64)


def merges(x, counts, key):
    """With the calls whose settings are the same for all rows."""
    places = jnp.broadcast_to(jnp.arange(N, dtype=jnp.int32), x.shape)
    return (
        jax_topk.merge_top_k((x[:, :9], places[:, :9]), (x[:, 9:], places[:, 9:]), 9000),
        jax_topk.max_over_ranks(x.reshape(-1, 4, N // 4), axis=1),
        jax_topk.top_k_mask(x, 7),
        jax_topk.filter_logits(x, top_k=counts, top_p=0.9),
        jax_topk.sample(key, x, top_k=counts, top_p=0.9),
    )


def check_merges(function, rows, platform, seed=0):
    x, counts, key = operands = uses_operands(rows, seed)
    results = function(*jax.device_put(operands, jax.devices(platform)[0]))
    *selected, filtered, tokens = jax.tree.map(np.asarray, results)
    ranks = x.reshape(rows, 4, -1)
    best = ranks.max(1), ranks.argmax(1).astype("i4")
    want = [oracle.top_k(x, 9000), best, oracle.top_k_mask(x, 7)]
    jax.tree.map(oracle.assert_same_bits, selected, want)
    check_filtered(filtered, x, top_k=counts, top_p=0.9)
    np.testing.assert_array_equal(tokens, jax.random.categorical(key, filtered))


def divisions(x, counts, _):
    return jax_topk.filter_logits(x, temperature=(counts // 70 - 1).astype("f4"))


def check_divisions(function, rows, platform, seed=0):
    x, counts, _ = operands = uses_operands(rows, seed)
    filtered = function(*jax.device_put(operands, jax.devices(platform)[0]))
    check_filtered(np.asarray(filtered), x, temperature=np.arange(len(counts), dtype="f4"))


def _short_and_long(x):
    return x[:, :999], x


def cuts(x, *_):
    return [jax_topk.filter_logits(rows, min_p=0.1) for rows in _short_and_long(x)]


def check_cuts(function, rows, platform, seed=0):
    operands = uses_operands(rows, seed)
    got = function(*jax.device_put(operands, jax.devices(platform)[0]))
    for filtered, logits in zip(got, _short_and_long(operands[0]), strict=True):
        check_filtered(np.asarray(filtered), logits, min_p=0.1)


def giant_cuts(x, top_k):
    return jax_topk.filter_logits(x, top_p=0.9), jax_topk.filter_logits(x, top_k=top_k, top_p=0.9)


def check_giant_cuts(function, platform):
    x, top_k = make_rows("few values", (1, 400_000)), np.array([150_000], "i4")
    got = jax.device_get(function(*jax.device_put((x, top_k), jax.devices(platform)[0])))
    check_filtered(got[0], x, top_p=0.9)
    check_filtered(got[1], x, top_k=top_k, top_p=0.9)


def chances(x, counts, _):
    return [
        vars(jax_topk.log_probs(x, counts, temperature=0.5, top_k=top_k, num_top=3))
        for top_k in (None, counts)
    ]


def check_chances(function, rows, platform, seed=0):
    x, counts, _ = operands = uses_operands(rows, seed)
    results = jax.device_get(function(*jax.device_put(operands, jax.devices(platform)[0])))
    for found, kept in zip(results, (N, counts), strict=True):
        check_log_probs(jax_topk.LogProbs(**found), x, counts, oracle.top_k_mask(x, kept), 0.5)


def reductions(x, indices):
    y, pull_back = jax.vjp(lambda x: jax_topk.reduce_grouped(x, indices), x)
    return y, pull_back(y)[0]


def check_reductions(function, rows, platform, seed=0, width=40):
    x = make_rows("few values", (8, width), seed=seed)
    indices = np.random.default_rng(seed).integers(0, 8, (rows, 2), np.int32)
    counts = (indices[..., None] == np.arange(8)).sum(1).astype("f4")
    got = function(*jax.device_put((x, indices), jax.devices(platform)[0]))
    jax.tree.map(oracle.assert_same_bits, got, (counts @ x, counts.T @ counts @ x))


def slopes(x, indices, weights, dy):
    return jax.vjp(lambda x, w: jax_topk.reduce_grouped(x, indices, w), x, weights)[1](dy)


def check_slopes(function, platform):
    x, weights, dy = (make_rows("few values", shape) for shape in ((8, 5), (700, 2), (700, 5)))
    indices = np.random.default_rng(0).integers(-1, 9, (700, 2), np.int32)
    names = (indices[..., None] == np.arange(8)).astype("f4")
    want = np.einsum("tkm,tk,tn->mn", names, weights, dy), np.einsum("tkm,mn,tn->tk", names, x, dy)
    got = function(*jax.device_put((x, indices, weights, dy), jax.devices(platform)[0]))
    jax.tree.map(np.testing.assert_array_equal, got, want)


def products(rows, sizes, implementation=None):
    weights = np.arange(3 * 8 * 16).reshape(3, 8, 16) % 3
    multiply = functools.partial(jax_topk.grouped_matmul, implementation=implementation)
    y, pull_back = jax.vjp(lambda *both: multiply(*both, sizes), rows, weights.astype(rows.dtype))
    return y, *pull_back(jnp.ones_like(y))


def check_products(function, rows, platform, seed=0):
    x, sizes = np.random.default_rng(seed).integers(0, 3, (rows, 8)), np.array([1, 0, 9], "i4")
    weights, dy = np.arange(3 * 8 * 16).reshape(3, 8, 16) % 3, np.ones((rows, 16))
    y, gradients = expert_oracle.grouped_matmul(
        x, weights, sizes, np.zeros((3, 16)), lambda z: z, dy
    )
    got = function(*jax.device_put((x.astype(BF16), sizes), jax.devices(platform)[0]))
    for ours, want in zip(got, (y, gradients["rows"], gradients["weights"]), strict=True):
        oracle.assert_same_bits(ours, want.round().astype(BF16))


def scores(queries, keys, bias):
    return jax_topk.top_k_dot(queries, keys, 5, bias=bias)


def check_scores(function, platform):
    operands = search_oracle.make_search(9, 70, 16, has_bias=True, dtype=BF16)
    got = function(*jax.device_put([*operands.values()], jax.devices(platform)[0]))
    jax.tree.map(oracle.assert_same_bits, got, search_oracle.top_k_dot(k=5, **operands))
