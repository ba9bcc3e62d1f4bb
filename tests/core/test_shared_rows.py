"""vmap over a row's settings alone reads the one row, and does not copy it."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jax_topk
from tests.support import emulator, oracle
from tests.support.implementations import CUDA_THROUGH_JAX, EMULATED, cuda_through_jax, through_jax
from tests.support.inputs import make_rows
from tests.support.sampling_oracle import check_filtered

SIZES = (2, 3, 2)
# Which of three nested vmaps map the rows. All of them map the setting.
PATTERNS = [pattern for pattern in itertools.product((0, None), repeat=3) if None in pattern]
patterns = pytest.mark.parametrize("pattern", PATTERNS, ids=str)


def nested(function, pattern):
    for axis in reversed(pattern):
        function = jax.vmap(function, (axis, 0))
    return function


def rows_for(pattern, n, dtype="f4"):
    """As given, and as the results see them."""
    sizes = [1 if axis is None else size for size, axis in zip(SIZES, pattern, strict=True)]
    rows = make_rows("normal", (*sizes, n)).astype(dtype)
    given = rows[tuple(0 if axis is None else slice(None) for axis in pattern)]
    return given, np.broadcast_to(rows, (*SIZES, n))


def counts_up_to(n):
    return np.random.default_rng(0).integers(0, n, SIZES, "i4")


@through_jax
@patterns
@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_top_k(implementation, pattern, dtype):
    def select(row, length):
        return jax_topk.top_k(row, 5, lengths=length, implementation=implementation.name)

    (given, rows), lengths = rows_for(pattern, 301, dtype), counts_up_to(301)
    got = nested(select, pattern)(*implementation.put((given, lengths)))
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(rows, 5, lengths=lengths))


@pytest.mark.sweep
@cuda_through_jax
@patterns
@pytest.mark.parametrize("n", [301, 2001])
def test_masks_filters_and_draws(implementation, pattern, n):
    def uses(row, setting):
        k, key = setting
        options = {"implementation": implementation.name}
        return (
            jax_topk.top_k_mask(row, k, **options),
            jax_topk.filter_logits(row, top_k=k, **options),
            jax_topk.sample(key, row, top_k=k, **options),
        )

    (given, rows), k = rows_for(pattern, n), counts_up_to(n)
    keys = jax.random.split(jax.random.key(0), SIZES)
    mask, filtered, tokens = nested(uses, pattern)(*implementation.put((given, (k, keys))))
    oracle.assert_same_bits(mask, oracle.top_k_mask(rows, k))
    check_filtered(np.asarray(filtered), rows, top_k=k)
    want = nested(lambda row, key: jax.random.categorical(key, row), (0, 0, 0))(filtered, keys)
    np.testing.assert_array_equal(tokens, want)


@patterns
@pytest.mark.parametrize("least", [0, 0.5])
def test_a_cpu_divides_by_each_temperature(pattern, least):
    given, rows = rows_for(pattern, 9001)
    temperatures = np.linspace(least, 2, 12, dtype="f4").reshape(SIZES)
    divide = nested(lambda row, t: jax_topk.filter_logits(row, temperature=t), pattern)
    got = divide(*jax.device_put((given, temperatures), jax.devices("cpu")[0]))
    check_filtered(np.asarray(got), rows, temperature=temperatures)


@pytest.mark.parametrize("implementation", EMULATED[2:])
@pytest.mark.parametrize(("n", "k"), [(41, 30), (301, 5), (9001, 50), (2**18 + 1, 9000)])
def test_the_kernels_find_their_rows(implementation, n, k):
    x, lengths = make_rows("normal", (2, n)), n - np.arange(8)
    got = emulator.top_k(
        x, k, device=implementation.device, family=None, lengths=lengths, repeats=(2, 2)
    )
    want = oracle.top_k(x[[0, 0, 1, 1] * 2], k, lengths=lengths)
    jax.tree.map(oracle.assert_same_bits, got[:2], want)


def test_the_gradient_sums_over_the_settings():
    def total(row):
        select = jax.vmap(lambda length: jax_topk.top_k(row, 2, lengths=length)[0])
        return jax.jit(select)(np.array([2, 3, 4])).sum()

    assert jax.grad(total)(np.array([3, 1, 2, 4], "f4")).tolist() == [3, 1, 1, 1]


@pytest.mark.parametrize("implementation", CUDA_THROUGH_JAX[1:])
@pytest.mark.parametrize("rows", [(), (2,)], ids=str)
def test_scratch_memory_is_far_under_a_row_for_each(implementation, rows):
    x = implementation.put(np.zeros((*rows, 2**15), "f4"))
    keys = jax.random.split(jax.random.key(0), 512)
    for function, setting in (
        (lambda x, length: jax_topk.top_k(x, 8, lengths=length), np.arange(512)),
        (lambda x, key: functools.partial(jax_topk.sample, top_k=50, top_p=0.9)(key, x), keys),
        (lambda x, key: jax_topk.sample(key, x, temperature=0.7), keys),
    ):
        compiled = jax.jit(jax.vmap(function, (None, 0))).lower(x, setting).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 512 * x.nbytes / 20
