import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from tests.support import emulated_operations, emulator, oracle
from tests.support.implementations import cuda_everywhere, cuda_kernels, cuda_through_jax
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows, random_bits


def check(implementation, x, k, **options):
    got = implementation.run("top_k_mask", x, k, **options)
    oracle.assert_same_bits(got, oracle.top_k_mask(x, k, **options))


@cuda_everywhere
@pytest.mark.parametrize(("n", "dtype"), [(20011, F32), (33001, BF16)], ids=str)
def test_every_kind_of_row_with_every_size_of_k(implementation, n, dtype):
    ks = np.array([1, 2048, n // 2, n - 1], np.int32)
    for seed, kind in enumerate(KINDS):
        check(implementation, make_rows(kind, (2, n), dtype), np.roll(ks, seed)[::2])


@pytest.mark.slow
@cuda_everywhere
@settings(max_examples=30)
@given(
    n=st.sampled_from([1, 7, 64, 257, 1024, 1025, 5003]),
    dtype=st.sampled_from(NATIVE_TYPES),
    kind=st.sampled_from(KINDS),
    mode=st.sampled_from(["largest", "smallest"]),
    bounds=st.sets(st.sampled_from(["starts", "lengths"])),
    seed=st.integers(0, 99),
)
def test_any_window_and_any_k(implementation, n, dtype, kind, mode, bounds, seed):
    rng = np.random.default_rng(seed)
    window = {name: rng.integers(-n // 4 - 1, n + 2, 7, np.int32) for name in sorted(bounds)}
    k = np.array([-(2**31), 0, 1, 2**31 - 1, *rng.integers(0, n + 1, 2), n // 20], np.int32)
    check(implementation, make_rows(kind, (7, n), dtype, seed), k, mode=mode, **window)


@cuda_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_many_short_rows(implementation, dtype):
    for kind, rows, n in (("extremes", 700, 136), ("few values", 9, 1000), ("normal", 3000, 32)):
        check(implementation, make_rows(kind, (rows, n), dtype), np.arange(rows) * 119 % (n + 2))


@cuda_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("n", [2, 5, 8])
def test_rows_that_one_lane_holds(implementation, dtype, n):
    for kind in ("extremes", "few values", "normal"):
        check(implementation, make_rows(kind, (150, n), dtype), np.arange(150) % (n + 2))


@cuda_everywhere
def test_rows_that_defeat_a_sample(implementation):
    """Only the start of a row can be told from the rest, or one entry in every vector."""
    x = np.zeros((2, 70000), F32)
    x[0, :3000], x[1, 1::4] = np.arange(3000), -1
    check(implementation, x, np.array([2999, 60000]))


@cuda_through_jax
@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn"])
def test_narrow_types_along_another_axis(implementation, dtype):
    x = random_bits(np.random.default_rng(0), (3, 40, 2), jnp.dtype(dtype))
    check(implementation, x, np.array([5, 17]), axis=1, mode="smallest")


@cuda_through_jax
def test_a_static_k_and_empty_arrays(implementation):
    for shape, k in (((3, 50), 7), ((3, 50), 0), ((3, 50), 2**40), ((0, 5), 2), ((2, 0), 2)):
        check(implementation, make_rows("few values", shape), k)


def test_64_bit_types():
    with jax.enable_x64():
        x = 1 + np.arange(6) * 1e-12
        assert jax_topk.top_k_mask(x, jnp.int64(2)).tolist() == [False] * 4 + [True] * 2
        assert jax_topk.top_k_mask(x, jnp.int64(2**32)).all()


@cuda_through_jax
def test_under_vmap_and_grad(implementation):
    x, k = implementation.put(make_rows("few values", (4, 30))), np.array([0, 3, 9, 40])

    def mask(x, k):
        return jax_topk.top_k_mask(x, k, implementation=implementation.name)

    table = jax.vmap(jax.vmap(mask, (None, 0)), (1, None))(x.T, k)
    np.testing.assert_array_equal(table, oracle.top_k_mask(np.asarray(x)[:, None].repeat(4, 1), k))
    gradient = jax.grad(lambda x: jnp.where(mask(x, k), x, 0).sum())(x)
    np.testing.assert_array_equal(gradient, oracle.top_k_mask(x, k))


@pytest.mark.parametrize("kind", ["normal", "ascending", "constant", "mostly masked"])
def test_half_a_row_takes_two_reads(kind):
    x = make_rows(kind, (1, 100000))
    got = emulated_operations.top_k_mask(x, 46000, device=emulator.A100)
    oracle.assert_same_bits(got, oracle.top_k_mask(x, 46000))
    assert 2 <= emulated_operations.bytes_read.value / x.nbytes < 2.2


@pytest.mark.gpu
def test_one_giant_row():
    x = make_rows("normal", (1, 2**22), BF16)
    for k in (999, np.array([2**21]), jnp.array([70000])):
        oracle.assert_same_bits(jax_topk.top_k_mask(jnp.asarray(x), k), oracle.top_k_mask(x, k))


# Not for a cluster, whose blocks each read the same sample.
@pytest.mark.parametrize("device", [emulator.A100, emulator.T4], ids=["a100", "t4"])
def test_a_window_is_read_once_and_the_rest_never(device):
    emulated_operations.top_k_mask(
        make_rows("normal", (1, 200000)), 100, device=device, starts=9, lengths=60000
    )
    assert 4 * 60000 <= emulated_operations.bytes_read.value < 1.2 * 4 * 60000


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 1.5}, TypeError, "k must hold integers"),
        ({"k": None}, TypeError, "k must be an integer"),
        ({"k": np.ones(3, int)}, ValueError, r"k has shape \(3,\)"),
        ({"k": 1, "mode": "best"}, ValueError, "mode must be one of"),
        ({"k": 1, "implementation": "sampled"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.top_k_mask(np.ones((2, 5)), **arguments)


def test_a_k_of_any_size():
    got = jax_topk.top_k_mask(np.array([[1.0, 2.0]] * 3), [10**20, 1, -(10**20)])
    assert got.tolist() == [[True, True], [False, True], [False, False]]


@pytest.mark.parametrize("most", [128, 129, 562, 563])
def test_a_program_exported_for_a_cpu_ranks_far_enough(most):
    x, k = make_rows("few values", (2, 9000)), np.array([3, most], np.int32)
    exported = jax.export.export(
        jax.jit(jax_topk.top_k_mask), platforms=["cpu"], disabled_checks=jax_topk.export_checks()
    )(x, k)
    assert "custom_call @jax_topk_top_k_mask" not in exported.mlir_module()
    got = exported.call(*jax.device_put((x, k), jax.devices("cpu")[0]))
    oracle.assert_same_bits(got, oracle.top_k_mask(x, k))


@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
@pytest.mark.parametrize(("n", "most"), [(1, 2), (20, 21), (64, 10), (64, 65), (333, 40)])
def test_many_short_windows_in_a_cpus_kernel(n, most, dtype):
    """Side by side, with some lanes empty, and one by one on both sides of a sixteenth."""
    rng = np.random.default_rng(n)
    mask = jax.jit(jax_topk.top_k_mask, static_argnames="mode")
    for kind, mode in itertools.product(KINDS, ["largest", "smallest"]):
        x, k = make_rows(kind, (75, n), dtype), rng.integers(-1, most + 1, 75, np.int32)
        window = {
            "starts": rng.integers(-1, n // 3 + 1, 75, np.int32),
            "lengths": rng.integers(0, 2 * n, 75, np.int32),
        }
        arguments = jax.device_put((x, k), jax.devices("cpu")[0])
        got = mask(*arguments, mode=mode, **window)
        oracle.assert_same_bits(got, oracle.top_k_mask(x, k, mode=mode, **window))
    assert "custom_call @jax_topk_top_k_mask" in mask.lower(*arguments).as_text()
