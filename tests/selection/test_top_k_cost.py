"""Promises about work and memory, counted rather than timed."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from jax_topk._core.native import LIBRARIES
from jax_topk._select.top_k.kernels import BITONIC_MAX_K, BITONIC_MAX_N, workspace_bytes
from tests.support import emulator
from tests.support.implementations import GPU_KERNELS, Implementation
from tests.support.inputs import BF16, F32, KINDS, make_rows

DEVICES = {"h100": emulator.H100, "a100": emulator.A100, "t4": emulator.T4}
SIZES = sorted({size + step for size in (2**p for p in range(31)) for step in (0, 1)} | {2**31 - 1})
devices = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)


@pytest.mark.sweep
@devices
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_shape_has_a_plan_that_fits(device, dtype):
    for rows, (k, n) in itertools.product(
        [1, 7, 133, 2**24], itertools.combinations_with_replacement(SIZES, 2)
    ):
        for family, is_sorted in itertools.product((None, "sampled"), (True, False)):
            plan = emulator.plan(rows, n, k, dtype, device, family, is_sorted)
            assert plan, (rows, n, k)
            assert plan["launches"]
            for launch in plan["launches"]:
                assert 0 < launch.blocks_along_x < 2**31
                assert 0 < launch.blocks_along_y < 2**16
                assert launch.threads in range(32, 1025, 32)
                assert 0 <= launch.shared_bytes <= device.shared_bytes
                assert 0 < launch.cluster_blocks <= device.cluster_blocks
                assert launch.blocks_along_x % launch.cluster_blocks == 0
            if plan["kernel"] in ("block", "grid"):
                assert plan["capacity"] >= k
        in_range = n <= BITONIC_MAX_N and k <= BITONIC_MAX_K
        assert bool(emulator.plan(rows, n, k, dtype, device, "bitonic")) == in_range


def test_workspace_is_a_quarter_of_the_input_and_four_times_the_output_at_most():
    for k, n in itertools.combinations_with_replacement(SIZES, 2):
        assert workspace_bytes(n, k) <= 2 * n / 4 + 4 * (2 + 4) * k


@pytest.mark.parametrize("implementation", [Implementation("cpu", "cpu"), GPU_KERNELS[0]])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(
    ("rows", "n", "k", "dtype"),
    [
        (65536, 128, 128, F32),
        (256, 262144, 64, BF16),
        (8192, 8192, 2048, F32),
        (1, 2**26, 100, F32),
        (32, 2**20, 16384, F32),
        (1, 2**24, 167772, F32),
    ],
)
def test_compiled_scratch_memory(implementation, is_sorted, rows, n, k, dtype):
    select = jax.jit(lambda x: jax_topk.top_k(x, k, sorted=is_sorted))
    with jax.default_device(jax.devices(implementation.platform)[0]):
        compiled = select.lower(jax.ShapeDtypeStruct((rows, n), dtype)).compile()
    allowed = rows * (n * dtype.itemsize / 4 + 4 * k * (dtype.itemsize + 4))
    assert compiled.memory_analysis().temp_size_in_bytes <= allowed


def reads(x, k, device, **options):
    return emulator.top_k(x, k, device=device, family=None, **options)[2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "n", "k", "device"),
    [
        (4, 65536, 512, emulator.ONE_MULTIPROCESSOR),
        (1, 2**20, 50, emulator.T4),
        (1, 2**20, 9000, emulator.T4),
    ],
    ids=["block", "grid", "slices"],
)
def test_ordinary_rows_are_read_once(kind, dtype, rows, n, k, device):
    x = make_rows(kind, (rows, n), dtype)
    assert x.nbytes <= reads(x, k, device) < 1.3 * x.nbytes
    if k > 4096:  # By index, the winners are marked instead.
        assert x.nbytes <= reads(x, k, device, sorted=False) < 1.3 * x.nbytes


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("period", "large"), [(8, 1), (4, 1), (2**17, 2**14)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_periodic_row_is_read_once(dtype, period, large, is_sorted):
    """All winners lie at one place of the vectors, or at one stretch of each eighth of the row."""
    x = make_rows("normal", (1, 2**20)) + 9 * (np.arange(2**20) % period < large)
    x = x.astype(dtype)
    assert x.nbytes <= reads(x, 20000, emulator.T4, sorted=is_sorted) < 1.3 * x.nbytes


def test_a_misled_sample_costs_more_reads():
    shape = (1, 131072, 512, F32, emulator.ONE_MULTIPROCESSOR)
    x = make_rows("normal", shape[:2]) - np.float32(100) * emulator.sampled_entries(*shape)
    assert reads(x, 512, emulator.ONE_MULTIPROCESSOR) > 4 * x.nbytes


@devices
@pytest.mark.parametrize(("n", "k"), [(256, 8), (512, 200), (2**20, 50), (2**20, 30000)])
def test_a_short_window_costs_what_it_holds(device, n, k):
    x = make_rows("normal", (2, n))
    window_bytes = 2 * 100 * 4
    assert window_bytes <= reads(x, k, device, starts=[3, 150], lengths=100) <= 3 * window_bytes


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_vmap_makes_one_call(platform):
    if problem := LIBRARIES[platform].problem:
        pytest.skip(problem)
    mapped = jax.vmap(jax.vmap(lambda x, length: jax_topk.top_k(x, 3, lengths=length), (0, None)))
    traced = jax.jit(mapped).trace(jnp.zeros((2, 5, 4, 9)), jnp.zeros((2, 4), int))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("custom_call @jax_topk_top_k") == 1
    assert "while" not in text


@devices
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_shapes_without_workspace_always_fit_a_block(device, dtype):
    for rows, n, k in itertools.product(
        [1, 9, 40, 100, 9999], range(65536, 2048, -1499), range(2048, 1000, -131)
    ):
        assert workspace_bytes(n, k) == 0
        assert emulator.plan(rows, n, k, dtype, device), (rows, n, k)
