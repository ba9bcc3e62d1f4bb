"""The CPU's selection of a search's scores, which mends zeros and NaNs as it reads."""

import functools

import jax
import numpy as np
import pytest

from jax_topk import top_k_dot
from jax_topk._search.problem import Options
from jax_topk._search.ranking import best_scores
from tests.search import test_cpu_products
from tests.search.test_search_at_scale import cpu_program, types_of
from tests.support import oracle, search_oracle
from tests.support.inputs import F32
from tests.support.search_oracle import make_search

CALL = "custom_call @jax_topk_best_scores"
NANS = np.array([0x7FC00000, 0xFFC00000, 0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF], "u4").view(F32)

run = functools.partial(test_cpu_products.run, call=CALL)


@pytest.mark.parametrize(
    ("types", "options", "is_used"),
    [
        (types_of(100, 512, 16, None), {}, True),
        (types_of(100, 511, 16, None), {}, False),
        (types_of(100, 512, 16, 2), {}, False),
        (types_of(100, 512, 16, None), {"bias": np.ones(512, F32)}, False),
        (types_of(100, 512, 16, None), {"implementation": "xla"}, False),
    ],
)
def test_what_it_takes(types, options, is_used):
    assert (CALL in test_cpu_products.program_of(types, **options)) == is_used


def test_it_stays_out_of_saved_programs():
    assert CALL not in cpu_program(types_of(100, 512, 16, None), k=2)


@pytest.mark.parametrize(("rows", "n", "k"), [(40, 1299, 5), (1, 2**19 + 7, 60), (2, 2**20, 2100)])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("nans", [0, 3, 10**4])
def test_zeros_tie_and_nans_come_first(rows, n, k, is_sorted, nans):
    rng = np.random.default_rng(0)
    scores = rng.choice(np.array([-0.0, 0.0, -1, -np.inf], F32), (rows, n))
    scores[:, n // 2] = np.inf
    np.put_along_axis(scores, rng.integers(0, n, (rows, nans)), rng.choice(NANS, (rows, nans)), 1)
    got = run(lambda own: best_scores(own, Options(k, is_sorted, None, None)), scores)
    mended = np.where(np.isnan(scores), NANS[0], np.where(scores == 0, 0, scores))
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(mended, k, sorted=is_sorted))


def test_windows_of_negative_scores():
    operands = make_search(40, 1000, 8)
    operands["queries"], operands["keys"] = -abs(operands["queries"]), abs(operands["keys"]) + 1
    windows = {"starts": np.arange(40) * 7, "lengths": np.arange(40) ** 2 // 2}
    got = run(lambda own: top_k_dot(k=3, **own, **windows), operands)
    jax.tree.map(oracle.assert_same_bits, got, search_oracle.top_k_dot(k=3, **operands, **windows))


@pytest.mark.parametrize("mapped", [["queries"], ["keys"], ["queries", "keys"]])
def test_vmap(mapped):
    examples = [make_search(9, 600, 8, seed=i) for i in range(3)]
    search_oracle.check_mapped(run, examples, mapped, 2)
