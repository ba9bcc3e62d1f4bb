"""A search by XLA's product and top_k, whose winners are mended."""

import functools

import jax
import numpy as np
import pytest

from jax_topk import top_k_dot
from jax_topk._search import chunks
from tests.search.test_hopper_scores import MISSING
from tests.search.test_search_at_scale import types_of
from tests.support import oracle, search_oracle
from tests.support.inputs import BF16
from tests.support.lowered import triton_kernels
from tests.support.oracle import assert_same_bits
from tests.support.search_oracle import make_search
from tests.support.triton_backends import BACKENDS, running_on, skip_unless_it_multiplies

KERNEL = "jax_topk_mend_zeros"
DEEP = 2304, 2048, 1024, None
THIN = 90_001, 7, 207, None
GPU_NAN = np.array(0x7FFFFFFF, "u4").view("f4")


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
@pytest.mark.parametrize(
    ("types", "options", "is_used"),
    [
        (types_of(*DEEP), {}, True),
        (types_of(*DEEP, "f4"), {"sorted": False}, True),
        (types_of(2817, 768, 912, None), {}, True),
        (types_of(230_000, 1024, 2048, None), {}, True),
        (types_of(230_000, 1024, 1024, None), {}, False),  # Our kernel is as quick.
        (types_of(*THIN), {"k": 2}, True),
        (types_of(316, 106_176, 1112, None), {}, True),  # Our tiles would be far from full.
        (types_of(256, 106_176, 1112, None), {}, False),
        (types_of(140, 120_000, 1000, None), {}, True),
        (types_of(10_922, 384, 1944, None), {"k": 256}, True),  # An odd multiple of 16 bytes.
        (types_of(2048, 3072, 2088, None), {"k": 1}, True),
        (types_of(126, 7816, 1080, None), {"k": 1000}, True),
        (types_of(126, 7816, 1088, None), {"k": 1000}, False),
        (types_of(100_000, 8, 200, None), {"k": 2}, False),  # Multiples of 16 bytes.
        (types_of(1000, 7, 207, None), {"k": 2}, False),
        (types_of(4_000_000, 7, 207, None), {"k": 2}, False),  # A padded copy would not fit.
        (types_of(256, 768, 912, None), {}, False),
        (types_of(1024, 1024, 1024, None), {}, False),
        (types_of(*DEEP), {"implementation": "triton"}, False),
        (types_of(*DEEP), {"bias": np.zeros(2048, "f4")}, False),
        (types_of(*DEEP), {"lengths": 100}, False),
        (types_of(2304, 2047, 1024, None), {}, False),
        (types_of(2**20, 1024, 2048, None), {}, False),  # In chunks.
        (types_of(1024, 131071, 4097, None), {}, False),  # In padded chunks, which overlap.
        (types_of(4096, 98304, 4097, None), {"k": 2}, False),
        (types_of(2304, 2**16, 1024, None), {}, False),  # By groups.
    ],
)
def test_what_it_takes(lower_for, types, options, is_used):
    program = lower_for(90, lambda own: top_k_dot(**own, **{"k": 32} | options), types)
    assert (KERNEL in [kernel.name for kernel in triton_kernels(program)]) == is_used


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
def test_both_results_are_mended_in_place(lower_for):
    program = lower_for(90, lambda own: top_k_dot(k=32, **own), types_of(*DEEP))
    (kernel,) = triton_kernels(program)
    assert kernel.pointer_types[3:] == kernel.buffer_types[3:5] == ["f32", "i32"]
    assert program.as_text().count("output_operand_alias<") == 2


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
@pytest.mark.parametrize(("axis", "is_used"), [(0, True), (None, False)])
def test_it_leaves_shared_queries_whose_scores_xla_would_transpose(lower_for, axis, is_used):
    queries, keys = (
        jax.ShapeDtypeStruct(shape, BF16)
        for shape in [(2, 2304, 1024)[axis is None :], (2, 2048, 1024)]
    )
    program = lower_for(90, jax.vmap(functools.partial(top_k_dot, k=32), (axis, 0)), queries, keys)
    assert (KERNEL in [kernel.name for kernel in triton_kernels(program)]) == is_used


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
def test_it_leaves_a_stack_of_keys_whose_padded_copy_would_not_fit(lower_for):
    operands = (jax.ShapeDtypeStruct((16384, count, 513), BF16) for count in (8, 128))
    program = lower_for(90, jax.vmap(functools.partial(top_k_dot, k=2)), *operands)
    assert KERNEL not in [kernel.name for kernel in triton_kernels(program)]


def scores_with_zeros(n):
    rng = np.random.default_rng(0)
    kinds = np.array([0.0, -0.0, 1e-45, 3, GPU_NAN, -1e-45, -np.inf], "f4")
    chances = rng.dirichlet(np.full(len(kinds), 0.3), 37)
    scores = np.stack([kinds[rng.choice(len(kinds), n, p=own)] for own in chances])[None]
    scores[0, 0], scores[0, 0, -2:] = -1, (-0.0, 0.0)
    return scores


