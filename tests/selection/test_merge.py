import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from tests.support import emulator, oracle
from tests.support.implementations import (
    EMULATED,
    GPU_KERNELS,
    Emulated,
    Implementation,
    through_jax,
)
from tests.support.inputs import BF16, F32, NATIVE_TYPES, make_rows

DEFAULTS = [pytest.param(Implementation(None, "cpu"), id="cpu"), GPU_KERNELS[0], *EMULATED[2:]]


def pairs_of(kind, rows, widths, dtype, index_end):
    """A tenth of the entries or more are padding."""
    rng = np.random.default_rng(0)
    return [
        (
            make_rows(kind, (rows, width), dtype, seed),
            rng.integers(-index_end // 9, index_end, (rows, width), np.int32),
        )
        for seed, width in enumerate(widths)
    ]


def check(implementation, pairs, k, mode="largest"):
    if isinstance(implementation, Emulated):
        got = emulator.merge_top_k(*pairs, k, mode=mode, device=implementation.device)
    else:
        got = jax_topk.merge_top_k(*implementation.put(pairs), k, mode=mode)
    jax.tree.map(oracle.assert_same_bits, got, oracle.merge_top_k(*pairs, k, mode))


@pytest.mark.parametrize("implementation", DEFAULTS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        (99, (1, 2)),
        (45, (24, 40)),
        (5, (64, 64)),
        (5, (128, 1)),
        (2200, (30, 41)),
        (3, (1024, 1025)),
        (2, (300, 20000)),
    ],
    ids=str,
)
def test_the_merging_kernels(implementation, dtype, rows, widths):
    n = sum(widths)
    for kind, index_end, k, mode in (
        ("normal", 2**31, n // 2, "largest"),
        ("bits", n, n + 9, "smallest"),
        ("few values", 2**20, n // 9 + 1, "largest"),
        ("constant", 40, 1, "smallest"),
        ("ascending", 5, n, "smallest"),
        ("constant", 2, n - 1, "largest"),  # The items repeat by the thousand.
    ):
        check(implementation, pairs_of(kind, rows, widths, dtype, index_end), k, mode)
    check(implementation, [(x, -abs(i) - 1) for x, i in pairs_of("bits", 2, widths, dtype, 9)], n)


def in_order(pairs, mode="largest"):
    """Best first and padding last, as top_k leaves them."""
    return [
        oracle.merge_top_k(pair, [part[:, :0] for part in pair], pair[0].shape[1], mode)
        for pair in pairs
    ]


@pytest.mark.parametrize("implementation", DEFAULTS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("widths", [(1, 4), (70, 33), (1024, 1024), (2049, 5)], ids=str)
def test_lists_in_order(implementation, dtype, widths):
    n = sum(widths)
    for kind, index_end, k, mode in (
        ("normal", 2**31, n // 2, "largest"),
        ("bits", n, n + 9, "smallest"),
        ("few values", 2**20, 3, "largest"),
        ("constant", 2, n - 1, "smallest"),
    ):
        pairs = in_order(pairs_of(kind, 3, widths, dtype, index_end), mode)
        check(implementation, pairs, k, mode)


@pytest.mark.parametrize("implementation", DEFAULTS)
@pytest.mark.parametrize("kind", ["normal", "constant"])
@pytest.mark.parametrize("which", [0, 1])
def test_one_entry_out_of_order(implementation, kind, which):
    width = 70
    pairs = pairs_of(kind, width - 1, (width, width), F32, 2**31)
    pairs = in_order([(values, abs(indices)) for values, indices in pairs])
    rows = np.arange(width - 1)
    for part in pairs[which]:
        part[rows, rows], part[rows, rows + 1] = part[rows, rows + 1], part[rows, rows]
    check(implementation, pairs, 2 * width)


@pytest.mark.parametrize("implementation", DEFAULTS)
@pytest.mark.parametrize("k", [2, 20, 186, 187])  # The tiles' best fit one slice, or just do not.
@pytest.mark.parametrize("kind", ["normal", "ascending", "few values"])
def test_a_few_of_many(implementation, k, kind):
    pairs = pairs_of(kind, 2, (400, 21000), F32, 2**31)
    pairs[0][1][1, 100:] = pairs[1][1][1] = -1
    check(implementation, pairs, k)


@pytest.mark.parametrize("implementation", DEFAULTS)
@pytest.mark.parametrize("k", [1, 4, 9])
def test_winners_that_repeat_or_lie_evenly_apart(implementation, k):
    pairs = pairs_of("normal", 4, (100, 9000), F32, 2**31)
    values, indices = pairs[1]
    values[:2, ::1024], indices[:3, ::1024] = 9, 5
    values[1, 1:4], indices[1, 1:4] = 9, (3, 3, 4)
    values[2, ::1024] = np.arange(10, 19)
    pairs[0][1][3], indices[3, 3:], indices[3, :3] = -1, -1, 0
    check(implementation, pairs, k)


@pytest.mark.parametrize("implementation", DEFAULTS[:2])
@pytest.mark.parametrize("width", [4300, 9000, 14000])
def test_many_long_lists(implementation, width):
    for kind, index_end, k in (("normal", 2**31, width), ("constant", 2, 9)):
        check(implementation, pairs_of(kind, 40, (width, width + 1), BF16, index_end), k)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F32, BF16, NATIVE_TYPES[3]], ids=str)
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_a_few_of_many_through_top_k(dtype, mode):
    merge = jax.jit(
        lambda *pairs: jax_topk.merge_top_k(*pairs, 50, mode=mode, implementation="xla")
    )
    for kind, index_end in ("normal", 2**31), ("few values", 2**20), ("extremes", 9):
        pairs = pairs_of(kind, 3, (40000, 30001), dtype, index_end)
        pairs[0][1][1:, 7:] = pairs[1][1][1:] = -1  # Fewer than k are left.
        pairs[0][1][2, :7] = 2**31 - 1
        jax.tree.map(oracle.assert_same_bits, merge(*pairs), oracle.merge_top_k(*pairs, 50, mode))


@pytest.mark.parametrize("implementation", DEFAULTS[:2])
@pytest.mark.parametrize("width", [2**19, 2**21, 2**21 + 1])
def test_merges_of_millions(implementation, width):
    if implementation.platform == "cpu" and width > 2**19:
        pytest.skip("a CPU has one kernel for all")
    check(implementation, pairs_of("normal", 1, (width, width), BF16, 2**31), width)


@pytest.mark.slow
@through_jax
@settings(max_examples=12)
@given(
    widths=st.tuples(st.integers(0, 40), st.integers(0, 40)),
    k=st.none() | st.integers(0, 90),
    kind=st.sampled_from(["bits", "extremes", "few values"]),
    dtype=st.sampled_from(NATIVE_TYPES),
    mode=st.sampled_from(["largest", "smallest"]),
)
def test_unordered_pairs_with_padding_and_duplicates(implementation, widths, k, kind, dtype, mode):
    rng = np.random.default_rng(0)
    a, b = (
        (make_rows(kind, (3, width), dtype, seed), rng.integers(-9, 30, (3, width), np.int32))
        for seed, width in enumerate(widths)
    )
    pairs = implementation.put((a, b))
    got = jax_topk.merge_top_k(*pairs, k, mode=mode, implementation=implementation.name)
    want = oracle.merge_top_k(a, b, max(widths) if k is None else k, mode)
    jax.tree.map(oracle.assert_same_bits, got, want)


@through_jax
def test_folding_chunks_equals_the_whole_row(implementation):
    x, best = make_rows("few values", (1000, 3)), None
    for first in range(900, -1, -300):
        chunk = implementation.top_k(
            x[first : first + 300], 120, axis=0, lengths=300, index_offset=first
        )
        best = (
            jax_topk.merge_top_k(best, chunk, axis=0, implementation=implementation.name)
            if best
            else chunk
        )
    jax.tree.map(oracle.assert_same_bits, best, oracle.top_k(x, 120, axis=0))


def test_gradients_reach_the_winners_alone():
    def total(a, b):
        values, indices = jax_topk.merge_top_k((a, jnp.array([0, -1])), (b, jnp.array([5, 6])), 2)
        return (values * (indices + 1)).sum()

    a, b = jnp.array([[3.0, 9.0], [0.0, 9.0]]), jnp.array([[1.0, 2.0], [1.0, 2.0]])
    gradients = jax.vmap(jax.grad(total, (0, 1)))(a, b)
    assert [g.tolist() for g in gradients] == [[[1, 0], [0, 0]], [[0, 7], [6, 7]]]


def test_wide_negative_indices_are_padding():
    a, b = (np.array([1.0, 5.0]), np.array([0, -(2**32)])), (np.array([2.0]), np.array([7]))
    assert jax_topk.merge_top_k(a, b)[1].tolist() == [7, 0]


PAIR = np.ones((2, 3), "f4"), np.ones((2, 3), "i4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": PAIR[0]}, TypeError, r"a must be a \(values, indices\) pair"),
        ({"b": PAIR[::-1]}, TypeError, "b's indices must hold integers, got float32"),
        ({"b": (PAIR[0], PAIR[1][:1])}, ValueError, "b has values of shape"),
        ({"b": (PAIR[0][:1], PAIR[1][:1])}, ValueError, "a and b may differ only along axis"),
        ({"b": (PAIR[1], PAIR[1])}, TypeError, "one type, got float32 and int32"),
        ({"b": (PAIR[0], np.full((2, 3), 2**31))}, ValueError, "b's indices must fit int32"),
        ({"k": -2}, ValueError, "k must be from 0"),
        ({"axis": 3}, ValueError, "axis=3"),
        ({"mode": "best"}, ValueError, "mode must be one of"),
        ({"implementation": "fast"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.merge_top_k(**{"a": PAIR, "b": PAIR, **arguments})


@pytest.mark.sweep
@through_jax
@pytest.mark.parametrize("dtype", NATIVE_TYPES[1:3], ids=str)
@pytest.mark.parametrize(("width", "k"), [(30, 62), (40, 90), (300, 500)])
def test_signalling_nans_survive_padding(implementation, dtype, width, k):
    if not implementation.takes(2 * width, 2 * width):  # Merging sorts all the indices.
        pytest.skip("outside the bitonic kernel's range")
    x = (oracle.raw(np.full((3, width), np.inf, dtype)) + 1).view(dtype)
    pair = x, np.zeros(x.shape, np.int32)
    got = jax_topk.merge_top_k(
        *implementation.put((pair, pair)), k, implementation=implementation.name
    )
    oracle.assert_same_bits(got[0], oracle.merge_top_k(pair, pair, k)[0])
    implementation.check(x, k, lengths=width)


@pytest.mark.parametrize(("dtype", "large"), [("u4", 2**31), ("i8", 2**32 + 1), ("u8", 2**63)])
def test_indices_too_large_for_int32(dtype, large):
    def merge(indices):
        return jax_topk.merge_top_k((np.array([9.0, 5.0]), indices), (np.ones(1), [7]), 3)

    with jax.enable_x64():
        indices = jax.numpy.asarray(np.array([large, 3], dtype))
        for call in (lambda: merge(indices), jax.jit(lambda: merge(indices))):
            with pytest.raises(ValueError, match=f"a's indices must fit int32, got {large}"):
                call()
        values, found = jax.jit(merge)(indices)
    assert (values.tolist(), found.tolist()) == ([5, 1, -np.inf], [3, 7, -1])
    assert found.dtype == np.int32
