import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from jax_topk._sampling import primitive
from jax_topk._sampling.noise import _high_word_of_product, gumbel, noise_source
from jax_topk._sampling.reference import Request, least_logit
from tests.support import emulated_operations, emulator
from tests.support.implementations import (
    CUDA_KERNELS,
    Implementation,
    cuda_everywhere,
    cuda_kernels,
    cuda_through_jax,
    needs_cuda_kernels,
    on_gpu,
)
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows
from tests.support.oracle import assert_same_bits
from tests.support.sampling_oracle import check_filtered

KEY = jax.random.key(7)
NAN, INF = np.nan, np.inf
# Temperature, top_k, top_p and min_p. Between them they take every way to a threshold.
REQUESTS = [
    (0.7, 50, 0.9, 0),
    (0.3, 0, 0.9, 0),
    (1.5, 0, 0.95, 0),
    (1, 0, 1, 0.2),
    (2, 0, 1, 0.01),
    (1, 15000, 0.8, 0.001),
    (0, 0, 1, 0),
    (1, 0, 1, 0),
]


def as_settings(requests):
    names = {"temperature": "f4", "top_k": "i4", "top_p": "f4", "min_p": "f4"}
    columns = zip(names.items(), zip(*requests, strict=True), strict=True)
    return {name: np.array(column, dtype) for (name, dtype), column in columns}


def check(implementation, logits, key=KEY, **options):
    filtered = implementation.run("filter_logits", logits, **options)
    check_filtered(filtered, logits, **options)
    draw = jax.vmap(jax.random.categorical) if key.ndim else jax.random.categorical
    tokens = implementation.run("sample", key, logits, **options)
    assert tokens.dtype == np.int32
    np.testing.assert_array_equal(tokens, draw(key, filtered))
    return filtered


@pytest.mark.parametrize(
    ("best", "temperature", "min_p", "least"),
    [
        (1e8, 1, np.exp(-5), 1e8),  # The nearest float32 is 8 below.
        (1e8, 1, np.exp(-11), 1e8 - 8),
        (3e38, 2e38, np.exp(-2), pytest.approx(-1e38, rel=1e-6)),
        (2, 3, 1, 2),
        (2, 3, 1.1, INF),
        *((2, 3, min_p, np.finfo(F32).min) for min_p in (0, -1, NAN)),
        (2, INF, 1, np.finfo(F32).min),
    ],
)
def test_the_least_logit_that_meets_min_p(best, temperature, min_p, least):
    request = Request(*map(jnp.float32, (temperature, 0, 1, min_p)))
    assert jax.jit(least_logit)(jnp.full(1, best), request).item() == least


@cuda_everywhere
@pytest.mark.parametrize("n", [9, 600])
def test_min_p_among_logits_that_float32_barely_tells_apart(implementation, n):
    logits = np.tile(np.float32(1e8) - 8 * np.arange(n, dtype=F32), (2, 1))
    filtered = implementation.run("filter_logits", logits, min_p=np.exp([-5, -11], dtype=F32))
    assert np.isfinite(filtered).sum(1).tolist() == [1, 2]


@pytest.mark.slow
@cuda_everywhere
@pytest.mark.parametrize(("n", "dtype"), [(20011, F32), (33001, BF16), (501, F32)], ids=str)
def test_every_kind_of_row_with_every_kind_of_request(implementation, n, dtype):
    for number, kind in enumerate(KINDS):
        requests = [
            REQUESTS[(number + 3 * row + dtype.itemsize) % len(REQUESTS)] for row in range(2)
        ]
        if kind == "normal":
            requests = REQUESTS
        logits = make_rows(kind, (len(requests), n), dtype)
        # Devices differ in whether subnormal logits count as zero, which the contract allows.
        with np.errstate(invalid="ignore"):
            logits[np.abs(logits.astype(F32)) < np.finfo(F32).tiny] *= 0
        check(implementation, logits, **as_settings(requests))


