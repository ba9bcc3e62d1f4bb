"""A small case for every path through the GPU kernels. sanitize.py runs these under its tools."""

import functools

import numpy as np
import pytest

from jax_topk import mx
from jax_topk._moe.matmul import tuning as matmul_tuning
from jax_topk._search import chunks
from jax_topk._search import tuning as search_tuning
from tests.moe import (
    test_dispatch,
    test_expert_kernels,
    test_group_slots,
    test_narrow_gradients,
    test_reduce_gradients,
    test_reduce_grouped,
    test_route,
)
from tests.sampling import test_grid_filter, test_log_probs, test_sampling
from tests.search import test_hopper_scores, test_top_k_dot, test_unfused
from tests.search.conftest import AS_IF_LARGE
from tests.selection import test_mask, test_max_over_ranks, test_merge
from tests.support import emulator
from tests.support.expert_cases import MASKED_E4M3, Layer, Matmul
from tests.support.implementations import Implementation
from tests.support.inputs import BF16, F32, make_rows
from tests.support.reductions import Reduction
from tests.support.search_oracle import make_search
from tests.support.triton_backends import skip_unless_it_multiplies

GPU = Implementation(None, "gpu")
# The kernels for sorted=True and for sorted=False, and the shape that reaches them.
PATHS = [
    ("tournament tournament", F32, 37, 255, 8),
    ("lane lane", BF16, 1101, 32, 3),
    ("network network", F32, 1101, 31, 3),
    ("network network", BF16, 37, 500, 10),
    ("network network", BF16, 1101, 2048, 50),
    ("network resident", F32, 5, 300, 200),
    ("whole resident", F32, 1100, 200, 200),
    ("whole network", F32, 9001, 62, 61),
    ("screened screened", F32, 5001, 255, 8),
    ("screened screened", F32, 9, 300, 8),
    ("block resident", F32, 7, 1501, 1210),  # The winners lie on both sides of zero.
    ("block resident", BF16, 140, 3001, 64),
    ("block resident", F32, 134, 17001, 2048),
    ("block resident", F32, 2, 70001, 2048),
    ("best best", F32, 3, 70001, 1),
    ("best best", BF16, 200, 5001, 1),
    ("two-stage two-stage", F32, 1, 130001, 50),
    ("two-stage two-stage", BF16, 40, 20001, 64),
    ("block block", BF16, 1, 600001, 50),
    ("grid grid", F32, 1, 2**21 + 2**20 + 1, 100),
    ("slices resident", F32, 2, 100001, 30000),
    ("slices marks", BF16, 1, 600001, 30000),
]
paths = pytest.mark.parametrize(("kernels", "dtype", "rows", "n", "k"), PATHS, ids=str)


@paths
def test_the_cases_reach_the_kernels_they_name(kernels, dtype, rows, n, k):
    plans = [emulator.plan(rows, n, k, dtype, emulator.H100, is_sorted=s) for s in (True, False)]
    assert " ".join(plan["kernel"] for plan in plans) == kernels


@pytest.mark.gpu
@paths
def test_top_k(kernels, dtype, rows, n, k):
    for kind in ("normal", "mostly zero", "outliers"):
        GPU.check(make_rows(kind, (rows, n), dtype), k)
    rng = np.random.default_rng(0)
    window = {"starts": rng.integers(-9, 9, rows), "lengths": rng.integers(-n // 9, 2 * n, rows)}
    GPU.check(make_rows("bits", (rows, n), dtype), k, **window)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(2**16, 100), (2**21 + 2**20, 100), (2**18, 30000)])
@pytest.mark.usefixtures("known_sample")
def test_top_k_with_a_misled_sample(n, k):
    sampled = emulator.sampled_entries(1, n, k, F32, emulator.H100)
    GPU.check(make_rows("normal", (1, n)) + np.float32(100) * sampled, k)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(2, 20), (2, 700), (2, 9000), (33, 4100)])
def test_merges(rows, width):
    for kind, indices in (("normal", 2**31), ("constant", 3)):
        pairs = test_merge.pairs_of(kind, rows, (width, width + 1), F32, indices)
        for k in 3, 20, width:
            test_merge.check(GPU, pairs, k)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5, 1001), (1, 70, 256), (9, 300, 1), (2, 2500, 3)], ids=str)
