"""top_k's types, options and errors."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_topk
from jax_topk._select.keys import from_keys, to_keys
from tests.support import emulator, oracle
from tests.support.implementations import through_jax
from tests.support.inputs import NATIVE_TYPES, make_rows

NARROW_TYPES = [np.bool_, np.int8, np.uint8, np.int16, np.uint16] + [
    getattr(ml_dtypes, name)
    for name in (
        *("int4", "uint4", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3"),
        *("float8_e3m4", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
]
modes = pytest.mark.parametrize("mode", ["largest", "smallest"])


def test_the_oracle_orders_floats_as_the_contract_says():
    falling = np.array([np.nan, np.inf, 2, 1e-45, 0.0, -0.0, -1e-45, -2, -np.inf, -np.nan], "f4")
    assert oracle.top_k(falling[::-1], 10)[1].tolist() == list(range(9, -1, -1))
    assert oracle.top_k(np.array([1, 0, 1, 0]), 3, mode="smallest")[1].tolist() == [1, 3, 0]


@through_jax
def test_it_agrees_with_lax_top_k(implementation):
    x = make_rows("few values", (5, 7, 300))
    for got, want in zip(implementation.top_k(x, 40), jax.lax.top_k(x, 40), strict=True):
        oracle.assert_same_bits(got, want)


@modes
@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
def test_keys_in_python_equal_the_kernels(dtype, mode):
    x = np.concatenate([make_rows("bits", (2**18,), dtype), make_rows("extremes", (99,), dtype)])
    oracle.assert_same_bits(to_keys(jnp.asarray(x), mode == "largest"), emulator.keys(x, mode))
    bits = from_keys(jnp.asarray(emulator.keys(x, mode)), dtype, mode == "largest")
    np.testing.assert_array_equal(bits, oracle.raw(x))


@pytest.mark.sweep
@through_jax
@modes
@pytest.mark.parametrize("dtype", NARROW_TYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_narrow_types(implementation, dtype, mode):
    x = make_rows("bits", (4, 500), dtype)
    implementation.check(x, 502, [True], mode=mode, lengths=np.array([500, 500, 7, 0]))


@modes
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint64])
def test_64_bit_types(dtype, mode):
    x = make_rows("bits", (3, 200), dtype)
    with jax.enable_x64():
        got = jax_topk.top_k(x, 20, mode=mode, lengths=jnp.array([2**40, 9, -(2**40)]))
        with pytest.raises(ValueError, match=f"no kernel takes {x.dtype}"):
            jax_topk.top_k(jax.device_put(x, jax.devices("cpu")[0]), 2, implementation="cpu")
    want = oracle.top_k(x, 20, mode=mode, lengths=np.array([200, 9, 0]))
    jax.tree.map(oracle.assert_same_bits, tuple(got), want)


@pytest.mark.sweep
@through_jax
@pytest.mark.parametrize("axis", [0, 1, -2, 2])
def test_any_axis_with_broadcast_bounds_and_offsets(implementation, axis):
    x = make_rows("bits", (6, 6, 6))
    per_row = {"starts": 1, "lengths": np.arange(6), "index_offset": 100 * np.arange(6)[:, None]}
    implementation.check(x, 4, axis=axis, **per_row)


@through_jax
def test_one_row_and_a_whole_sort(implementation):
    implementation.check(make_rows("few values", (400,)), 400)


@pytest.mark.parametrize("is_traced", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", [None, "xla"])
def test_windows_do_not_overflow(is_traced, name):
    starts = np.array([-(2**31), -(2**31), 2**31 - 1, 3, -2, 0], np.int32)
    lengths = np.array([2**31 + 5, 2**31 - 1, 2**32 - 1, 2**32 - 1, 4, 2**31], np.uint32)
    x = make_rows("normal", (6, 9))
    given = [jnp.asarray(a) if t else a for a, t in zip((starts, lengths), is_traced, strict=True)]
    with jax.numpy_dtype_promotion("strict"):
        got = jax_topk.top_k(x, 9, starts=given[0], lengths=given[1], implementation=name)[1]
    oracle.assert_same_bits(got, oracle.top_k(x, 9, starts=starts, lengths=lengths)[1])
    assert (got >= 0).sum(1).tolist() == [5, 0, 0, 6, 2, 9]


@pytest.mark.parametrize(
    ("starts", "lengths", "count"),
    [
        (-(2**40), 2**40 + 3, 3),
        (2**32 + 1, 5, 0),
        (None, 2**32, 9),
        (-(2**63), None, 9),
        (4, 2**63, 5),
    ],
)
def test_python_integers_of_64_bits_are_not_cut_short(starts, lengths, count):
    indices = jax_topk.top_k(np.arange(9.0), 9, starts=starts, lengths=lengths)[1]
    assert (indices >= 0).sum() == count


def test_is_stable_changes_nothing():
    assert jax_topk.top_k(np.ones(99), 3, is_stable=False)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 9}, ValueError, "k=9 exceeds the 8 entries of axis -1; pass lengths="),
        ({"k": -1}, ValueError, "k must be from 0 .* got -1"),
        ({"k": 2.0}, TypeError, "k must be a static integer, got 2.0"),
        ({"k": True}, TypeError, "k must be a static integer"),
        ({"axis": 2}, ValueError, r"axis=2 is out of range for operand of shape \(3, 8\)"),
        ({"axis": None}, TypeError, "axis must be a static integer"),
        ({"operand": 1.0}, ValueError, r"operand of shape \(\)"),
        ({"operand": [1, 2]}, TypeError, "operand must be an array, got list"),
        ({"operand": np.ones(3, "c8")}, TypeError, "operand must have a real type, got complex64"),
        ({"mode": "max"}, ValueError, "mode must be one of 'largest', 'smallest', got 'max'"),
        ({"sorted": "yes"}, TypeError, "sorted must be True or False, got 'yes'"),
        ({"is_stable": None}, TypeError, "is_stable must be True or False"),
        ({"lengths": np.ones(3)}, TypeError, "lengths must hold integers, got float64"),
        ({"starts": np.ones(4, int)}, ValueError, r"starts has shape \(4,\).*\(3,\)"),
        ({"index_offset": np.ones((3, 1), int)}, ValueError, "index_offset has shape"),
        ({"index_offset": 2**31 - 7}, ValueError, "index_offset=.* outside int32"),
        ({"implementation": "fast"}, ValueError, "implementation must be one of .* got 'fast'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.top_k(**{"operand": np.ones((3, 8), "f4"), "k": 2, **arguments})


def test_a_traced_k_is_refused():
    with pytest.raises(TypeError, match=r"k must be a static integer.*static argument"):
        jax.jit(jax_topk.top_k)(np.ones(4), 2)


def test_an_axis_of_2_to_the_31_is_refused():
    with pytest.raises(ValueError, match="2147483648 entries"):
        jax.eval_shape(lambda x: jax_topk.top_k(x, 1), jax.ShapeDtypeStruct((2**31,), "f4"))


@pytest.mark.parametrize(
    ("name", "platform", "n", "message"),
    [
        ("bitonic", "cpu", 8, "it is for the cuda platform"),
        ("cute", "cpu", 8, "it is for the cuda platform"),
        ("cpu", "cuda", 8, "it is for the cpu platform"),
        ("sampled", "tpu", 8, "it is for the cuda platform"),
        ("bitonic", "cuda", 40000, "it takes n <= 32768"),
    ],
)
def test_a_named_kernel_says_why_it_cannot_run(name, platform, n, message):
    with pytest.raises(ValueError, match=f"implementation='{name}' cannot run: {message}"):
        jax.jit(lambda x: jax_topk.top_k(x, 2, implementation=name)).trace(np.ones(n)).lower(
            lowering_platforms=(platform,)
        )


def test_other_platforms_get_the_reference():
    traced = jax.jit(lambda x: jax_topk.top_k(x, 2)).trace(np.ones(8))
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