@pytest.mark.slow
@cuda_everywhere
@settings(max_examples=15)
@given(
    n=st.sampled_from([1, 5, 18, 96, 257, 3001]),
    dtype=st.sampled_from(NATIVE_TYPES[:3]),
    kind=st.sampled_from(KINDS[2:]),
    wild=st.lists(st.sampled_from([NAN, -NAN, -INF, INF, 6e4, -6e4]), max_size=2),
    has_row_keys=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_settings_on_any_data(implementation, n, dtype, kind, wild, has_row_keys, seed):
    rng, rows = np.random.default_rng(seed), 9
    logits = make_rows(kind, (rows, n), dtype, seed)
    for value in wild:
        logits[rng.random((rows, n)) < rng.choice([0, 0.01, 0.9, 1], (rows, 1))] = value
    choices = (
        [1, 1, 0.5, 3, 0, -1, NAN, 1e-37, 1e30],
        [0, 0, -5, 1, 2, n // 2, n, 2**31 - 1],
        [1, 2, NAN, 0, -1, 0.3, 0.9, 0.9999],
        [0, 0, -1, NAN, 0.05, 0.6, 7],
    )
    requests = [[rng.choice(values) for values in choices] for _ in range(rows)]
    key = jax.random.split(KEY, rows) if has_row_keys else KEY
    check(implementation, logits, key, **as_settings(requests))


@cuda_everywhere
def test_the_cut_among_equal_logits(implementation):
    filtered = check(implementation, np.zeros((3, 4), F32), top_p=np.array([0, 0.5, 0.51], F32))
    assert np.isfinite(filtered).tolist() == [[i < count for i in range(4)] for count in (1, 2, 3)]
    filtered = check(implementation, np.zeros((3, 4), F32), min_p=np.array([0.5, 1, 1.1], F32))
    assert np.isfinite(filtered).sum(1).tolist() == [4, 4, 1]


@cuda_everywhere
@pytest.mark.parametrize("masked", [0, 9000])
def test_extreme_logits_and_temperatures(implementation, masked):
    logits = np.array([[-NAN, -3e38, 3e38, -INF, NAN, 3e38] + [-INF] * masked] * 4, F32)
    options = {"temperature": np.array([1, 0.5, INF, 1e38], F32), "top_p": np.float32(0.9999)}
    want = [[3e38, 3e38], [3e38, -INF], [0, 0], [3, 3]]
    filtered = check(implementation, logits, **options)
    np.testing.assert_allclose(filtered[:, [2, 5]], want, rtol=1e-6)
    assert np.isfinite(filtered[:, 1]).tolist() == [False, False, True, True]


@cuda_everywhere
def test_a_subnormal_temperature_is_greedy(implementation):
    logits = np.array([[-1e-37, 0, 0]], F32)
    filtered = implementation.run("filter_logits", logits, temperature=np.array([1e-39], F32))
    assert filtered.tolist() == [[-INF, 0, -INF]]


@cuda_kernels
def test_a_nucleus_of_ties_that_outgrows_the_candidates(implementation):
    top_p = np.array([0.3, 0.5, 0.7, 0.9], F32)
    filtered = check(implementation, np.ones((4, 20011), F32), top_p=top_p)
    assert np.isfinite(filtered).sum(1).tolist() == [6004, 10006, 14008, 18010]


@cuda_kernels
@pytest.mark.parametrize("top_k", [0, 600])
def test_draws_whose_luckiest_entries_are_outside_the_nucleus(implementation, top_k):
    """From flat rows to steep ones, so that nuclei end after the candidates and among them."""
    rng, rows = np.random.default_rng(1), 24
    logits = (make_rows("normal", (rows, 9001)) * np.geomspace(0.1, 4, rows)[:, None]).astype(F32)
    logits[::3] = logits[::3].round()
    top_p = rng.choice(np.array([0.001, 0.05, 0.3, 0.6, 0.99], F32), rows)
    check(implementation, logits, top_k=top_k, top_p=top_p)


@cuda_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_long_row_whose_pieces_disagree(implementation, dtype):
    logits = make_rows("normal", (7, 17001), dtype)
    logits[0, 1000:9000], logits[1, :-1], logits[2], logits[3, 4096::1024] = -INF, NAN, -INF, NAN
    logits[4, -1], logits[5, 9000], logits[6, 2000:] = INF, 3e38, -3e38
    check(implementation, logits, temperature=0.5)
    check(implementation, logits, temperature=np.array([0, 1] * 3 + [0], F32))
    check(
        implementation, logits, temperature=0.5, min_p=np.array([0.1, 0, 7, 1, 0.1, 0.1, 0.1], F32)
    )


@cuda_kernels
def test_a_row_does_not_depend_on_its_batch(implementation):
    logits, keys = 3 * make_rows("normal", (12, 20011)), jax.random.split(KEY, 12)
    together = implementation.run("filter_logits", logits, top_p=0.9)
    tokens = implementation.run("sample", keys, logits, top_p=0.9)
    for row in (slice(1, 2), slice(10, 11)):
        alone = logits[row].copy()
        assert (implementation.run("filter_logits", alone, top_p=0.9) == together[row]).all()
        assert implementation.run("sample", keys[row], alone, top_p=0.9) == tokens[row]


@pytest.mark.parametrize(
    ("options", "reads"),
    [({"top_k": 50, "top_p": 0.9}, 1), ({"top_p": 0.9}, 2), ({"temperature": 0.7}, 1)],
)
def test_how_often_a_row_is_read(options, reads):
    logits = 3 * make_rows("normal", (1, 151936))
    emulated_operations.sample(KEY, logits, device=emulator.ONE_MULTIPROCESSOR, **options)
    assert reads <= emulated_operations.bytes_read.value / logits.nbytes < reads + 0.1


def check_wild_rows(implementation, n, **static):
    temperatures = np.array([0.7, 0, NAN, 1e-37, 1e-3, 1e30, INF], F32)
    rows = [make_rows("normal", (len(temperatures), n), seed=seed) for seed in range(6)]
    rows[1][:, 3::5], rows[2][:, 7::4], rows[3][:, ::2] = INF, 3e38, NAN
    rows[2][:, 11], rows[4][:], rows[5][:, :9] = 3.1e38, -INF, -INF
    rows[5][:, 9:] = -3e38 + 1e36 * rows[5][:, 9:]
    check(implementation, np.concatenate(rows), temperature=np.tile(temperatures, 6), **static)


@cuda_everywhere
@pytest.mark.parametrize("n", [18, 100, 3000, 3001, 16401])
@pytest.mark.parametrize("static", [{}, {"top_k": 1}, {"min_p": 0.0}, {"min_p": 7.0}], ids=str)
def test_a_temperature_alone_on_wild_rows(implementation, n, static):
    check_wild_rows(implementation, n, **static)


@cuda_everywhere
@pytest.mark.parametrize(
    ("n", "dtype"),
    [(1, F32), (3, F32), (70, BF16), (72, BF16), (9000, F32), (17001, BF16)],
    ids=str,
)
def test_a_batch_with_one_wild_entry_or_none(implementation, n, dtype):
    for wild in (0, NAN, -NAN, INF, -INF):
        logits = make_rows("normal", (4, n), dtype)
        logits[2, n // 2] = wild
        for options in ({"temperature": 0.7}, {"temperature": INF}, {"min_p": 0.2}):
            check(implementation, logits, **options)


dividing_kernels = pytest.mark.parametrize(
    "implementation", [pytest.param(Implementation(None, "cpu"), id="cpu"), *CUDA_KERNELS]
)


@dividing_kernels
@pytest.mark.parametrize("temperature", [0.3, 0.7, 1 - 2**-24, 3.0, 1e-18, 1e18])
def test_a_quotient_is_correctly_rounded(implementation, temperature):
    logits = make_rows("normal", (9, 3001))
    logits[0, :2] = 0.0, -0.0
    filtered = implementation.run("filter_logits", logits, temperature=temperature)
    assert_same_bits(filtered, logits / np.float32(temperature))


def test_a_cpu_divides_every_float16():
    logits = np.arange(2**16, dtype="u2").view("f2").reshape(-1, 1)
    with np.errstate(invalid="ignore"):
        want = np.where(np.isnan(logits), -INF, logits.astype(F32) / np.float32(0.7))
    assert_same_bits(
        jax_topk.filter_logits(Implementation(None, "cpu").put(logits), temperature=0.7), want
    )


@pytest.mark.parametrize("shape", [(1, 200001), (5, 50001), (3001, 47)], ids=str)
@pytest.mark.parametrize("dtype", NATIVE_TYPES[:3], ids=str)
@pytest.mark.parametrize("static", [{}, {"min_p": 0.05}], ids=str)
def test_a_cpus_threads_divide_across_the_ends_of_rows(shape, dtype, static):
    logits, each = make_rows("normal", shape, dtype), np.linspace(0.5, 2, shape[0], dtype=F32)
    for last in (1, 9, INF):
        logits[-1, -1] = last
        for temperature in (0.7, each):
            options = {"temperature": temperature, **static}
            got = Implementation(None, "cpu").run("filter_logits", logits, **options)
            check_filtered(got, logits, **options)


@pytest.mark.parametrize("n", [1, 7, 8, 15, 16, 17, 96])
def test_min_p_of_short_rows_side_by_side(n):
    rng, rows = np.random.default_rng(n), 200
    logits, temperature = make_rows("normal", (rows, n)), rng.choice([0.5, 2], rows).astype(F32)
    min_p = rng.choice([0, 0.1, 0.6, 1, NAN], rows).astype(F32)
    logits[::9, n // 2], logits[1::2, -1], logits[[70, 130]] = NAN, 4, 1
    temperature[70], min_p[130], logits[199, 0] = 0, 2, INF  # Each is alone among its 64 rows.
    got = Implementation(None, "cpu").run(
        "filter_logits", logits, temperature=temperature, min_p=min_p
    )
    check_filtered(got, logits, temperature=temperature, min_p=min_p)


@pytest.mark.parametrize("axis", [0, 1])
def test_short_rows_that_requests_share(axis):
    logits, min_p = make_rows("normal", (50, 12), BF16), np.array([0.05, 0.3, 0.9], F32)
    axes = [(0, None), (None, 0)]
    inner = jax.vmap(lambda row, min_p: jax_topk.filter_logits(row, min_p=min_p), axes[axis])
    got = jax.vmap(inner, axes[1 - axis], axis)(Implementation(None, "cpu").put(logits), min_p)
    got = np.asarray(got)
    check_filtered(got, np.broadcast_to(logits, got.shape), min_p=min_p[:, None])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A CPU takes a GPU's way through XLA too."""
    ranking, gpu = primitive._Ranking, primitive.Target("cuda", is_split=False)
    monkeypatch.setattr(primitive, "_Ranking", lambda *own: ranking(*own)._replace(target=gpu))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])
def test_what_a_gpu_leaves_to_xla(platform):
    for name in (None, "xla"):
        check_wild_rows(Implementation(name, platform), 301)
        for min_p in (0.2, 1.0, 7.0):
            check_wild_rows(Implementation(name, platform), 301, min_p=min_p)
    with jax.enable_x64():
        logits, zero = np.array([[1, 1 + 1e-12], [1e300, 1e301]]), np.zeros(2)
        tokens = Implementation(None, platform).run("sample", KEY, logits, temperature=zero)
    assert tokens.tolist() == [1, 1]


@needs_cuda_kernels
@pytest.mark.parametrize(
    ("rows", "n", "is_used"),
    [(64, 151936, True), (80, 151936, False), (64, 262144, False), (140, 262144, True)],
)
def test_the_kernel_takes_an_unfiltered_draw_that_fills_the_chip(lower_for, rows, n, is_used):
    program = lower_for(90, jax_topk.sample, KEY, jax.ShapeDtypeStruct((rows, n), F32))
    assert ("custom_call @jax_topk_draw" in program.as_text()) == is_used


# A row has a lane, some lanes, a warp or a block, and a thread holds few entries or many.
SHORT_ROWS = [
    *((300, n, dtype) for n in (2, 3, 8, 18, 64) for dtype in (F32, BF16)),
    *((10, 200, np.float16), (10, 512, F32), (10, 2047, BF16)),
    *((1500, 257, BF16), (300, 1025, np.float16)),
]


def mixed_settings(rows, n):
    requests = [(t, k % n, *rest) for t, k, *rest in [*REQUESTS, (1, 7, 0.5, 0), (1, 7, 1, 0)]]
    return as_settings(requests * (rows // len(requests)))


@cuda_kernels
@pytest.mark.parametrize(("rows", "n", "dtype"), SHORT_ROWS, ids=str)
def test_many_short_rows(implementation, rows, n, dtype):
    for kind in ("normal", "few values", "mostly masked"):
        check(implementation, make_rows(kind, (rows, n), dtype), **mixed_settings(rows, n))


def test_a_flat_nucleus_takes_three_reads():
    logits = make_rows("normal", (1, 151936))
    emulated_operations.sample(KEY, logits, device=emulator.A100, top_p=0.9)
    assert 3 <= emulated_operations.bytes_read.value / logits.nbytes < 3.3


LOGITS = 2 * make_rows("normal", (2, 3, 50))


@pytest.mark.sweep
@cuda_through_jax
def test_shapes_of_settings_and_kinds_of_key(implementation):
    top_k = np.array([[1, 5, 0], [50, 2, 9]])
    filtered = implementation.run("filter_logits", LOGITS, top_k=top_k[..., None], top_p=0.8)
    check_filtered(filtered, LOGITS, top_k=top_k, top_p=0.8)
    draw = functools.partial(implementation.run, "sample", top_k=top_k, top_p=0.8)
    for key in (KEY, jax.random.PRNGKey(3), jax.random.key(1, impl="rbg")):
        want = jax.random.categorical(implementation.put(key), filtered)
        np.testing.assert_array_equal(draw(key, LOGITS), want)
    keys = jax.random.split(KEY, (2, 3))
    want = jax.vmap(jax.vmap(jax.random.categorical))(keys, filtered)
    np.testing.assert_array_equal(draw(jax.random.key_data(keys), LOGITS), want)


@pytest.mark.slow
@cuda_through_jax
def test_static_settings_narrow_floats_and_empty_batches(implementation):
    check(implementation, LOGITS.astype(jnp.float8_e4m3fn), top_k=7, top_p=0.9)
    check(implementation, LOGITS, temperature=0)
    check(implementation, np.where(LOGITS > 2, NAN, LOGITS), temperature=np.array([0, 2, INF], F32))
    assert implementation.run("sample", KEY, LOGITS[:0]).shape == (0, 3)
    assert implementation.run("filter_logits", LOGITS[..., :0]).shape == (2, 3, 0)


@contextlib.contextmanager
def flipped(setting):
    if not hasattr(jax.config, setting):
        pytest.skip("this JAX has no such setting")
    usual = getattr(jax.config, setting)
    jax.config.update(setting, not usual)
    try:
        jax.clear_caches()
        yield
    finally:
        jax.config.update(setting, usual)
        jax.clear_caches()


@pytest.mark.slow
@cuda_through_jax
@pytest.mark.parametrize(
    "setting",
    ["jax_threefry_partitionable", "jax_high_dynamic_range_gumbel", "jax_legacy_random_uniform"],
)
def test_settings_that_change_the_noise(implementation, setting):
    with flipped(setting):
        check(implementation, LOGITS, top_p=0.95)


@pytest.mark.slow
@cuda_through_jax
@pytest.mark.parametrize("batch", [(), (0,), (261,)], ids=str)
def test_draws_from_short_rows(implementation, batch):
    logits = make_rows("normal", (*batch, 7))
    check(implementation, logits, jax.random.split(KEY, batch), temperature=0.9)
    check(implementation, logits, min_p=0.05)
    with flipped("jax_high_dynamic_range_gumbel"):
        check(implementation, logits)


@pytest.mark.slow
@cuda_through_jax
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_mapped_draws_from_short_rows(implementation, in_axes):
    mapped = jax.random.split(KEY, 3), make_rows("normal", (3, 87, 7))
    arguments = [x[0] if axis is None else x for x, axis in zip(mapped, in_axes, strict=True)]
    draw = functools.partial(jax_topk.sample, implementation=implementation.name)
    got = jax.vmap(draw, in_axes)(*implementation.put(arguments))
    np.testing.assert_array_equal(got, jax.vmap(jax.random.categorical, in_axes)(*arguments))


@pytest.mark.slow
@cuda_everywhere
@pytest.mark.parametrize("key", [KEY, jax.random.split(KEY, 6)], ids=["one key", "row keys"])
def test_wide_noise(implementation, key):
    # In so long a row, the second uniform number decides between the luckiest entries.
    with flipped("jax_high_dynamic_range_gumbel"):
        check(implementation, np.zeros((6, 40000), F32), key)
        check(implementation, make_rows("normal", (6, 3000)), key, top_k=40)


def test_wide_noise_is_jaxs_own_and_stays_in_the_kernel():
    with flipped("jax_high_dynamic_range_gumbel"):
        source = jax.tree.map(lambda word: jnp.broadcast_to(word, 3), noise_source(KEY, (3,)))
        ours = gumbel(source, 9000, jnp.arange(9000)[None])
        np.testing.assert_allclose(ours, jax.random.gumbel(KEY, (3, 9000)), rtol=1e-6, atol=1e-6)
        assert "jax_topk_sample" in str(jax.make_jaxpr(jax_topk.sample)(KEY, LOGITS))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_a_reused_key_is_caught(wrap, shape):
    def twice(key):
        return [jax_topk.sample(key, LOGITS) for _ in range(2)]

    with flipped("jax_debug_key_reuse"):
        wrap(jax_topk.sample)(jax.random.split(jax.random.key(1), shape), LOGITS)
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(twice)(jax.random.split(jax.random.key(1), shape))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "requests",
    [
        [(1, 50, 0.9, 0), (0, 0, 0.5, 0)],
        [(1, 128, 1, 0), (1, 129, 1, 0.001)],
        [(1, 562, 0.99, 0), (1, 563, 1, 0)],
        [(1, 128, 1, 0), (0.5, 0, 1, 0.1)],
        [(1, 562, 1, 0), (1, 9000, 1, 0)],
        [(1, 0, 1, 0), (1, 0, 1, 2)],
        [(1, 0, 0.9, 0), (1, 0, 1, 0)],
    ],
    ids=str,
)
def test_traced_settings_on_a_cpu_rank_far_enough(requests):
    logits, options = make_rows("normal", (2, 9000)), as_settings(requests)
    check(Implementation(None, "cpu"), logits, **jax.device_put(options, jax.devices("cpu")[0]))


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"min_p": 0.1}, set()),
        ({"top_k": 0, "top_p": 1.0}, set()),
        ({"top_k": 50, "top_p": 0.9}, {50}),
    ],
    ids=str,
)
def test_a_cpu_ranks_only_what_the_settings_need(options, ranks):
    traced = jax.jit(functools.partial(jax_topk.sample, **options)).trace(KEY, np.ones((2, 9000)))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert set(map(int, re.findall(r"@jax_topk_top_k.*-> \(tensor<2x(\d+)x", text))) == ranks


