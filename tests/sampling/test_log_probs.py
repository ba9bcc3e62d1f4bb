import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from tests.sampling.test_sampling import (
    INF,
    KEY,
    NAN,
    REQUESTS,
    SHORT_ROWS,
    as_settings,
    mixed_settings,
)
from tests.support import emulated_operations, emulator, real_data
from tests.support.implementations import (
    CUDA_THROUGH_JAX,
    Implementation,
    cuda_everywhere,
    cuda_kernels,
    cuda_through_jax,
    on_gpu,
)
from tests.support.inputs import BF16, F32, KINDS, make_rows
from tests.support.oracle import assert_same_bits
from tests.support.sampling_oracle import check_filtered, check_log_probs

# XLA has a form of its own for a GPU, which the default takes for some shapes.
through_jax_on_both = pytest.mark.parametrize(
    "implementation", [*CUDA_THROUGH_JAX, on_gpu(Implementation("xla", "gpu"), "gpu-xla")]
)
held_and_long = pytest.mark.parametrize("n", [1024, 9216])


def check(implementation, logits, tokens, num_top=5, **options):
    filtered = implementation.run("filter_logits", logits, **options)
    check_filtered(filtered, logits, **options)
    got = implementation.run("log_probs", logits, tokens, num_top=num_top, **options)
    check_log_probs(got, logits, tokens, filtered > -INF, options.get("temperature", 1.0))
    return got


def some_tokens(logits):
    """From the best of a row to the worst."""
    ranks = np.geomspace(1, logits.shape[-1], len(logits)).astype(int) - 1
    order = np.argsort(-logits.astype(F32), kind="stable")
    return order[np.arange(len(logits)), ranks].astype(np.int32)


@pytest.mark.slow
@cuda_everywhere
@pytest.mark.parametrize(
    ("n", "dtype"), [(20011, F32), (33001, BF16), (50, np.float16), (2001, F32)], ids=str
)
def test_every_kind_of_row_with_every_kind_of_request(implementation, n, dtype):
    for seed, kind in enumerate(KINDS):
        logits = make_rows(kind, (len(REQUESTS), n), dtype)
        check(implementation, logits, np.roll(some_tokens(logits), seed), **as_settings(REQUESTS))


@pytest.mark.slow
@cuda_everywhere
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.95}, {"temperature": 0.7, "top_k": 50, "min_p": 0.02}], ids=str
)
def test_gpt2s_logits(implementation, dtype, options):
    """They lie near -100, where bfloat16 leaves under a hundred values for the whole vocabulary."""
    logits, tokens = real_data.logits_and_next_tokens()
    check(implementation, logits[::3].astype(dtype), tokens[::3], **options)


@cuda_everywhere
@pytest.mark.parametrize("kind", ["normal", "few values", "mostly masked", "ascending"])
@pytest.mark.parametrize(
    ("n", "num_top"), [(1, 1), (700, 128), (2048, 3), (2049, 128), (9001, 20), (70000, 128)]
)
def test_with_no_filter(implementation, kind, n, num_top):
    logits = 3 * make_rows(kind, (3, n))
    check(implementation, logits, some_tokens(logits), num_top, temperature=0.8)


@cuda_everywhere
@pytest.mark.parametrize("kind", ["normal", "few values", "mostly masked", "ascending"])
@pytest.mark.parametrize(("n", "dtype"), [(2049, F32), (70001, BF16)], ids=str)
def test_with_only_min_p(implementation, kind, n, dtype):
    logits, min_p = make_rows(kind, (6, n), dtype), np.array([1, 0.5, 0.05, 1e-4, 0, 2], F32)
    check(implementation, logits, some_tokens(logits), 20, temperature=0.8, min_p=min_p)


@pytest.mark.parametrize("n", [96, 97, 2**18 + 9])
def test_min_p_on_either_side_of_a_cpus_limits(n):
    logits, min_p = make_rows("normal", (3, n)), np.array([0.5, 0.05, 0], F32)
    check(Implementation(None, "cpu"), logits, some_tokens(logits), 3, min_p=min_p)


