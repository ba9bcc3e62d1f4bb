"""Inputs of the kinds that have broken other top-k libraries."""

import concurrent.futures

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_topk
from tests.support import oracle
from tests.support.implementations import GPU_KERNELS, Emulated, everywhere, through_jax
from tests.support.inputs import BF16, F32, NATIVE_TYPES, make_rows


def rows_for(implementation, rows):
    """The emulator runs threads one at a time, so it gets fewer rows."""
    return min(rows, 2) if isinstance(implementation, Emulated) else rows


@everywhere
@pytest.mark.parametrize("dtype", NATIVE_TYPES[:3], ids=str)
def test_negative_nan_lies_below_negative_infinity(implementation, dtype):
    x = np.full((1, 1024), -1, f"i{dtype.itemsize}").view(dtype)
    x[0, :6] = [np.nan, np.inf, 1, -0.0, 0.0, -np.inf]
    assert implementation.top_k(x, 6)[1].tolist() == [[0, 1, 2, 4, 3, 5]]
    implementation.check(x, 9)


@everywhere
def test_values_in_one_histogram_bin(implementation):
    implementation.check(make_rows("narrow", (rows_for(implementation, 33), 262144)), 2048)


@everywhere
@pytest.mark.parametrize("k", [500, 2048])
def test_ties_do_not_push_out_winners(implementation, k):
    x = np.zeros((1, 8320), F32)
    positive = np.random.default_rng(0).choice(8320, 100, replace=False)
    x[0, positive] = np.arange(100, 0, -1)
    implementation.check(x, k)
    zeros = np.flatnonzero(x[0] == 0)[: k - 100]
    assert implementation.top_k(x, k)[1].tolist() == [[*positive, *zeros]]


@everywhere
@pytest.mark.parametrize(("finite", "k"), [(600, 1024), (300, 512)])
def test_fewer_finite_entries_than_k(implementation, finite, k):
    x = make_rows("normal", (rows_for(implementation, 256), 2045))
    x[make_rows("normal", x.shape, seed=1).argsort() >= finite] = -np.inf
    implementation.check(x, k)


@everywhere
@pytest.mark.parametrize("dtype", NATIVE_TYPES[:3], ids=str)
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_winners_on_both_sides_of_zero(implementation, dtype, mode):
    x, tiny = 50 * make_rows("normal", (4, 1501)), ml_dtypes.finfo(dtype).smallest_subnormal
    x[1:, ::97], x[1:, 1::97] = -np.inf, np.inf
    x[2, 2:6], x[2, 6::50] = [tiny, -0.0, 0.0, -tiny], 0
    x[3] = np.where(np.arange(1501) % 3, np.copysign(0, x[3]), x[3, 0 if mode == "largest" else 1])
    for k in (1210, 1501):
        implementation.check(x.astype(dtype), k, orders=[True], mode=mode)


@everywhere
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_half_the_row_is_negative_nan(implementation, mode):
    x = make_rows("normal", (1, 131072))
    x.view(np.uint32)[make_rows("normal", x.shape, seed=1) > 0] |= 0xFFC00000
    implementation.check(x, 2048, mode=mode)


@everywhere
def test_lengths_around_k(implementation):
    x, lengths = make_rows("normal", (8, 16384)), np.array([16384, 9000, 513, 512, 511, 1, -1, 0])
    implementation.check(x, 512, lengths=lengths)
    indices = np.asarray(implementation.top_k(x, 512, lengths=lengths)[1])
    assert (indices >= 0).sum(1).tolist() == [512, 512, 512, 512, 511, 1, 0, 0]


@through_jax
@pytest.mark.parametrize("dtype", [F32, BF16, NATIVE_TYPES[3]], ids=str)
@pytest.mark.parametrize(("rows", "n", "k"), [(2001, 3, 2), (33, 13, 13), (301, 64, 32)])
def test_many_short_rows(implementation, dtype, rows, n, k):
    starts, lengths = np.random.default_rng(0).integers(-2, n + 2, (2, rows), np.int32)
    for kind, mode in ("bits", "largest"), ("extremes", "smallest"):
        x = make_rows(kind, (rows, n), dtype)
        implementation.check(x, k, mode=mode)
        implementation.check(x, k, mode=mode, starts=starts, lengths=lengths)