@pytest.mark.parametrize(("rows", "n"), [(256, 2**24), (256, 2**24 + 1), (257, 2**31 - 1)])
def test_narrow_row_numbers_give_the_noise_of_wide_ones(rows, n):
    narrow = jax.tree.map(lambda word: jnp.broadcast_to(word, rows), noise_source(KEY, (rows,)))
    wide, tokens = narrow._replace(row=jnp.arange(rows, dtype="u4")), np.array([[0, n - 1]])
    assert narrow.row.itemsize < 4
    np.testing.assert_array_equal(gumbel(narrow, n, tokens), gumbel(wide, n, tokens))


def test_counters_past_32_bits():
    rows = np.array([0, 1, 28269, 2**31 + 5, 2**32 - 1], np.uint32)
    for n in (151936, 2**31 - 1):
        assert _high_word_of_product(rows, n).tolist() == [int(row) * n >> 32 for row in rows]


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize(
    "in_axes", [(0, 0, 0), (None, 0, None), (0, None, None), (None, None, 0)], ids=str
)
def test_vmap(implementation, in_axes):
    def ours(key, logits, top_p):
        return jax_topk.sample(key, logits, top_p=top_p, implementation=implementation.name)

    operands = implementation.put((jax.random.split(KEY), LOGITS, np.array([0.5, 0.99], F32)))

    def part(number):
        return [x[0 if axis is None else number] for x, axis in zip(operands, in_axes, strict=True)]

    mapped = [x[0] if axis is None else x for x, axis in zip(operands, in_axes, strict=True)]
    np.testing.assert_array_equal(
        jax.vmap(ours, in_axes)(*mapped), [ours(*part(0)), ours(*part(1))]
    )