TEMPERATURES = np.array([1, 0.7, 3, 1e-30, 2e-38, 1e30, 3e38, INF, 0, -1, NAN], F32)


@pytest.mark.sweep
@cuda_everywhere
@pytest.mark.parametrize(
    ("rows", "n", "dtype"),
    [(77, 7, F32), (11, 96, BF16), (11, 97, np.float16), (11, 2081, F32)],
    ids=str,
)
def test_every_kind_of_row_at_every_temperature(implementation, rows, n, dtype):
    temperature = np.resize(TEMPERATURES, rows)
    for seed, kind in enumerate(KINDS):
        logits = make_rows(kind, (rows, n), dtype)
        # Subnormal numbers may count as zero, which the tiny temperatures would show.
        logits[
            np.isin(temperature, TEMPERATURES[3:5])[:, None] & (abs(logits.astype(F32)) < 1e-37)
        ] = 0
        tokens = np.roll([-1, n, n - 1, *some_tokens(logits[3:])], seed).astype("i4")
        check(implementation, logits, tokens, 1, temperature=temperature)


@cuda_through_jax
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_ties_and_best_entries_far_apart_in_a_giant_row(implementation, dtype):
    n = 2**19 + 3
    logits = make_rows("normal", (3, n), dtype)
    logits[0, [2**18 + 1500, n - 1]], logits[1, n - 1], logits[2, : 2**18] = 9, 9, NAN
    got = check(implementation, logits, np.array([n - 1, 2**18, 5], "i4"), 1)
    assert (got.rank[0], *got.top_tokens[:2, 0]) == (1, 2**18 + 1500, n - 1)


@pytest.mark.parametrize(("rows", "n"), [(700, 95), (9, 1001), (3, 2**18 + 1)])
def test_on_a_cpu_an_unfiltered_row_does_not_depend_on_its_place(rows, n):
    logits = make_rows("normal", (1, n)).repeat(rows, 0)
    run = functools.partial(Implementation(None, "cpu").run, "log_probs")
    chosen = run(logits, np.zeros(rows, int)).chosen
    assert_same_bits(chosen, run(logits[:1], np.zeros(1, int)).chosen.repeat(rows))


SMALL_TOP_KS = [
    (1, 1, 1, 0),
    (0.7, 2, 1, 0),
    (1, 33, 0.8, 0),
    (2, 100, 0.99, 0.3),
    (1, 128, 1, 0),
    (1, 128, 0.5, 0),
    (1, 129, 1, 0),
]


@cuda_everywhere
@pytest.mark.parametrize("kind", ["normal", "few values", "mostly masked", "ascending"])
@pytest.mark.parametrize(("n", "dtype"), [(2049, BF16), (9001, F32), (90001, F32)], ids=str)
def test_with_a_small_top_k(implementation, kind, n, dtype):
    """The tokens are the last that top_k keeps, the first that it drops, and some drawn."""
    logits, options = make_rows(kind, (len(SMALL_TOP_KS), n), dtype), as_settings(SMALL_TOP_KS)
    order = np.argsort(-logits.astype(F32), kind="stable").astype("i4")
    for place in options["top_k"] - 1, options["top_k"]:
        check(implementation, logits, order[np.arange(len(logits)), place], 40, **options)
    drawn = implementation.run("sample", KEY, logits, **options)
    assert np.isfinite(check(implementation, logits, drawn, **options).chosen).all()


@through_jax_on_both
@pytest.mark.parametrize("has_min_p", [False, True])
def test_with_no_top(implementation, has_min_p):
    options = {"temperature": np.array([0.8, 0, 1, 1, 2, 1], F32)}
    options |= {"min_p": np.array([1, 0.5, 0.05, 1e-4, 0, 2], F32)} if has_min_p else {}
    for kind in KINDS:
        logits = make_rows(kind, (6, 3001))
        check(implementation, logits, some_tokens(logits), 0, **options)