def test_ranks(shape):
    run = test_max_over_ranks.through_jax("cuda", "gpu")
    test_max_over_ranks.check(run, make_rows("bits", shape, BF16), axis=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "n", "dtype"),
    [(8, 7, F32), (8, 18, F32), (8, 301, F32), (8, 300, BF16), (8, 4101, BF16), (8, 20011, F32)],
    ids=str,
)
def test_masks_and_samplers(rows, n, dtype):
    for kind in ("normal", "mostly masked"):
        x = make_rows(kind, (rows, n), dtype)
        test_mask.check(GPU, x, np.arange(rows) ** 5, starts=np.arange(rows) - 2, lengths=n - 3)
        test_sampling.check(GPU, x, **test_sampling.as_settings(test_sampling.REQUESTS))
        test_mask.check(GPU, x, n // 2)
        test_sampling.check(GPU, x, temperature=np.arange(rows, dtype=F32))
        test_sampling.check(GPU, x, top_p=0.2)
        test_sampling.check(GPU, x, temperature=np.arange(rows, dtype=F32), min_p=0.1)
        test_sampling.check(GPU, x, min_p=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_filters_on_the_grid(dtype):
    requests = test_sampling.as_settings(test_sampling.REQUESTS[4:7])
    test_grid_filter.check_grid("gpu", make_rows("few values", (3, 20011), dtype), **requests)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype"),
    [(301, F32), (4100, BF16), (2049, BF16), (3073, BF16), (20011, F32), (40008, BF16)],
    ids=str,
)
def test_log_probabilities(n, dtype):
    settings = test_sampling.as_settings(test_sampling.REQUESTS)
    for kind in ("normal", "few values"):
        x, tokens = make_rows(kind, (8, n), dtype), np.linspace(-1, n, 8).astype("i4")
        for options in settings, {"min_p": 0.1}, {"top_k": 128, "top_p": 0.9}:
            test_log_probs.check(GPU, x, tokens, 20, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "n"), [(1500, 257), (300, 1025)])
def test_rows_of_which_a_thread_holds_many_entries(rows, n):
    x, settings = make_rows("normal", (rows, n), BF16), test_sampling.mixed_settings(rows, n)
    test_sampling.check(GPU, x, **settings)
    for options in settings, {}:
        test_log_probs.check(GPU, x, np.arange(rows, dtype="i4"), **options)


@pytest.mark.gpu
def test_a_nucleus_that_the_sample_misses():
    x = test_log_probs.runs_of_equals(8, 2**17)
    test_log_probs.check(GPU, x, np.arange(8, dtype="i4"), top_p=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depth", "heads", "k"),
    [
        (16, None, 2),
        (16, None, 1),
        (136, None, 1),
        (136, None, 2),
        (136, None, 9),
        (25, None, 2),
        (131, None, 2),
        (16, None, 400),
        (24, 3, 9),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, "f4"], ids=str)
def test_searches(monkeypatch, depth, heads, k, dtype):
    skip_unless_it_multiplies("triton")
    monkeypatch.setitem(search_tuning._TABLE, 90, AS_IF_LARGE)
    operands = make_search(7, 1301, depth, heads, has_bias=True, dtype=dtype)
    for windows in {}, test_top_k_dot.WINDOWS:
        test_top_k_dot.check(Implementation("triton", "gpu"), operands, k, "highest", **windows)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [None, 3])
def test_a_search_in_chunks(monkeypatch, heads):
    skip_unless_it_multiplies("triton")
    monkeypatch.setitem(search_tuning._TABLE, 90, AS_IF_LARGE)
    monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(4, 700))
    operands = make_search(7, 1303, 8, heads, dtype=BF16)
    test_top_k_dot.check(Implementation("triton", "gpu"), operands, 2)


@pytest.mark.gpu
def test_a_search_of_few_keys():
    skip_unless_it_multiplies("triton")
    for count, heads in (131, None), (2**15 + 1, 3), (175001, None):
        operands = make_search(count, 3, 24, heads, dtype=BF16)
        test_top_k_dot.check(Implementation("triton", "gpu"), operands, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(3, 301, 127), (301, 3, 207), (301, 3, 600), (301, 3, 136), (3, 301, 198)], ids=str
)
def test_a_thin_search(shape):
    skip_unless_it_multiplies("triton")
    test_top_k_dot.check(Implementation("triton", "gpu"), make_search(*shape, dtype=BF16), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("is_sorted", [True, False])
def test_mending_zeros(is_sorted):
    for n, k in (333, 70), (9, 3):
        test_unfused.check_mending(test_unfused.scores_with_zeros(n), k, is_sorted)


@pytest.mark.gpu
@pytest.mark.parametrize("way", test_hopper_scores.WAYS, ids=str)
@pytest.mark.parametrize(
    ("count", "n", "depth"),
    [(131, 300, 456), (100, 34000, 8), (190, 26000, 200), (260, 8900, 1704)],
)
def test_hoppers_scores(monkeypatch, way, count, n, depth):
    test_hopper_scores.take_way(monkeypatch, *way)
    if count > 256:  # A chunk of this size takes the largest tiles.
        monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(250, 8801))
    test_hopper_scores.check(make_search(count, n, depth, has_bias=True, dtype=BF16), 2)