@cuda_through_jax
def test_gradients_reach_the_survivors_and_the_temperature(implementation):
    logits = implementation.put(np.array([[1, NAN, 4, 2, -INF], [1, 5, 4, 2, 0]], F32))

    def total(logits, temperature):
        options = {"temperature": temperature, "top_k": 2, "implementation": implementation.name}
        filtered = jax_topk.filter_logits(logits, **options)
        return (
            jnp.where(filtered > -INF, filtered, 0).sum()
            + 0 * jax_topk.sample(KEY, logits, **options).sum()
        )

    by_logit, by_temperature = jax.grad(total, (0, 1))(logits, np.array([2, 0], F32))
    assert by_logit.tolist() == [[0, 0, 0.5, 0.5, 0], [0, 1, 0, 0, 0]]
    assert by_temperature.tolist() == [-1.5, 0]


def test_derivatives_at_a_tiny_temperature_and_by_the_temperature_alone():
    cold = functools.partial(jax_topk.filter_logits, temperature=1e-20)
    np.testing.assert_allclose(jax.jvp(cold, (jnp.ones(2),), (jnp.ones(2),))[1], 1e20, rtol=1e-6)
    logits = jnp.array([1, NAN, 2, 4], jnp.float8_e4m3fn)
    assert jax.grad(lambda t: jax_topk.filter_logits(logits, temperature=t)[3])(2.0) == -1


