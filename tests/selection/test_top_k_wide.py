"""64-bit types, which the default selects a word at a time."""

import functools

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk._select.top_k import wide
from tests.support import oracle
from tests.support.implementations import GPU_KERNELS, Implementation

defaults = pytest.mark.parametrize(
    "implementation", [pytest.param(Implementation(None, "cpu"), id="cpu"), GPU_KERNELS[0]]
)
EDGES = np.array([0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1], np.uint64)
SHAPE = 12, 4000


def rows_of_words(dtype):
    """Each word is random or lies at an edge. The later rows have ever more ties."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**32, (2, *SHAPE), np.uint64)
    is_edge = rng.random(words.shape) < np.linspace(0, 1.5, SHAPE[0])[:, None]
    high, low = np.where(is_edge, rng.choice(EDGES, words.shape), words)
    high[-3:], low[-1] = EDGES[[0, -1, -1], None], EDGES[-1]
    low[-3:-1] = np.where(rng.random(SHAPE[1]) < 0.005, 7, EDGES[[0, -1], None])
    return (high << 32 | low).view(dtype)


@pytest.mark.sweep
@defaults
@pytest.mark.parametrize("dtype", ["u8", "f8", "i8"])
@pytest.mark.parametrize("mode", ["smallest", "largest"])
def test_ties_in_either_word(implementation, dtype, mode):
    with jax.enable_x64():
        for k in (1, 50, 1000):
            implementation.check(rows_of_words(dtype), k, mode=mode)
        lengths = np.array([0, 1, 49, 50, 51, 4000] * 2)
        implementation.check(rows_of_words(dtype), 50, mode=mode, starts=3, lengths=lengths)


@defaults
@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_small_arrays(implementation, dtype):
    with jax.enable_x64():
        for n, k in ((16, 3), (200, 100), (900, 850)):
            for mode in ("largest", "smallest"):
                implementation.check(rows_of_words(dtype)[:, :n].copy(), k, mode=mode)


def test_ordering_by_counting():
    x = rows_of_words("f8")[:, :200]
    with jax.enable_x64():
        got = wide.ordered_by_counting(*jax.device_put(oracle.top_k(x, 9)))
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(x, 9, sorted=False))


@pytest.mark.parametrize("mode", ["smallest", "largest"])
def test_marking_after_a_sort(mode):
    x = rows_of_words("f8")[:, :200]
    select = functools.partial(jax_topk.top_k, k=90, mode="smallest", sorted=False)
    with jax.enable_x64():
        got = wide.by_index_after_a_sort(jax.device_put(x), 90, select, mode == "largest")
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(x, 90, mode=mode, sorted=False))


@defaults
def test_only_the_winners_are_sorted_and_a_row_may_be_shared(implementation):
    x, lengths = rows_of_words("f8"), np.array([9, 3000])
    with jax.enable_x64():
        select = jax.jit(jax.vmap(lambda x, n: jax_topk.top_k(x, 20, lengths=n), (None, 0)))
        assert select.lower(implementation.put(x), lengths).as_text().count("@jax_topk_top_k") == 2
        for got, n in zip(select(implementation.put(x), lengths)[1], lengths, strict=True):
            oracle.assert_same_bits(got, oracle.top_k(x, 20, lengths=n)[1])