@cuda_everywhere
@held_and_long
def test_a_long_run_of_masked_entries(implementation, n):
    logits = np.array([[-INF] * n + [0, 0]] * 3, F32)
    got = check(implementation, logits, np.array([n, n + 1, 5], "i4"), 3)
    np.testing.assert_allclose(got.chosen, [-np.log(2), -np.log(2), -INF], 1e-6)
    assert got.rank.tolist() == [0, 1, 7]
    assert got.top_tokens.tolist() == [[n, n + 1, -1]] * 3


@cuda_everywhere
@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.9}, {"min_p": 0.1}], ids=str)
@held_and_long
def test_rows_that_keep_only_their_best_entry(implementation, n, options):
    logits = make_rows("normal", (6, n))
    logits[0, [700, 900]], logits[1], logits[2], logits[3, 4] = INF, -INF, NAN, 3e38
    temperature = np.array([1, 1, 1, 0.5, 0, NAN], F32)
    tokens = np.array([700, 0, 1, 4, *logits[4:].argmax(1)], "i4")
    got = check(implementation, logits, tokens, temperature=temperature, **options)
    assert got.chosen.tolist() == [0, 0, -INF, 0, 0, 0]


@cuda_everywhere
@pytest.mark.parametrize("options", [{}, {"top_k": 9}], ids=str)
@held_and_long
def test_wild_tokens(implementation, n, options):
    tokens = np.array([-1, n, 2**31 - 1, -(2**31)], "i4")
    got = check(implementation, make_rows("normal", (4, n)), tokens, **options)
    assert (got.chosen.tolist(), got.rank.tolist()) == ([-INF] * 4, [-1] * 4)


@cuda_everywhere
@held_and_long
def test_a_token_that_was_drawn_is_never_dropped(implementation, n):
    logits, options = make_rows("few values", (len(REQUESTS), n)), as_settings(REQUESTS)
    tokens = implementation.run("sample", KEY, logits, **options)
    assert np.isfinite(check(implementation, logits, tokens, **options).chosen).all()


@cuda_kernels
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"min_p": 0.01}], ids=str)
@pytest.mark.parametrize("shape", [(40, 20011), (600, 700)], ids=str)
def test_a_row_does_not_depend_on_its_batch(implementation, shape, options):
    logits = 3 * make_rows("normal", shape)
    run = functools.partial(implementation.run, "log_probs", num_top=3, **options)
    tokens = some_tokens(logits)
    want = jax.tree.map(lambda x: x[5:6], run(logits, tokens))
    jax.tree.map(assert_same_bits, run(logits[5:6], tokens[5:6]), want)


@cuda_kernels
def test_a_row_does_not_depend_on_its_address(implementation):
    logits = make_rows("normal", (1, 5121), BF16).repeat(8, 0)
    for x in jax.tree.leaves(check(implementation, logits, np.full(8, 1023, "i4"), 128)):
        assert_same_bits(x, x[:1].repeat(8, 0))


@cuda_kernels
@pytest.mark.parametrize(("rows", "n", "dtype"), SHORT_ROWS, ids=str)
def test_many_short_rows(implementation, rows, n, dtype):
    for kind in ("normal", "few values", "mostly masked"):
        logits = make_rows(kind, (rows, n), dtype)
        for options in mixed_settings(rows, n), {"min_p": 0.1}:
            check(implementation, logits, some_tokens(logits), **options)


def test_no_filter_takes_one_read():
    logits = make_rows("normal", (1, 151936))
    emulated_operations.log_probs(logits, [7], device=emulator.A100, num_top=5)
    assert 1 <= emulated_operations.bytes_read.value / logits.nbytes < 1.05


@pytest.mark.parametrize(("deviation", "reads"), [(20, 1), (0.1, 2)])
def test_min_p_reads_again_only_where_something_survives(deviation, reads):
    logits = deviation * make_rows("normal", (1, 151936))
    emulated_operations.log_probs(logits, [7], device=emulator.A100, num_top=5, min_p=0.05)
    assert reads <= emulated_operations.bytes_read.value / logits.nbytes < reads + 0.1