def check_mending(scores, k, is_sorted):
    from jax_topk._search.triton_unfused import mended

    found = oracle.top_k(scores, k, sorted=is_sorted)
    got = jax.jit(functools.partial(mended, is_sorted=is_sorted))(scores, found)
    bits = np.where(np.isnan(scores), 0x7FC00000, scores.view("u4"))
    ranked = np.where(bits == 2**31, 0, bits).astype("u4").view("f4")
    jax.tree.map(assert_same_bits, got, oracle.top_k(ranked, k, sorted=is_sorted))


@pytest.mark.parametrize("where", [BACKENDS[1], BACKENDS[3]])
@pytest.mark.parametrize(("n", "k"), [(3, 2), (8, 1), (200, 5), (333, 70), (40, 40), (2100, 1100)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_the_first_zeros_win_whatever_their_signs(where, n, k, is_sorted):
    with running_on(*where):
        check_mending(scores_with_zeros(n), k, is_sorted)


@pytest.mark.parametrize("where", [BACKENDS[1], BACKENDS[3]])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_lone_zero_or_nan_among_many_winners_is_mended(where, is_sorted):
    scores = np.tile(np.array([2, 1, -1, -2], "f4"), (1, 4100, 1))
    scores[0, [0, 2047, 4099], 2:], scores[0, 3071, 0] = (-0.0, 0.0), GPU_NAN
    with running_on(*where):
        check_mending(scores, 3, is_sorted)


@pytest.mark.parametrize("where", [BACKENDS[1], BACKENDS[3]])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_zero_among_a_programs_last_winners_is_mended(where, is_sorted):
    scores = np.tile(np.arange(1, 17, dtype="f4"), (1, 1024, 1))
    scores[0, -1, :8] = -0.0, -0.0, 0, 0, -1, -1, -1, -1
    with running_on(*where):
        check_mending(scores, 10, is_sorted)


def run(function, operands):
    lowered = jax.jit(function).lower(operands)
    assert [kernel.name for kernel in triton_kernels(lowered)] == [KERNEL]
    return lowered.compile()(operands)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, "f2", "f4"], ids=str)
@pytest.mark.parametrize("is_sorted", [True, False])
def test_zeros_infinities_and_nans(dtype, is_sorted):
    skip_unless_it_multiplies("cuda")
    operands = make_search(*DEEP, dtype=dtype, most=1)
    operands["queries"][:3] = np.array([[0.0], [-0.0], [-np.nan]])
    operands["queries"][3:9, 1:] = -0.0
    operands["keys"][50:, 0] *= 0
    operands["keys"][[5, 200, 2047], 0] = np.inf, -np.nan, -np.inf
    got = run(lambda own: top_k_dot(k=99, sorted=is_sorted, **own), operands)
    want = search_oracle.top_k_dot(k=99, sorted=is_sorted, **operands)
    jax.tree.map(assert_same_bits, got, want)


@pytest.mark.gpu
def test_winners_are_mended_at_the_end_of_a_long_row():
    skip_unless_it_multiplies("cuda")
    operands = make_search(316, 70_000, 1112, dtype=BF16, most=1)
    operands["queries"][0] = -np.eye(1112)[0]
    operands["keys"][:, 0] = np.arange(70_000) < 69_990
    got = run(lambda own: top_k_dot(k=22, **own), operands)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=22, **operands))


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "is_sorted"), [(1, True), (3, False), (7, True)])
def test_a_few_keys_of_an_odd_length(k, is_sorted):
    skip_unless_it_multiplies("cuda")
    operands = make_search(*THIN, dtype=BF16, most=1)
    operands["queries"][:3] = np.array([[0.0], [-0.0], [-np.nan]])
    got = run(lambda own: top_k_dot(k=k, sorted=is_sorted, **own), operands)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=k, sorted=is_sorted, **operands))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "is_sorted"), [(1, True), (4, False)])
def test_a_few_queries_of_an_odd_length(count, is_sorted):
    skip_unless_it_multiplies("cuda")
    operands = make_search(count, 90_001, 207, dtype=BF16, most=1)
    operands["queries"][0, 1:], operands["keys"][9:, 0], operands["keys"][77, 1] = -0.0, 0, -np.nan
    lowered = jax.jit(lambda own: top_k_dot(k=99, sorted=is_sorted, **own)).lower(operands)
    assert not triton_kernels(lowered)
    want = search_oracle.top_k_dot(k=99, sorted=is_sorted, **operands)
    jax.tree.map(assert_same_bits, lowered.compile()(operands), want)


@pytest.mark.gpu
def test_padded_chunks_that_overlap_give_no_key_twice(monkeypatch):
    skip_unless_it_multiplies("cuda")
    monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(1024, 2048))
    operands = make_search(1024, 4095, 1025, dtype=BF16)
    got = jax.jit(lambda own: top_k_dot(k=32, **own))(operands)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=32, **operands))


@pytest.mark.gpu
def test_vmap():
    skip_unless_it_multiplies("cuda")
    examples = [make_search(700, 1200, 520, dtype=BF16, seed=i) for i in range(2)]
    search_oracle.check_mapped(run, examples, ["queries", "keys"], 40)
