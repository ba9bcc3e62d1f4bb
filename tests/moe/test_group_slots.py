import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk._moe.slots import group_slots
from tests.support import emulator
from tests.support.implementations import on_gpu

compiled = jax.jit(group_slots, static_argnames=("rows", "on_gpu"))
RUNS = [
    pytest.param(lambda indices, rows: compiled(indices, rows, on_gpu=False), id="xla"),
    pytest.param(emulator.group_slots, id="emulated"),
    on_gpu(lambda indices, rows: compiled(indices, rows, on_gpu=True), "gpu-cuda"),
]


@pytest.mark.parametrize("run", RUNS)
@settings(max_examples=20)
@given(
    count=st.sampled_from([1, 31, 256, 1000, 4097, 9000]),
    rows=st.sampled_from([1, 7, 255, 256, 257, 1024]),
    skew=st.sampled_from([None, 1, 8]),
)
def test_it_is_a_stable_counting_sort(run, count, rows, skew):
    rng = np.random.default_rng(count)
    if skew:
        indices = (rng.random((2, count)) ** skew * (rows + 2)).astype(np.int32) - 1
    else:
        indices = rng.random((2, count)).argsort().astype(np.int32)
    indices[:, 5::50] = rng.choice([-(2**31), 2**31 - 1], indices[:, 5::50].shape)
    check(run, indices, rows)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("low", "end"), [(0, 900), (0, 9), (400, 401), (890, 2000), (-9, 0)])
def test_a_long_list_whose_slots_crowd(run, low, end):
    check(run, np.random.default_rng(0).integers(low, end, (1, 17001), np.int32), 900)


def check(run, indices, rows):
    for named, starts, slots in zip(indices, *map(np.asarray, run(indices, rows)), strict=True):
        filled = np.flatnonzero((named >= 0) & (named < rows))
        assert starts.tolist() == [0, *np.bincount(named[filled], minlength=rows).cumsum()]
        assert (
            slots[: len(filled)].tolist() == filled[named[filled].argsort(kind="stable")].tolist()
        )