def test_a_small_top_k_reads_again_only_the_best_pieces():
    logits = make_rows("normal", (1, 151936))
    emulated_operations.log_probs(logits, [7], device=emulator.A100, num_top=5, top_k=20, top_p=0.9)
    assert 1 <= emulated_operations.bytes_read.value / logits.nbytes < 1.1


def runs_of_equals(rows, n):
    """A sample of them is worth so little that it misleads in many rows."""
    return 0.1 * make_rows("normal", (rows, n // 16)).repeat(16, 1)


@cuda_everywhere
@pytest.mark.parametrize("min_p", [0, 0.75])
def test_a_nucleus_that_the_sample_misses(implementation, min_p):
    logits = runs_of_equals(12, 2**17)
    check(implementation, logits, some_tokens(logits), top_p=0.5, min_p=min_p)


def reads_for_a_nucleus(row, top_p):
    emulated_operations.log_probs(row[None], [7], device=emulator.A100, num_top=1, top_p=top_p)
    return emulated_operations.bytes_read.value / row.nbytes


@pytest.mark.parametrize("deviation", [0, 0.1, 3, 20])
@pytest.mark.parametrize("top_p", [0.3, 0.95])
def test_a_nucleus_takes_one_more_read(deviation, top_p):
    assert 2 <= reads_for_a_nucleus(deviation * make_rows("normal", (1, 151936))[0], top_p) < 2.2


def test_runs_of_equals_do_mislead():
    assert max(reads_for_a_nucleus(row, 0.5) for row in runs_of_equals(12, 2**17)) > 3


@settings(max_examples=15)
@given(
    kind=st.sampled_from(KINDS),
    temperature=st.sampled_from([1e-30, 0.1, 1.0, 1e30, INF]),
    top_k=st.sampled_from([0, 1, 7]),
    token=st.integers(-1, 40),
)
def test_any_request(kind, temperature, top_k, token):
    logits, tokens = make_rows(kind, (2, 40)), np.full(2, token)
    check(Implementation(None, "cpu"), logits, tokens, temperature=temperature, top_k=top_k)


@cuda_through_jax
@pytest.mark.parametrize(
    ("shape", "num_top"), [((2, 3, 9), 0), ((9,), 12), ((0, 9), 2), ((2, 0), 2)], ids=str
)
def test_shapes(implementation, shape, num_top):
    logits, tokens = make_rows("normal", shape), np.ones(shape[:-1], int)
    got = implementation.run("log_probs", logits, tokens, num_top=num_top)
    assert got.top.shape == got.top_tokens.shape == (*shape[:-1], num_top)
    check_log_probs(got, logits, tokens, logits > -INF, 1.0)


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn"])
def test_other_types(dtype):
    logits = make_rows("normal", (4, 300), jnp.dtype(dtype))
    with jax.enable_x64():
        check(Implementation(None, "cpu"), logits, some_tokens(logits).astype("i8"), top_k=50)
        gradient = jax.grad(lambda x: jax_topk.log_probs(x, 0).chosen)(logits[0])
    assert (gradient.dtype, gradient[0]) == (dtype, pytest.approx(1, abs=0.07))


@cuda_through_jax
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, None), (None, None, 0), (1, None, None)])
@pytest.mark.parametrize(
    ("setting", "values"), [("top_k", [0, 9, 1500]), ("temperature", [0, 0.5, 2])]
)
def test_vmap(implementation, axes, setting, values):
    operands = make_rows("normal", (3, 3, 2000)), np.arange(9).reshape(3, 3), np.array(values)

    def run(logits, tokens, value):
        options = {setting: value, "num_top": 2, "implementation": implementation.name}
        return jax_topk.log_probs(logits, tokens, **options)

    given = [x[0] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
    got = jax.vmap(run, axes)(*implementation.put(given))
    for i in range(3):
        own = [x if axis is None else x.take(i, axis) for x, axis in zip(given, axes, strict=True)]
        close = functools.partial(np.testing.assert_allclose, rtol=1e-6)
        jax.tree.map(close, jax.tree.map(lambda x, i=i: x[i], got), run(*implementation.put(own)))


@through_jax_on_both
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize("num_top", [0, 4])
def test_gradients(implementation, options, num_top):
    logits, tokens = 2 * make_rows("normal", (6, 1200)), np.zeros(6, int)
    logits[0, 100:], logits[1, ::2], logits[2], logits[3, 9] = -INF, NAN, -INF, INF
    temperature = np.array([0.7, 1, 1, 1, 0, 1.5], F32)
    tokens[[0, 5]] = logits[[0, 5]].argmax(1)
    weights = np.arange(1, num_top + 2, dtype=F32)

    def run(logits):
        found = jax_topk.log_probs(
            logits,
            tokens,
            temperature=temperature,
            num_top=num_top,
            implementation=implementation.name,
            **options,
        )
        return jnp.concatenate([found.chosen[:, None], found.top], 1), found.top_tokens

    picked, pull_back, top_tokens = jax.vjp(run, implementation.put(logits), has_aux=True)
    (got,) = pull_back(jnp.broadcast_to(weights, picked.shape))
    filtered = np.asarray(jax_topk.filter_logits(logits, temperature=temperature, **options), "f8")
    want = np.zeros(logits.shape)
    for row in 0, 1, 5:
        chances = np.exp(filtered[row]) / np.exp(filtered[row]).sum()
        for token, p, weight in zip(
            [tokens[row], *top_tokens[row]], picked[row], weights, strict=True
        ):
            if p > -INF:
                want[row] += weight * ((np.arange(1200) == token) - chances) / temperature[row]
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


@cuda_through_jax
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"min_p": 0.1}], ids=str)
def test_a_16_bit_gradient_is_rounded_once(implementation, options):
    def loss(logits):
        found = jax_topk.log_probs(
            logits, logits.argmax(1), implementation=implementation.name, **options
        )
        return found.chosen.sum()

    logits = implementation.put(make_rows("normal", (4, 300), BF16))
    got, want = jax.grad(loss)(logits), jax.grad(loss)(logits.astype(F32))
    assert got.dtype == BF16
    np.testing.assert_allclose(got.astype(F32), want, rtol=2**-8)


