"""The filter of giant rows, which takes the whole GPU. Here short rows take it too."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from jax_topk._select import tuning
from tests.sampling.test_sampling import INF, KEY, NAN, REQUESTS, as_settings, check
from tests.support import emulated_operations, emulator
from tests.support.implementations import Implementation, needs_cuda_kernels, on_gpu
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows
from tests.support.oracle import assert_same_bits
from tests.support.sampling_oracle import check_filtered, check_log_probs

SIX_MULTIPROCESSORS = emulator.Device(6, 64 << 10, 1, 75)
GPU = Implementation(None, "gpu")
everywhere = pytest.mark.parametrize(
    "platform", [pytest.param("emulated", marks=pytest.mark.slow), on_gpu("gpu", "gpu")]
)


def filter_on(platform, logits, on_grid, **request):
    if platform == "emulated":
        options = {"device": SIX_MULTIPROCESSORS, "on_grid": on_grid}
        return emulated_operations.filter_logits(logits, **options, **request)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "MIN_GRID_FILTER_ROW", 1)
        patch.setattr(tuning, "MAX_FEW_ROWS", 99 * on_grid)
        patch.setattr(tuning, "MAX_LISTED_SURVIVORS", 0)
        jax.clear_caches()
        filtered = GPU.run("filter_logits", logits, **request)
    jax.clear_caches()
    return filtered


def check_grid(platform, logits, **request):
    filtered = filter_on(platform, logits, True, **request)
    check_filtered(filtered, logits, **request)
    assert_same_bits(filtered, filter_on(platform, logits, False, **request))
    return filtered


@everywhere
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_kind_of_row(platform, dtype):
    for number, kind in enumerate(KINDS):
        logits = make_rows(kind, (2, 20011), dtype)
        with np.errstate(invalid="ignore"):  # The oracle counts subnormal logits as zero.
            logits[np.abs(logits.astype(F32)) < np.finfo(F32).tiny] *= 0
        requests = REQUESTS[5], REQUESTS[number % len(REQUESTS)]
        check_grid(platform, logits, **as_settings(requests))


@everywhere
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("cuts", "count"),
    [({"top_k": 12345}, 12345), ({"top_p": 0.7}, 14008), ({"top_k": 9002, "top_p": 0.5}, 4501)],
    ids=str,
)
def test_cuts_among_ties_take_every_round(platform, dtype, cuts, count):
    filtered = check_grid(platform, np.ones((2, 20011), dtype), **cuts)
    assert (np.isfinite(filtered) == (np.arange(20011) < count)).all()


@everywhere
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_nans_and_masked_entries_take_no_place(platform, dtype):
    logits = make_rows("normal", (2, 4000), dtype)
    logits[:, 0::4], logits[:, 1::8], logits[:, 5::8] = NAN, -NAN, -INF
    filtered = check_grid(platform, logits, top_k=np.array([1500, 3000], "i4"))
    assert np.isfinite(filtered).sum(1).tolist() == [1500, 2000]


@everywhere
@settings(max_examples=12)
@given(
    dtype=st.sampled_from(NATIVE_TYPES[:3]),
    kind=st.sampled_from(KINDS[2:]),
    wild=st.lists(st.sampled_from([NAN, -NAN, -INF, INF, 6e4, -6e4]), max_size=2),
    seed=st.integers(0, 999),
)
def test_any_settings_on_any_data(platform, dtype, kind, wild, seed):
    rng, shape = np.random.default_rng(seed), (6, 3001)
    logits = make_rows(kind, shape, dtype, seed)
    for value in wild:
        logits[rng.random(shape) < rng.choice([0, 0.01, 0.9, 1], (len(logits), 1))] = value
    choices = (
        [1, 1, 1, 0.5, 3, 0, NAN, 1e-37, 1e30],
        [0, -5, 1, 2, 1500, 3000, 3001, 2**31 - 1],
        [1, NAN, 0, 0.3, 0.9, 0.9999],
        [0, 0, NAN, 0.05, 7],
    )
    requests = [[rng.choice(values) for values in choices] for _ in logits]
    check_grid(platform, logits, **as_settings(requests))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (2, F32)], ids=str)
def test_draws_and_log_probabilities_of_giant_rows(rows, dtype):
    logits, tokens = make_rows("normal", (rows, 2**20 + 3), dtype), np.arange(rows, dtype="i4")
    request = {"top_k": 700001, "top_p": 0.9}
    is_kept = np.isfinite(check(GPU, logits, **request))
    check_log_probs(
        GPU.run("log_probs", logits, tokens, num_top=3, **request), logits, tokens, is_kept, 1
    )


@pytest.mark.gpu
def test_many_draws_and_many_settings_for_one_giant_row():
    logits = GPU.put(make_rows("normal", (1, 2**20))[0])
    keys, top_p = jax.random.split(KEY, 2), np.array([0.5, 0.9], F32)

    def draw(key, top_p):
        return jax_topk.sample(key, logits, top_p=top_p)

    for axes in ((0, None), (None, 0)):
        mapped = [x if axis == 0 else x[0] for x, axis in zip((keys, top_p), axes, strict=True)]
        want = [draw(keys[i * (axes[0] == 0)], top_p[i * (axes[1] == 0)]) for i in range(2)]
        np.testing.assert_array_equal(jax.vmap(draw, axes)(*mapped), want)


@needs_cuda_kernels
@pytest.mark.parametrize(
    ("shape", "cuts", "is_used"),
    [
        ((1, 2**20), {"top_p": 0.9}, True),
        ((2, 2**22), {"top_k": 2**20}, True),
        ((1, 2**20), {"top_k": 50, "top_p": 0.9}, False),
        ((1, 262144), {"top_p": 0.9}, False),
        ((64, 2**20), {"top_p": 0.9}, False),
    ],
    ids=str,
)
def test_only_a_few_giant_rows_with_many_survivors_take_the_grid(lower_for, shape, cuts, is_used):
    logits, tokens = jax.ShapeDtypeStruct(shape, F32), jax.ShapeDtypeStruct(shape[:1], "i4")
    for function, *arguments in (
        (jax_topk.filter_logits, logits),
        (jax_topk.sample, KEY, logits),
        (jax_topk.log_probs, logits, tokens),
    ):
        program = lower_for(90, functools.partial(function, **cuts), *arguments)
        assert ("custom_call @jax_topk_grid_filter" in program.as_text()) == is_used
