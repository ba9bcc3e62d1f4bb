"""top_k against the oracle, over drawn shapes and data."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import emulator
from tests.support.implementations import EMULATED, GPU_KERNELS, Emulated, everywhere
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows

INT32_EDGES = [-(2**31), -1, 0, 1, 2**31 - 1]
on_cuda_kernels = pytest.mark.parametrize("implementation", GPU_KERNELS[::2] + EMULATED[1:])


def around_powers_of_two(most):
    near = st.builds(
        lambda p, d: (1 << p) + d, st.integers(0, most.bit_length()), st.integers(-2, 2)
    )
    return (near | st.integers(1, most)).map(lambda size: min(max(size, 1), most))


@st.composite
def problems(draw, implementation):
    is_bitonic = implementation.is_bitonic
    n = draw(around_powers_of_two(32768 if is_bitonic else implementation.max_entries // 8))
    k = draw(around_powers_of_two(min(n, 512) if is_bitonic else n))
    max_rows = 5 if isinstance(implementation, Emulated) else 3000
    rows = draw(st.sampled_from([1, 3, 17, 133, 600, 3000]))
    rows = max(1, min(rows, max_rows, implementation.max_entries // 8 // n))
    kind, dtype = draw(st.sampled_from(KINDS)), draw(st.sampled_from(NATIVE_TYPES))
    return make_rows(kind, (rows, n), dtype, draw(st.integers(0, 999))), k


modes = st.sampled_from(["largest", "smallest"])


@pytest.mark.slow
@everywhere
@given(data=st.data(), mode=modes, is_sorted=st.booleans())
def test_dense_rows(implementation, data, mode, is_sorted):
    implementation.check(*data.draw(problems(implementation)), [is_sorted], mode=mode)


@pytest.mark.slow
@everywhere
@given(data=st.data(), mode=modes, is_sorted=st.booleans(), seed=st.integers(0, 999))
def test_ragged_rows(implementation, data, mode, is_sorted, seed):
    x, k = data.draw(problems(implementation))
    (rows, n), rng = x.shape, np.random.default_rng(seed)
    bounds = {
        name: np.where(
            rng.random(rows) < 0.2, rng.choice(INT32_EDGES, rows), rng.integers(-2, most + 2, rows)
        ).astype(np.int32)
        for name, most in (("starts", n // 3), ("lengths", n))
        if data.draw(st.booleans())
    }
    assume(bounds)
    implementation.check(x, k, [is_sorted], mode=mode, **bounds)


# One shape for each kernel and each way it finishes.
SHAPES = [
    (9, 32, 4),
    (9, 256, 8),
    (9, 128, 128),
    (40, 301, 75),
    (3, 1000, 100),
    (3, 4096, 64),
    (2, 70001, 1),
    (1, 140001, 64),
    (2, 40000, 1500),
    (1, 200000, 20000),
]


@pytest.mark.sweep
@everywhere
@pytest.mark.parametrize(("rows", "n", "k"), SHAPES)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_kind_of_data(implementation, rows, n, k, dtype):
    for kind in KINDS:
        implementation.check(make_rows(kind, (rows, n), dtype), k)


@pytest.mark.parametrize("implementation", GPU_KERNELS[:1] + EMULATED[2:3])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_few_groups_that_hold_all_the_good_entries(implementation, dtype):
    n, k = 2**19 // dtype.itemsize + 3, 64
    assert emulator.plan(1, n, k, dtype, emulator.H100)["kernel"] == "two-stage"
    group = np.arange(n) * dtype.itemsize // 128 % 1024
    for good in (3, 30, 63):  # The last has more candidates than fit.
        x = make_rows("normal", (1, n)) + 9 * (group < good)
        implementation.check(x.astype(dtype), k)
    for length in (0, 2, 63, 65, 300, 9000):
        implementation.check(x.astype(dtype), k, starts=1, lengths=length)


def plan_changes(plan_at, sizes):
    """The sizes on both sides of each point where the kernel or its shape changes."""

    def outline(size):
        plan = plan_at(size)
        threads_slide = plan["kernel"] == "resident"
        blocks = [(threads_slide or one.threads, one.cluster_blocks) for one in plan["launches"]]
        return blocks, {name: value for name, value in plan.items() if name not in SLIDING}

    def split(low, high):
        if outline(low) == outline(high):
            return []
        middle = (low + high) // 2
        return [low, high] if middle == low else split(low, middle) + split(middle, high)

    return sorted(set(split(*sizes)))


SLIDING = ("capacity", "sample_depth", "launches")


def device_of(implementation):
    return getattr(implementation, "device", emulator.H100)


@pytest.mark.parametrize("implementation", GPU_KERNELS[:1] + EMULATED[2:])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "line",
    [
        (3, (4, 70000), 4),
        (3, (20, 3000), 20),
        (1, (100, 2**22), 100),
        (3, 512, (1, 512)),
        (2, 30000, (1, 30000)),
        ((1, 1200), 256, 2),
        ((1, 1200), 20000, 40),
    ],
    ids=str,
)
def test_both_sides_of_every_dispatch_boundary(implementation, dtype, line):
    def shape_at(size):
        return [size if isinstance(fixed, tuple) else fixed for fixed in line]

    for is_sorted in (True, False):

        def plan_at(size, is_sorted=is_sorted):
            return emulator.plan(*shape_at(size), dtype, device_of(implementation), None, is_sorted)

        for size in plan_changes(plan_at, next(span for span in line if isinstance(span, tuple))):
            rows, n, k = shape_at(size)
            if rows * n <= min(2**23, 8 * implementation.max_entries):
                x = make_rows("bits" if size % 2 else "normal", (rows, n), dtype, size)
                implementation.check(x, k, [is_sorted])


@on_cuda_kernels
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(3, 8192, 64), (2, 131072, 2048), (1, 2**22, 100), (1, 2**20, 30000)]
)
@pytest.mark.parametrize("shift", [-100, -0.4, 0.4, 100])
@pytest.mark.usefixtures("known_sample")
def test_rows_made_to_defeat_the_sample(implementation, dtype, rows, n, k, shift):
    """The sampled entries are a little, or far, better or worse than the rest."""
    sampled = emulator.sampled_entries(rows, n, k, dtype, device_of(implementation))
    x = make_rows("normal", (rows, n)) + shift * sampled
    implementation.check(x.astype(dtype), k)