def test_forward_mode_second_derivatives_and_the_temperature():
    operands = make_rows("normal", (3, 20)), np.array([0.5, 1, 2], F32)

    def ours(logits, temperature):
        found = jax_topk.log_probs(logits, np.arange(3), temperature=temperature, num_top=2)
        return (found.chosen**2).sum() + found.top.sum()

    def plain(logits, temperature):
        p = jax.nn.log_softmax(logits / temperature[:, None])
        return (p.diagonal() ** 2).sum() + jax.lax.top_k(p, 2)[0].sum()

    def derivatives(function):
        return jax.jacfwd(function, (0, 1))(*operands), jax.hessian(function, (0, 1))(*operands)

    got, want = (jax.jit(functools.partial(derivatives, each))() for each in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, want)


def test_the_backward_pass_keeps_nothing_large_but_the_logits():
    logits = jnp.ones((4, 5000), BF16)
    pull_back = jax.vjp(lambda x: jax_topk.log_probs(x, np.arange(4)).chosen, logits)[1]
    assert sum(x.nbytes for x in jax.tree.leaves(pull_back)) < 1.1 * logits.nbytes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tokens": np.zeros(2)}, TypeError, "tokens must hold integers"),
        ({"tokens": np.zeros((2, 1), int)}, ValueError, r"tokens must be shaped like .* \(2,\)"),
        ({"num_top": -1}, ValueError, "num_top must be from 0"),
        ({"num_top": 1.0}, TypeError, "num_top must be a static integer"),
        ({"top_p": np.ones(3)}, ValueError, "top_p"),
        ({"axis_name": "a"}, ValueError, "axis_name='a' is not a mesh axis"),
        ({"implementation": "triton"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        jax_topk.log_probs(**{"logits": np.ones((2, 9), F32), "tokens": np.zeros(2, int)} | changes)
