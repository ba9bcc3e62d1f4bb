"""What top_k_dot finds, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk import top_k_dot
from jax_topk._search import tuning
from tests.support import search_oracle
from tests.support.inputs import BF16
from tests.support.oracle import assert_same_bits
from tests.support.search_oracle import make_search
from tests.support.triton_backends import skip_unless_it_multiplies

WINDOWS = {
    "starts": np.array([0, 37, -5, 2**31 - 1, 130, -(2**31), 601]),
    "lengths": np.array([2**31 - 1, 400, 8, 9, -1, 2**31 - 1, 2]),
}


def check(backend, operands, k, precision=None, **options):
    got = top_k_dot(k=k, precision=precision, implementation=backend.name, **operands, **options)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=k, **operands, **options))


# Keys, depth and k: for all the scores, for groups scored again, and for groups of stored scores.
SHAPES = [(70, 24, 70), (1301, 16, 3), (1024, 8, 2), (700, 72, 9), (1500, 136, 2), (333, 5, 40)]
SHAPES += [(3001, 64, 2)]  # With no windows, this takes the tiles' peaks.
SHAPES += [(3, 24, 2), (21, 8, 21)]  # A tile narrows for few keys.
SHAPES += [(1024, 8, 1), (1500, 136, 1), (21, 8, 1)]  # The kernel selects, in spans or in one.


@pytest.mark.sweep
@pytest.mark.parametrize(("n", "depth", "k"), SHAPES)
@pytest.mark.parametrize("windows", [{}, WINDOWS], ids=["whole", "windows"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_exact_sums_give_the_same_bits(search_backend, n, depth, k, windows, is_sorted):
    operands = make_search(7, n, depth, has_bias=is_sorted, most=1)
    check(search_backend, operands, k, sorted=is_sorted, **windows)


@pytest.mark.parametrize(("depth", "dtype"), [(1, "f4"), (3, "f2"), (4, BF16)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_lone_query_of_a_few_entries(search_backend, depth, dtype, has_bias):
    operands = make_search(1, 333, depth, has_bias=has_bias, dtype=dtype, most=1)
    operands["queries"][:], operands["keys"][7], operands["keys"][9, 0] = -1, 0, -np.nan
    check(search_backend, operands, 333)


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "depth"), [(3, 16), (1, 8), (64, 32), (20, 72), (128, 16)])
@pytest.mark.parametrize("windows", [{}, WINDOWS], ids=["whole", "windows"])
def test_weighted_heads(search_backend, heads, depth, windows):
    check(search_backend, make_search(7, 650, depth, heads, heads % 2), 33, **windows)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("least", "room"),
    [(99, 2**30), (1, 2**30), (1, 40000)],
    ids=["as they lie", "padded", "chunks"],
)
@pytest.mark.parametrize("heads", [None, 3])
def test_long_vectors_of_an_odd_length(search_backend, monkeypatch, set_room, least, room, heads):
    monkeypatch.setitem(tuning._TABLE, 90, tuning.tuning()._replace(min_vectors_to_pad=least))
    set_room(room)
    operands = make_search(7, 301, 131, heads, has_bias=True, dtype="f2")
    operands["keys"][100, [0, -1]] = np.inf  # Its neighbours must not see them.
    check(search_backend, operands, 9)


@pytest.mark.sweep
@pytest.mark.parametrize("types", [("f2", "f2"), (BF16, BF16), ("f4", BF16), (BF16, "f2")], ids=str)
@pytest.mark.parametrize("heads", [None, 4])
def test_types(search_backend, types, heads):
    operands = make_search(5, 900, 16, heads, has_bias=True)
    for name, dtype in zip(("queries", "keys", "bias"), (*types, types[0]), strict=True):
        operands[name] = operands[name].astype(dtype)
    check(search_backend, operands, 4)


@pytest.mark.parametrize("heads", [None, 1])
@pytest.mark.parametrize("window", [{}, {"starts": 37, "lengths": 400}], ids=["whole", "window"])
def test_a_lone_query(search_backend, heads, window):
    check(search_backend, make_search(1, 700, 16, heads, has_bias=True, dtype=BF16), 5, **window)


@pytest.mark.parametrize(("depth", "heads"), [(8, None), (72, None), (8, 3)])
@pytest.mark.parametrize(("k", "precision"), [(6, None), (6, "highest"), (1, None)])
def test_nans_rank_first_and_minus_infinity_before_padding(
    search_backend, depth, heads, k, precision
):
    operands = make_search(7, 700, depth, heads, has_bias=True)
    operands["keys"][[5, 300, 699], 0] = np.inf, -np.nan, -np.inf
    operands["bias"][:320], operands["bias"][602] = -np.inf, -np.nan
    check(search_backend, operands, k, precision, **WINDOWS)
    check(search_backend, operands, k, precision, sorted=False)


@pytest.mark.sweep
@pytest.mark.parametrize("query_bits", [1, 12, 24])
@pytest.mark.parametrize(("depth", "heads"), [(8, None), (64, None), (100, None), (100, 1)])
def test_the_highest_precision_keeps_all_24_bits(search_backend, query_bits, depth, heads):
    """A query has one entry that is not zero, so each product is a score."""
    rng = np.random.default_rng(query_bits)
    queries = np.eye(depth)[rng.integers(depth, size=7)] * rng.integers(1, 2**query_bits, (7, 1))
    most = {1: 2**24, 12: 2**12, 24: 2}[query_bits]
    keys = rng.integers(1 - most, most, (1500, depth))
    operands = {"queries": queries.astype("f4"), "keys": keys.astype("f4")}
    if heads:
        operands |= {"queries": operands["queries"][:, None], "head_weights": np.ones((7, 1), "f4")}
    check(search_backend, operands, 2, "highest")


@pytest.mark.parametrize("first", [0, 1, 1 - 2**-9, 1 + 2**-9, -(2**20) - 1])
def test_the_highest_precision_at_the_ends_of_float32(search_backend, first):
    """In bfloat16, the first key would be cut to infinity, and the second rounded to it."""
    keys = np.array([0, 2.0**128 - 2.0**115, np.inf, -np.inf, 2**-100, 0], "f4")[:, None]
    keys.view("u4")[0] = 0x7F800001
    with np.errstate(over="ignore", invalid="ignore"):
        check(search_backend, {"queries": np.full((1, 1), first, "f4"), "keys": keys}, 6, "highest")


@pytest.mark.parametrize("k", [1, 3])
def test_a_zero_score_is_positive(search_backend, k):
    keys = np.tile(np.array([[-0.0], [0.0]], "f4"), (200, 1))
    check(search_backend, {"queries": np.ones((2, 1), "f4"), "keys": keys, "bias": keys[:, 0]}, k)


def test_a_short_last_group_adds_no_keys(search_backend):
    operands = make_search(2, 401, 8, has_bias=True)
    operands["bias"][:] = -np.inf
    operands["bias"][-1] = 0
    check(search_backend, operands, 3)


@pytest.mark.parametrize("options", [{}, WINDOWS], ids=["whole", "windows"])
def test_the_best_key_in_chunks(search_backend, fixed_chunks, options):
    check(search_backend, make_search(7, 711, 8, has_bias=True, most=1), 1, **options)


@pytest.mark.parametrize("heads", [None, 2])
@pytest.mark.parametrize("options", [{}, {"sorted": False, **WINDOWS}], ids=["whole", "windows"])
def test_chunks_of_queries_and_of_keys(search_backend, set_room, heads, options):
    set_room(2000 if search_backend.name == "triton" else 40000)
    operands = make_search(7, 1111, 8, heads, has_bias=True, most=1)
    check(search_backend, operands, 3, **options)


@pytest.mark.parametrize(
    ("count", "n", "depth", "heads", "k"),
    [(0, 9, 4, None, 2), (3, 0, 4, None, 2), (3, 9, 0, None, 2), (3, 9, 4, 0, 2), (3, 9, 4, 2, 0)],
)
def test_empty_arrays(search_backend, count, n, depth, heads, k):
    check(search_backend, make_search(count, n, depth, heads, has_bias=True), k, lengths=7)


def test_leading_axes_offsets_and_a_k_past_the_end(search_backend):
    operands = make_search(6, 20, 8)
    for lead in (2, 3), ():
        own = operands | {
            "queries": operands["queries"][: np.prod(lead, dtype=int)].reshape(*lead, 8)
        }
        check(search_backend, own, 25, lengths=np.arange(3) + 18 if lead else 4, index_offset=100)


@pytest.mark.parametrize(
    "mapped", [["queries"], ["keys"], ["bias", "lengths"], ["queries", "keys"]]
)
@pytest.mark.parametrize("heads", [None, 2])
def test_vmap(search_backend, mapped, heads):
    check_vmap(search_backend, mapped, heads)


@pytest.mark.parametrize(("mapped", "heads"), [(["keys"], 2), (["queries", "keys"], None)])
def test_vmap_in_chunks(search_backend, fixed_chunks, mapped, heads):
    check_vmap(search_backend, mapped, heads)


def check_vmap(search_backend, mapped, heads):
    examples = [
        make_search(3, 300, 8, heads, True, seed=i) | {"lengths": np.array([300, 5, 90 * i])}
        for i in range(2)
    ]
    stacked = {name: np.stack([each[name] for each in examples], 1) for name in mapped}

    def search(own):
        return top_k_dot(k=2, implementation=search_backend.name, **examples[0] | own)

    for i, got in enumerate(zip(*jax.vmap(search, 1)(stacked), strict=True)):
        own = examples[0] | {name: examples[i][name] for name in mapped}
        jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=2, **own))


@settings(max_examples=12)
@given(
    n=st.sampled_from([1, 33, 500]),
    k=st.sampled_from([1, 40]),
    starts=st.lists(st.integers(-40, 520), min_size=4, max_size=4),
    lengths=st.lists(st.integers(-2, 520), min_size=4, max_size=4),
    seed=st.integers(0, 99),
)
def test_any_windows(n, k, starts, lengths, seed):
    operands = make_search(4, n, 3, seed=seed) | {"starts": starts, "lengths": lengths}
    jax.tree.map(
        assert_same_bits, top_k_dot(k=k, **operands), search_oracle.top_k_dot(k=k, **operands)
    )


@pytest.mark.parametrize("n", [9, 2051], ids=["to vectors", "to lines"])
def test_the_padding_of_stored_scores_never_wins(search_backend, n):
    operands = make_search(7, n, 8)
    operands = {"queries": abs(operands["queries"]) + 1, "keys": -abs(operands["keys"]) - 1}
    check(search_backend, operands, n // 3)


def test_it_misses_nothing_among_near_duplicates(search_backend):
    rng = np.random.default_rng(0)
    keys = (rng.normal(size=(9, 16)).repeat(200, 0) + 1e-3 * rng.normal(size=(1800, 16))).astype(
        "f4"
    )
    queries = keys[::400]
    scores, indices = top_k_dot(
        queries, keys, 10, precision="highest", implementation=search_backend.name
    )
    exact = search_oracle.scores(queries, keys)
    np.testing.assert_allclose(scores, np.take_along_axis(exact, np.asarray(indices), 1), 1e-6)
    np.testing.assert_allclose(scores, -np.sort(-exact)[:, :10], 1e-6)


@pytest.mark.parametrize("heads", [None, 3])
@pytest.mark.parametrize("room", [2**20, 3000], ids=["whole", "in chunks"])
def test_gradients(search_backend, either_backward_pass, set_room, heads, room):
    set_room(room)
    operands, lengths = make_search(7, 40, 8, heads, has_bias=True), np.arange(7) * 6
    search = functools.partial(top_k_dot, k=5, lengths=lengths, implementation=search_backend.name)
    _, pull_back, indices = jax.vjp(lambda own: search(**own), operands, has_aux=True)
    dy = np.where(indices < 0, np.nan, np.arange(35).reshape(7, 5) % 4 - 1).astype("f4")
    want = search_oracle.gradients(indices, dy, **operands)
    jax.tree.map(np.testing.assert_array_equal, pull_back(dy)[0], want)


def test_a_query_with_no_keys_may_hold_nan(either_backward_pass):
    operands = make_search(2, 6, 4, 3)
    operands["queries"][0] = np.nan
    _, pull_back, _ = jax.vjp(
        lambda own: top_k_dot(k=3, lengths=[0, 2], **own), operands, has_aux=True
    )
    assert all(np.isfinite(x).all() for x in pull_back(np.ones((2, 3), "f4"))[0].values())


@pytest.mark.parametrize("heads", [None, 3])
@pytest.mark.parametrize("wild", [np.nan, np.inf, 3e38])
def test_only_winners_reach_the_gradients(either_backward_pass, heads, wild):
    """The first query alone meets the last key, and the bias masks all but three."""
    tame = make_search(4, 20, 8, heads, has_bias=True)
    tame["bias"][2:-1], lengths = -np.inf, np.array([20, 19, 19, 0])
    operands = tame | {"keys": np.concatenate([tame["keys"][:-1], np.full((1, 8), wild, "f4")])}
    search = functools.partial(top_k_dot, k=20, lengths=lengths)
    _, pull_back, indices = jax.vjp(lambda own: search(**own), operands, has_aux=True)
    dy = np.ones((4, 20), "f4")
    got, want = pull_back(dy)[0], search_oracle.gradients(indices, dy, **tame)
    for name in got:
        others = slice(-1) if name in ("keys", "bias") else slice(1, None)
        np.testing.assert_array_equal(got[name][others], want[name][others])
    assert np.isfinite(wild) or not np.isfinite(got["queries"][0]).all()


@pytest.mark.parametrize("heads", [None, 3])
def test_forward_mode_and_second_derivatives(either_backward_pass, heads):
    rng = np.random.default_rng(0)
    operands, moved = (
        jax.tree.map(
            lambda x: rng.normal(size=x.shape).astype("f4"), make_search(4, 30, 8, heads, True)
        )
        for _ in range(2)
    )

    def ours(own):
        return (top_k_dot(k=3, precision="highest", **own)[0] ** 2).sum()

    def plain(own):
        scores = jnp.dot(own["queries"], own["keys"].T, precision="highest")
        if heads:
            scores = (jax.nn.relu(scores) * own["head_weights"][..., None]).sum(1)
        return (jax.lax.top_k(scores + own["bias"][None], 3)[0] ** 2).sum()

    def derivatives(function):
        twice = jax.grad(lambda own: jax.grad(function)(own)["keys"].sum())(operands)
        return jax.jvp(jax.value_and_grad(function), (operands,), (moved,)), twice

    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(functools.partial(derivatives, each))() for each in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3), got, want)


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "heads"), [(128, None), (264, None), (1024, None), (128, 64)])
@pytest.mark.parametrize("dtype", [BF16, "f4"], ids=str)
def test_a_querys_bits_do_not_depend_on_the_batch(depth, heads, dtype):
    skip_unless_it_multiplies("triton")
    rng = np.random.default_rng(0)
    operands = make_search(300, 40001, depth, heads, has_bias=True)
    operands = jax.tree.map(lambda x: rng.standard_normal(x.shape, "f4").astype(dtype), operands)
    few = {name: x if name in ("keys", "bias") else x[7:8] for name, x in operands.items()}
    search = functools.partial(top_k_dot, k=20, precision="highest", implementation="triton")
    want = jax.tree.map(lambda x: x[7:8], search(**operands))
    jax.tree.map(assert_same_bits, search(**few), want)


QUERIES, KEYS = np.ones((3, 4), "f4"), np.ones((9, 4), "f4")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"queries": QUERIES.astype(int)}, TypeError, "queries must hold floats"),
        ({"queries": 1.0}, ValueError, r"queries must be \[..., D\], got shape \(\)"),
        ({"keys": KEYS[:, :3]}, ValueError, r"keys must be \[n, 4\]"),
        ({"keys": KEYS[None]}, ValueError, "batch them with jax.vmap"),
        ({"k": 10}, ValueError, "k=10 exceeds the 9 entries of keys"),
        ({"k": 1.5}, TypeError, "k must be a static integer"),
        ({"bias": np.ones(8)}, ValueError, r"bias must be shaped like \[n\]"),
        ({"head_weights": np.ones(4)}, ValueError, "head_weights must be shaped like"),
        ({"lengths": np.ones(4, int)}, ValueError, "lengths"),
        ({"index_offset": 2**31 - 2}, ValueError, "takes indices outside int32"),
        ({"sorted": 1}, TypeError, "sorted must be True or False"),
        ({"axis_name": "a"}, ValueError, "axis_name='a' is not a mesh axis"),
        ({"precision": "best"}, ValueError, "precision must be one that jnp.dot takes"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        top_k_dot(**{"queries": QUERIES, "keys": KEYS, "k": 2} | changes)


@pytest.mark.sweep
@pytest.mark.parametrize(("count", "n"), [(3, 301), (301, 20), (70, 301), (131, 301)])
def test_long_vectors_that_load_in_words(search_backend, count, n):
    check(search_backend, make_search(count, n, 198, dtype="f2"), 2)
