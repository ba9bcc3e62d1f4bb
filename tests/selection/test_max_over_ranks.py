import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_topk
from jax_topk._core.operation import Target
from jax_topk._select.ranks.reference import max_over_ranks_reference
from tests.support import emulator, oracle
from tests.support.implementations import Implementation, needs_cuda_kernels, on_gpu
from tests.support.inputs import BF16, F32, NATIVE_TYPES, make_rows


def through_jax(name, platform):
    def run(x, **options):
        x = Implementation(name, platform).put(x)
        return jax_topk.max_over_ranks(x, implementation=name, **options)

    return run


THROUGH_JAX = [
    pytest.param(through_jax("xla", "cpu"), id="xla"),
    pytest.param(through_jax(None, "cpu"), id="cpu"),
    on_gpu(through_jax("xla", "gpu"), "gpu-xla"),
    on_gpu(through_jax("cuda", "gpu"), "gpu-cuda"),
]
in_jax = pytest.mark.parametrize("run", THROUGH_JAX)
everywhere = pytest.mark.parametrize(
    "run", [*THROUGH_JAX, pytest.param(emulator.max_over_ranks, id="emulated")]
)


def expected(x, axis=0):
    with np.errstate(invalid="ignore"):
        ranks = np.argmax(x.astype(np.float64), axis)
    values = np.take_along_axis(x, np.expand_dims(ranks, axis), axis).squeeze(axis)
    return values, ranks.astype(np.int32)


def check(run, x, axis=0):
    want = expected(x, axis)
    jax.tree.map(oracle.assert_same_bits, run(x, axis=axis), want)
    with np.errstate(invalid="ignore"):
        stacked = np.stack([part.astype(np.float32) for part in want], -1)
    np.testing.assert_array_equal(run(x, axis=axis, stacked=True), stacked, strict=True)


@everywhere
@given(
    before=st.sampled_from([(), (1,), (3,), (2, 5)]),
    ranks=st.integers(1, 20) | st.integers(1, 1500),
    after=st.sampled_from([(), (1,), (4,), (7,), (8,), (3, 8), (260,)]),
    kind=st.sampled_from(["bits", "extremes", "few values", "normal"]),
    dtype=st.sampled_from(NATIVE_TYPES),
)
def test_it_equals_numpy_argmax(run, before, ranks, after, kind, dtype):
    check(run, make_rows(kind, (*before, ranks, *after), dtype), len(before))


