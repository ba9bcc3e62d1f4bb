"""The CPU's kernel for a search of a few queries or a few keys."""

import functools
import re

import jax
import numpy as np
import pytest

from jax_topk import top_k_dot
from jax_topk._search import chunks
from tests.search.test_search_at_scale import types_of
from tests.support import search_oracle
from tests.support.inputs import BF16
from tests.support.oracle import assert_same_bits
from tests.support.search_oracle import make_search

CALL = "custom_call @jax_topk_products"


def run(function, operands, call=CALL):
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(function).lower(operands)
        assert call in lowered.as_text()
        return lowered.compile()(operands)


def program_of(types, **options):
    search = jax.jit(functools.partial(top_k_dot, k=2, **options))
    return search.trace(**types).lower(lowering_platforms=("cpu",)).as_text()


def check(operands, k, **options):
    got = run(lambda own: top_k_dot(k=k, **own, **options), operands)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=k, **operands, **options))


@pytest.mark.parametrize(
    ("types", "options", "is_used"),
    [
        (types_of(4, 10**7, 384, None), {}, True),
        (types_of(10**7, 4, 384, None), {}, True),
        (types_of(8, 10**7, 384, None, "f4"), {"precision": "highest"}, True),
        (types_of(5, 10**7, 384, None), {}, False),
        (types_of(1, 10**7, 384, 5), {}, False),
        (types_of(1, 10**7, 31, None), {}, False),
        (types_of(1, 10**7, 384, None), {"implementation": "xla"}, False),
        (types_of(1, 10**7, 384, None), {"precision": "BF16_BF16_F32"}, False),
    ],
)
def test_what_it_takes(types, options, is_used):
    assert (CALL in program_of(types, **options)) == is_used


@pytest.mark.parametrize(("count", "n"), [(2, 2**24), (2**24, 2)])
def test_the_many_are_not_copied(count, n):
    search = jax.jit(functools.partial(top_k_dot, k=2))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = search.lower(**types_of(count, n, 1024, None)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**26


def test_it_keeps_chunks_to_skip_keys_outside_the_windows():
    program = program_of(types_of(1, 10**6, 128, None, "f4"), lengths=100)
    (keys,) = re.findall(CALL + r".*-> tensor<1x1x(\d+)xf32>", program)
    assert int(keys) < 10**6 / 4


@pytest.mark.parametrize(
    ("count", "n", "depth", "heads", "dtype"),
    [
        (1, 3000, 32, None, BF16),
        (7, 101, 33, None, "f4"),
        (4, 64, 95, None, "f2"),
        (1, 200, 64, 3, BF16),
        (3000, 3, 40, None, BF16),
        (35, 7, 128, 2, "f4"),
    ],
    ids=str,
)
def test_every_score(count, n, depth, heads, dtype):
    check(make_search(count, n, depth, heads, has_bias=depth % 2, dtype=dtype), n)


@pytest.mark.parametrize("types", [("f4", BF16), (BF16, "f4"), (BF16, "f2")], ids=str)
def test_mixed_types(types):
    operands = make_search(2, 70, 48)
    check({name: x.astype(to) for (name, x), to in zip(operands.items(), types, strict=True)}, 70)


@pytest.mark.parametrize("place", [0, 20, 39])
def test_zeros_infinities_and_nans(place):
    """Entries from 8 to 31 are read twice."""
    operands = make_search(3, 40, 40)
    operands["queries"][:, place] = 1, 0, np.inf
    operands["queries"][0] = 1
    operands["keys"][[5, 20, 39], place], operands["keys"][9:11] = (np.inf, -np.nan, -np.inf), -0.0
    check(operands, 40)


def test_a_score_that_underflows_is_positive():
    keys = np.tile(np.array([[-1e-30], [1e-30]], "f4"), (3, 32))
    scores, indices = run(lambda keys: top_k_dot(np.full(32, 1e-30, "f4"), keys, 6), keys)
    assert_same_bits(scores, np.zeros(6, "f4"))
    np.testing.assert_array_equal(indices, np.arange(6))


@pytest.mark.parametrize(("count", "n", "chunk"), [(3, 700, (2, 200)), (99, 3, (40, 2))])
@pytest.mark.parametrize("heads", [None, 2])
@pytest.mark.parametrize("has_windows", [False, True])
def test_chunks(monkeypatch, count, n, chunk, heads, has_windows):
    monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(*chunk))
    windows = {"starts": n // 3, "lengths": np.arange(count) * n // count} if has_windows else {}
    check(make_search(count, n, 32, heads, has_bias=True), 2, **windows)


@pytest.mark.parametrize("mapped", [["queries"], ["keys"], ["bias"], ["queries", "keys"]])
@pytest.mark.parametrize(("count", "n"), [(2, 50), (50, 2)])
def test_vmap(mapped, count, n):
    examples = [make_search(count, n, 32, has_bias=True, seed=i) for i in range(3)]
    search_oracle.check_mapped(run, examples, mapped, 2)


def test_a_querys_bits_do_not_depend_on_the_batch():
    rng = np.random.default_rng(0)
    queries, keys = (rng.standard_normal((count, 333), "f4") for count in (7, 100))
    search = functools.partial(top_k_dot, keys=keys, k=100)
    together = run(search, queries)
    exact = np.take_along_axis(search_oracle.scores(queries, keys), np.asarray(together[1]), 1)
    np.testing.assert_allclose(together[0], exact, atol=2e-5)
    for i in 0, 4:
        jax.tree.map(lambda x, y, i=i: assert_same_bits(x, y[i]), run(search, queries[i]), together)