@pytest.mark.gpu
def test_slots_that_crowd():
    indices = np.arange(17001, dtype=np.int32)[None] % 9
    test_group_slots.check(functools.partial(test_group_slots.compiled, on_gpu=True), indices, 900)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(37, 3, 301, 2), (300_001, 6, 40, 3), (90, 12, 2500, 4, 2), (5, 8, 9, 2500)],
    ids=["every row", "marked rows", "crowded rows", "beside a sort"],
)
def test_gradients_of_narrow_rows(shape):
    operands = test_narrow_gradients.small_integers(*shape, types=(BF16, F32, BF16))
    test_narrow_gradients.check(test_narrow_gradients.through_jax, operands)


@pytest.mark.gpu
def test_gradients_that_follow_the_slots():
    indices = np.random.default_rng(0).integers(-9, 1040, (128, 8))
    test_reduce_gradients.check_exact_sums("triton", indices, 1030, 1001, BF16)


@pytest.mark.gpu
def test_route_and_dispatch():
    bias = test_route.bias_for(160)
    test_route.check(GPU, make_rows("normal", (37, 31), BF16), 3, normalize=False)
    _, experts = test_route.check(
        GPU, make_rows("normal", (37, 160)), 6, selection_bias=bias, num_groups=8, top_groups=3
    )
    test_dispatch.check(GPU, make_rows("normal", (37, 24), BF16), experts - 9, 100)
    test_dispatch.check(GPU, make_rows("normal", (37, 5), BF16), experts, 160, capacity=99)
    test_dispatch.check(GPU, np.ones((4107, 1), F32), np.tile(experts, (111, 1)), 150)
    test_route.check(
        GPU, make_rows("normal", (37, 40)), 11, score="identity", num_groups=8, top_groups=3
    )
    quantised = test_dispatch.quantised(make_rows("normal", (37, 70)), "e2m1")
    test_dispatch.check(GPU, quantised, experts - 9, 100)
    test_dispatch.check(GPU, quantised, experts - 9, 100, expert_capacity=2)


@pytest.mark.gpu
def test_the_triton_kernels():
    for case in (
        Reduction(
            "mx-e2m1", splits=2, width=1100, activation="swiglu", residual="f16", out="mx-e4m3"
        ),
        Reduction("bf16", width=33, slots=None, out="flex-e4m3"),
        Reduction("bf16", width=3, slots=333),
        Reduction(splits=70, slots=None),
    ):
        test_reduce_grouped.check(case, "triton")
    test_reduce_gradients.check(
        Reduction(rows=300, width=7, tokens=700, slots=6, scale=2), "triton"
    )
    crowded = Reduction(rows=5, width=7, tokens=200, slots=6)
    for case in Reduction(rows=17000, width=7), crowded, *test_reduce_gradients.FEW_SLOTS:
        test_reduce_gradients.check(case, "triton")
    x = np.full((3, 70), 3, F32)
    np.testing.assert_array_equal(mx.dequantize(mx.quantize(x, mx.Format("e2m1"))), x)


EXPERT_CASES = [
    Matmul(
        "bf16", sizes=(300, -1, 7, 2**31 - 1), spare=100 - 2**31, depth=72, width=264, bias="f32"
    ),
    Matmul("f16", sizes=(9, 0, 150) * 12, depth=328, width=72, transposed=True, spare=150),
    Matmul("bf16", sizes=(3,) * 700, depth=8, width=8),  # The ring goes round.
    Matmul("bf16", sizes=(2100, 3), depth=8, width=72),
    Matmul("bf16", "e4m3", depth=128, width=72, transposed=True),
    MASKED_E4M3,
    Matmul("f32", depth=33, width=17, bias="f16", activation="swiglu"),
    Layer("bf16", tokens=150, experts=2, width=256, hidden=72, is_pair=True, bias="bf16"),
    Layer("bf16", "e2m1", 9, width=320, hidden=64, transposed=True, activation="gpt-oss"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", EXPERT_CASES, ids=str)
@pytest.mark.parametrize("name", [None, "triton"])
def test_the_grouped_products(as_if_large, name, case):
    skip_unless_it_multiplies(name)
    case.check_all(*test_expert_kernels.training(case, name)())


@pytest.mark.gpu
@test_expert_kernels.turning_or_not
def test_float32_on_the_tensor_cores(monkeypatch, tuned):
    skip_unless_it_multiplies("triton")
    monkeypatch.setitem(matmul_tuning._TABLE, 90, tuned)
    test_expert_kernels.check_small_integers("triton", (70, 0, 61), 68, 44)