@everywhere
@pytest.mark.parametrize("dtype", NATIVE_TYPES[:3], ids=str)
def test_special_values(run, dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    columns = [
        [-0.0, 0.0, -1],
        [np.inf, -np.nan, np.nan],
        [-np.inf] * 3,
        [0, tiny, 0],
        [-tiny, -0.0, 0],
    ]
    x = np.array(columns, dtype).T
    for rows in (x, np.tile(x, (7, 1))):
        assert run(rows)[1].tolist() == [0, 1, 0, 1, 1]
        check(run, rows)


@in_jax
@pytest.mark.parametrize("shape", [(70001, 3, 1), (9000, 5, 7), (3, 50, 1025), (1, 300, 513)])
def test_enough_entries_for_several_threads(run, shape):
    check(run, make_rows("few values", shape, BF16), axis=1)


@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
@pytest.mark.parametrize(
    ("ranks", "inner"),
    [(1, 1), (2, 1), (3, 1), (4, 1), (64, 1), (5, 2), (2, 3), (7, 4), (3, 5), (2, 16), (9, 37)],
)
def test_many_short_rows_on_a_cpu(ranks, inner, dtype):
    x = make_rows("extremes", (70000 // (ranks * inner) + 19, ranks, inner), dtype)
    got = through_jax(None, "cpu")(x, axis=1)
    jax.tree.map(oracle.assert_same_bits, got, expected(x, 1))


@everywhere
@pytest.mark.parametrize("shape", [(1, 5003, 3), (2, 1100, 131), (1, 700, 1048)], ids=str)
def test_many_ranks_for_each_thread(run, shape):
    x = make_rows("few values", shape, BF16)
    x[:, -1, ::2] = np.inf
    check(run, x, axis=1)


def reference_for_a_gpu(x, axis=0, stacked=False):
    target = Target("cuda", is_split=False)
    results = jax.jit(lambda x: max_over_ranks_reference(x, axis, stacked, target))(x)
    return results[0] if stacked else tuple(results)


as_on_a_gpu = pytest.mark.parametrize(
    "run", [reference_for_a_gpu, on_gpu(through_jax(None, "gpu"), "gpu")]
)


@as_on_a_gpu
@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.uint4])
def test_integers_of_less_than_a_byte(run, dtype):
    check(run, (np.arange(35).reshape(7, 5) % 3 // 2).astype(dtype))


@as_on_a_gpu
@pytest.mark.parametrize("dtype", [BF16, np.int8, np.uint32])
@pytest.mark.parametrize("shape", [(2, 2**17 + 5, 3), (3, 70, 5)], ids=str)
def test_a_gpus_own_forms_of_the_reference(run, shape, dtype):
    x = make_rows("few values", shape, dtype)
    x[0, :, 0] = -np.inf if dtype == BF16 else np.iinfo(dtype).min  # It ties with the padding.
    x[1, -1, 1] = np.nan if dtype == BF16 else np.iinfo(dtype).max
    check(run, x, axis=1)


@needs_cuda_kernels
@pytest.mark.parametrize(
    ("shape", "is_used"),
    [((1368, 928), True), ((48, 505_467), True), ((13_848, 5), True), ((57_037, 413), False)],
)
def test_the_kernel_takes_middling_ranks_of_adjacent_columns(lower_for, shape, is_used):
    text = lower_for(90, jax_topk.max_over_ranks, jax.ShapeDtypeStruct(shape, F32)).as_text()
    assert ("custom_call @jax_topk_max_over_ranks" in text) == is_used


@in_jax
def test_empty_results(run):
    check(run, np.zeros((3, 0, 2), F32))


@pytest.mark.parametrize("outer", [0, 3])
def test_symbolic_columns_are_exported(outer):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{outer}, 40, columns"), F32)
    export = jax.export.export(
        jax.jit(lambda x: jax_topk.max_over_ranks(x, axis=1)),
        platforms=["cuda"],
        disabled_checks=jax_topk.export_checks(),
    )
    assert export(x).out_avals[0].shape == x.shape[::2]


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz]
)
@pytest.mark.parametrize("ranks", [9, 40])
def test_other_types(dtype, ranks):
    check(jax_topk.max_over_ranks, make_rows("bits", (ranks, 200), dtype))


@in_jax
@pytest.mark.parametrize("in_axis", [0, 1, 2])
@pytest.mark.parametrize("axis", [0, -1])
def test_vmap(run, in_axis, axis):
    x = make_rows("few values", (3, 4, 8), BF16)
    got = jax.vmap(functools.partial(run, axis=axis), in_axis)(x)
    want = expected(np.moveaxis(x, in_axis, 0), 1 if axis == 0 else 2)
    jax.tree.map(oracle.assert_same_bits, got, want)


@in_jax
@pytest.mark.parametrize("stacked", [False, True])
def test_the_gradient_goes_to_the_winner_alone(run, stacked):
    x = make_rows("few values", (9, 40))
    gradient = jax.grad(lambda x: jax.tree.leaves(run(x, stacked=stacked))[0].sum())(x)
    np.testing.assert_array_equal(gradient, np.arange(9)[:, None] == expected(x)[1])


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_entries():
    x = jax.jit(lambda: jnp.zeros((5, 2**29), BF16).at[4, -1].set(3).at[2, -2].set(1))()
    values, ranks = jax_topk.max_over_ranks(x)
    assert (values[-3:].tolist(), ranks[-3:].tolist()) == ([0, 1, 3], [0, 2, 4])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((0, 3))}, ValueError, "x needs at least one rank"),
        ({"x": "ranks"}, TypeError, "x must be an array"),
        ({"axis": 2}, ValueError, "axis=2 is out of range for x"),
        ({"stacked": 1}, TypeError, "stacked must be True or False"),
        ({"x": np.ones(2**24 + 2, bool), "stacked": True}, ValueError, "stacked=True cannot hold"),
        ({"implementation": "cpu"}, ValueError, "implementation must be one of"),
        ({"x": np.ones(3, "i1"), "implementation": "cuda"}, ValueError, "'cuda' cannot run"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.max_over_ranks(**{"x": np.ones((2, 3), F32), **arguments})