@cuda_through_jax
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu"])
def test_nan_in_types_with_no_infinity(implementation, dtype):
    logits = np.array([[1, NAN, 2, 4], [NAN] * 4]).astype(dtype)
    filtered = implementation.run("filter_logits", logits, temperature=2)
    assert filtered.tolist() == [[0.5, -INF, 1, 2], [-INF] * 4]


def test_strict_promotion_and_a_huge_integer_setting():
    with jax.numpy_dtype_promotion("strict"):
        assert jax_topk.sample(KEY, jnp.array([1.0, 2.0]), temperature=2**40, top_k=1) == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": np.ones(3, int)}, TypeError, "logits must hold floats"),
        ({"logits": 1.0}, ValueError, "logits must be"),
        ({"logits": np.ones((2, 0))}, ValueError, "no token to draw"),
        ({"top_k": 2.5}, TypeError, "top_k must hold integers"),
        ({"top_p": np.ones(50)}, ValueError, r"top_p has shape \(50,\)"),
        ({"temperature": "hot"}, TypeError, "temperature must be an array"),
        ({"key": 3}, TypeError, "key must be a PRNG key"),
        ({"key": np.ones(5)}, TypeError, "key must be a PRNG key"),
        ({"key": jax.random.split(KEY, 5)}, ValueError, "key must be one key, or one for each"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.sample(**{"key": KEY, "logits": LOGITS, **arguments})


def test_settings_as_lists_and_as_integers_of_any_size():
    logits = np.array([[1.0, 3.0, 2.0]] * 2, "f4")
    np.testing.assert_array_equal(jax_topk.filter_logits(logits, top_k=10**20), logits)
    got = jax_topk.filter_logits(logits, top_k=[2, 2**63], temperature=[1.0, 0.5])
    assert got.tolist() == [[-np.inf, 3, 2], [2, 6, 4]]
    with pytest.raises(TypeError, match="top_p must be an array of numbers"):
        jax_topk.filter_logits(logits, top_p=[0.5, "all"])


@pytest.mark.parametrize("steps", [1, 4])
def test_settings_for_the_leading_axis_get_a_hint(steps):
    with pytest.raises(ValueError, match=r"pass temperature\[:, None\]"):
        jax_topk.filter_logits(np.ones((3, steps, 5)), temperature=np.ones(3))