@through_jax
@pytest.mark.parametrize(
    ("shape", "k", "lengths"),
    [((3, 5), 0, None), ((0, 5), 2, None), ((3, 0), 0, None), ((3, 5), 9, 4), ((3, 0), 2, 1)],
)
def test_empty_and_padded_results(implementation, shape, k, lengths):
    implementation.check(make_rows("bits", shape), k, lengths=lengths)


@pytest.mark.parametrize("implementation", [*GPU_KERNELS[::2], through_jax.args[1][1]])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_ties_break_alike_in_every_run(implementation, is_sorted):
    x = make_rows("few values", (64, 131072))
    on_device, want = implementation.put(x), oracle.top_k(x, 2048, sorted=is_sorted)[1]
    for _ in range(100):
        oracle.assert_same_bits(implementation.top_k(on_device, 2048, sorted=is_sorted)[1], want)


@everywhere
@pytest.mark.parametrize("n", [255, 1023, 50257, 131073])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_rows_that_are_not_aligned(implementation, n, dtype):
    x = make_rows("normal", (3, n), dtype)
    x[:, [0, 1, -2, -1]] = 9
    implementation.check(x, 30)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(2**23 + 2, 256, 8), (2**16 + 2, 2**15, 64), (2**10 + 1, 2**21, 20000)]
)
def test_more_than_2_to_the_31_entries(rows, n, k):
    ends = make_rows("normal", (2, n), BF16)
    x = jax.jit(lambda ends: jnp.pad(ends, ((rows - 2, 0), (0, 0))))(ends)
    values, indices = jax_topk.top_k(x, k)
    oracle.assert_same_bits(indices[-2:], oracle.top_k(ends, k)[1])
    oracle.assert_same_bits(values[-2:], oracle.top_k(ends, k)[0])
    assert (indices[:-2] == jnp.arange(k)[None]).all()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("n", "k"), [(2**26, 100), (2**27, 300_000)])
def test_one_giant_row(n, k):
    x = jax.random.normal(jax.random.key(0), (n,))
    compiled = jax.jit(lambda x: jax_topk.top_k(x, k)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 16
    host = np.asarray(x)
    contenders = np.flatnonzero(host > 2)
    oracle.assert_same_bits(
        compiled(x)[1], contenders[oracle.top_k(host[contenders], k)[1]].astype("i4")
    )


@everywhere
@pytest.mark.parametrize("n", [7, 300, 5000])
def test_the_smallest_int32_comes_first(implementation, n):
    x = make_rows("bits", (2, n), np.int32)
    x[:, 5] = -(2**31)
    assert implementation.top_k(x, 3, mode="smallest")[1][:, 0].tolist() == [5, 5]
    implementation.check(x, 3, mode="smallest")


@pytest.mark.slow
@everywhere
def test_neighbours_that_differ_in_their_lowest_bits(implementation):
    shape = (64 if isinstance(implementation, Emulated) else 65536, 256)
    x = (0x3F800000 + np.random.default_rng(0).integers(0, 200, shape, np.uint32)).view(F32)
    implementation.check(x, 8, orders=[True])


@pytest.mark.gpu
def test_callers_at_once_beside_a_long_kernel():
    def select(rows, n, k):
        x = make_rows("normal", (rows, n))
        on_device, want = jnp.asarray(x), oracle.top_k(x, k)[1]
        for _ in range(20):
            oracle.assert_same_bits(jax_topk.top_k(on_device, k)[1], want)

    busy = jax.jit(lambda a: jax.lax.fori_loop(0, 300, lambda _, b: jnp.tanh(b @ b), a))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        held = pool.submit(lambda: busy(jnp.eye(4096)).block_until_ready())
        calls = [pool.submit(select, *shape) for shape in ((4, 131072, 2048), (1, 2**23, 20000))]
        for call in (*calls, held):
            call.result(timeout=120)


@through_jax
@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
def test_the_best_of_a_few(implementation, dtype):
    for n, k, mode in ((1, 1, "largest"), (2, 2, "largest"), (3, 1, "smallest"), (4, 1, "largest")):
        for kind in ("bits", "few values"):
            implementation.check(make_rows(kind, (99, n), dtype), k, mode=mode)


@everywhere
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("vectors", "k"), [(1, 4), (2, 1), (4, 3), (8, 4)])
def test_a_few_winners_of_tiny_rows(implementation, dtype, vectors, k):
    shape = 1100, 16 * vectors // dtype.itemsize
    x = np.concatenate([make_rows(kind, shape, dtype) for kind in ("bits", "few values")])
    for mode in ("largest", "smallest"):
        implementation.check(x, k, mode=mode)
