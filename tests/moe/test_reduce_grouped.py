import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_topk
from jax_topk import Flexpoint, Fused, mx, reduce_grouped
from tests.support import float_oracle
from tests.support.float_oracle import ELEMENTS, round_saturating, wide
from tests.support.inputs import BF16, F32, make_rows
from tests.support.oracle import assert_same_bits, raw
from tests.support.reductions import TYPES, Reduction, covering


def assert_rounds_from(got, exact, slack, dtype):
    """`got` is the rounding of some number within `slack` of `exact`."""
    low, high = (wide(round_saturating(exact + step, dtype)) for step in (-slack, slack))
    assert np.asarray(got).dtype == dtype
    assert got.shape == exact.shape
    assert ((low <= wide(got)) & (wide(got) <= high)).all()


def check(case, implementation):
    check_result(case, case.run(implementation))


def check_result(case, got):
    exact = case.exact()
    slack = 4e-6 * (1 + np.abs(exact).max())  # For sums in float32.
    if case.out.startswith("mx-"):
        element, rounding = case.out_type.element, case.out_type.rounding
        sizes = (np.maximum(np.abs(exact) + step, 0) for step in (-slack, slack))
        low, high = (float_oracle.quantize(size, element, rounding)[1] for size in sizes)
        assert ((low <= raw(got.scales)) & (raw(got.scales) <= high)).all()
        factors = float_oracle.dequantize(np.ones(exact.shape), got.scales)
        assert_rounds_from(got.data, exact / factors, slack / factors, ELEMENTS[element])
    elif case.out.startswith("flex-"):
        assert_rounds_from(got.data, 4 * exact, 4 * slack, TYPES[case.out[5:]])
        fitted = np.abs(exact).max() / float_oracle.largest(got.data.dtype)
        np.testing.assert_allclose(got.actual_scale, fitted, rtol=1e-5)
        assert got.checksum == raw(got.data).sum(dtype=np.uint32)
        assert got.scale == 0.25
    else:
        assert_rounds_from(got, exact, slack, TYPES[case.out])


@pytest.mark.sweep
@pytest.mark.parametrize("case", covering(), ids=str)
def test_every_pair_of_options(backend, case):
    check(case, backend.name)


@pytest.mark.sweep
@pytest.mark.parametrize("width", [1, 33, 255, 2880, 4099])
def test_awkward_widths(backend, width):
    tokens = 3 if backend.is_interpreted else 700
    check(
        Reduction("mx-e4m3", width=width, tokens=tokens, epilogue="bend", out="mx-e4m3"),
        backend.name,
    )
    check(Reduction("bf16", width=width, tokens=tokens, out="f16"), backend.name)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case",
    [
        Reduction("bf16", slots=65, activation="swiglu", residual="f32"),
        Reduction("mx-e2m1", 3, tokens=3, width=64, slots=1000, out="mx-e4m3"),
        Reduction(tokens=2, width=5, slots=5000, weights=None, out="flex-f16"),
        Reduction("mx-e4m3", 65, rows=3, slots=None, scale=0.5, activation="gpt-oss"),
        Reduction("bf16", 777, rows=2, width=3, slots=None),
        Reduction(splits=70, width=2, slots=70),
    ],
    ids=str,
)
def test_long_sums(backend, case):
    check(case, backend.name)


def test_sums_are_in_float32(backend):
    x = np.array([[256], [1], [-256]], BF16)
    assert reduce_grouped(x, np.array([0, 1, 2]), implementation=backend.name).tolist() == [1]


def test_slots_are_summed_in_order(backend):
    x, indices = np.array([[2**24], [1], [-(2**24)]], F32), np.array([[0, 1, 2], [0, 2, 1]])
    assert reduce_grouped(x, indices, implementation=backend.name).tolist() == [[0], [1]]


def test_minus_one_is_not_the_last_row(backend):
    x = np.ones((2, 4, 64), F32)
    x[:, 3] = np.nan
    indices = np.array([[0, 1], [2, -1], [-1, -1]])
    got = reduce_grouped(x, indices, split_axis=0, implementation=backend.name)
    np.testing.assert_array_equal(got, np.full((3, 64), [[4], [2], [0]]))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8"])
def test_empty_slots_add_nothing(backend, dtype):
    wild = [np.iinfo(dtype).max, np.iinfo(dtype).min or 23, 23, 2**32 + 1 if "8" in dtype else 24]
    case, indices = Reduction(activation="bend"), np.array([[*wild, 5]], dtype)
    got = case.run(backend.name, indices=indices, weights=np.array([[np.nan] * 4 + [2]], F32))
    np.testing.assert_allclose(
        got, case.exact(indices=np.array([[5]]), weights=np.array([[2]])), 1e-6
    )


@pytest.mark.parametrize("empty", ["rows", "width", "tokens", "slots"])
def test_empty_arrays(backend, empty):
    case = Reduction(**{empty: 0}, residual="f32")
    np.testing.assert_array_equal(case.run(backend.name), case.exact().astype(F32), strict=True)


def test_default_types_and_leading_axes(backend):
    indices = np.zeros((2, 3, 1), int)
    for name, want in (("f16", np.float16), ("e5m2", BF16), ("mx-e2m1", BF16)):
        got = Reduction(name).run(backend.name, indices=indices, weights=None, out_type=None)
        assert (got.dtype, got.shape) == (want, (2, 3, 50))


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_a_plain_float8_result_saturates(backend, name):
    x, top = np.array([[1e9, -np.inf, np.inf, np.nan]], F32), float_oracle.largest(TYPES[name])
    got = reduce_grouped(x, out_type=TYPES[name], implementation=backend.name)
    np.testing.assert_array_equal(wide(got), [[top, -top, top, np.nan]])


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("saturate_inf", [False, True])
def test_flexpoint_special_values(backend, name, saturate_inf):
    dtype, x = TYPES[name], np.array([[3e38, -3e38, np.inf, -np.inf, -np.nan, 1]], F32)
    out_type = Flexpoint(dtype, 0.5, saturate_inf, checksum=True)
    got = reduce_grouped(x, out_type=out_type, implementation=backend.name)
    top = float_oracle.largest(dtype)
    ends = [top, -top] if saturate_inf else [np.nan] * 2 if name == "e4m3" else [np.inf, -np.inf]
    want = np.array([[top, -top, *ends, np.nan, 2]]).astype(dtype)
    assert_same_bits(got.data, want)
    assert got.actual_scale == np.inf
    assert got.checksum == raw(want).sum(dtype=np.uint32)


def test_flexpoint_scales(backend):
    def run(x, scale):
        return reduce_grouped(x, out_type=Flexpoint(F32, scale), implementation=backend.name)

    got = jax.vmap(run)(np.array([[[0.0]], [[-3e38]]], F32), np.array([1, 4], F32))
    np.testing.assert_allclose(got.actual_scale, [1e-30, 3e38 / float_oracle.largest(F32)], 1e-6)
    np.testing.assert_array_equal(got.data.ravel(), np.array([0, -3e38], F32) / 4)
    assert got.checksum is None


@pytest.mark.parametrize("slots", [3, 200])
def test_a_row_does_not_depend_on_the_batch(backend, slots):
    if backend.name == "xla":
        pytest.skip("only the kernels promise it")
    tokens = 2 + 120 // slots if backend.is_interpreted else 5000
    case = Reduction("bf16", width=1024, tokens=tokens + 1, slots=slots, activation="swiglu")
    few = {name: case.operands[name][:2] for name in ("indices", "weights")}
    assert_same_bits(case.run(backend.name, **few), case.run(backend.name)[:2])


@pytest.mark.parametrize(
    ("inner", "outer"),
    [("x", "x"), ("indices", "weights"), ("scale", "x"), ("residual", "indices")],
)
def test_nested_vmap(backend, inner, outer):
    case = Reduction(splits=2, scale=0.5, residual="f32")

    def variants(array, count):
        return np.stack([array + np.array(i, array.dtype) for i in range(count)], -1)

    def run(inner_step, outer_value):
        changes = {outer: outer_value}
        changes[inner] = (case.operands | changes)[inner] + inner_step
        return changes

    steps, values = (
        np.arange(2, dtype=case.operands[inner].dtype),
        variants(case.operands[outer], 3),
    )
    mapped = jax.vmap(lambda *args: case.run(backend.name, **run(*args)), (0, None))
    want = [[case.exact(**run(step, values[..., i])) for step in steps] for i in range(3)]
    np.testing.assert_allclose(jax.vmap(mapped, (None, -1))(steps, values), want, atol=1e-5)


def test_what_no_kernel_takes_runs_in_xla():
    x = make_rows("normal", (4, 6))
    threes = Fused(lambda block: block.reshape(len(block), -1, 3).max(2), reduction=3)
    assert_same_bits(reduce_grouped(x, activation=threes), x.reshape(4, 2, 3).max(2))
    odd = x.astype(ml_dtypes.float8_e4m3fnuz)
    assert_same_bits(reduce_grouped(odd, out_type=F32), odd.astype(F32))


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_entries():
    rows, last = 2**18 + 3, make_rows("normal", (2, 8192), BF16)
    x = jax.jit(lambda last: jnp.pad(last, ((rows - 2, 0), (0, 0))))(last)
    indices, weights = np.array([[rows - 1, 0], [rows - 2, rows]]), jnp.full((2, 2), 2.0)
    y, pull_back = jax.vjp(lambda x, weights: reduce_grouped(x, indices, weights), x, weights)
    assert_same_bits(y, (2 * last[::-1].astype(F32)).astype(BF16))
    dx, dweights = pull_back(jnp.ones_like(y))
    assert dx[-3:, -1].tolist() == [0, 2, 2]
    np.testing.assert_allclose(dweights[:, 0], wide(last[::-1]).sum(1), atol=1e-3)
    del dx
    data = float_oracle.quantize(last, "e4m3")[0]
    assert_same_bits(mx.quantize(x).data[-2:], data)
    assert_same_bits(reduce_grouped(x, out_type=mx.Format("e4m3")).data[-2:], data)


X, INDICES = np.ones((4, 6), F32), np.zeros((2, 3), int)
SWIGLU = jax_topk.swiglu_interleaved()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must be \[M, N\].*got shape \(6,\)"),
        ({"x": X[None]}, ValueError, "split_axis=None; batch with jax.vmap"),
        ({"split_axis": 0}, ValueError, "with split_axis=0"),
        ({"x": X[None], "split_axis": 1}, ValueError, "split_axis must be None or 0, got 1"),
        ({"x": X.astype("i4")}, TypeError, "x must hold floats, got int32"),
        ({"indices": X}, TypeError, "indices must hold integers, got float32"),
        ({"indices": 0}, ValueError, r"indices must be \[..., K\]"),
        ({"weights": X}, ValueError, r"weights must be shaped like indices, \(2, 3\)"),
        ({"weights": INDICES}, TypeError, "weights must hold floats"),
        ({"indices": None, "weights": X}, ValueError, "weights needs indices"),
        ({"scale": X}, ValueError, "scale must be a scalar"),
        ({"residual": X}, ValueError, r"residual must be shaped like the result, \(2, 6\)"),
        ({"activation": jnp.tanh}, TypeError, "activation must be a Fused"),
        ({"x": X[:, :5], "activation": SWIGLU}, ValueError, "reduction=2 does not divide the 5"),
        ({"activation": Fused(jnp.tanh, reduction=2)}, ValueError, "but its reference turns"),
        ({"epilogue": SWIGLU}, ValueError, "epilogue must have reduction=1"),
        ({"out_type": "int8"}, TypeError, "out_type must be a signed float dtype, an mx.Format"),
        ({"x": X[:, :5], "out_type": mx.Format("e2m1")}, ValueError, "the result has 5 columns"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        reduce_grouped(**{"x": X, "indices": INDICES, **arguments})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Fused(3), TypeError, "reference must be a function"),
        (lambda: Fused(jnp.tanh, jnp.tanh), TypeError, "kernel must be a @triton.jit function"),
        (lambda: Fused(jnp.tanh, args=(X,)), TypeError, "args must be a tuple of Python scalars"),
        (lambda: Fused(jnp.tanh, reduction=0), ValueError, "reduction must be at least 1"),
        (lambda: jax_topk.swiglu_interleaved(limit=-1), ValueError, "limit must be 0 or more"),
        (lambda: jax_topk.swiglu_interleaved("1"), TypeError, "alpha must be a Python number"),
        (lambda: Flexpoint("int8", 1.0), TypeError, "dtype must be a signed float"),
        (lambda: Flexpoint(F32, X), ValueError, "scale must be a scalar"),
    ],
)
def test_bad_options_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
@pytest.mark.parametrize("name", ["activation", "epilogue"])
def test_a_function_that_closes_over_a_traced_value(transform, name):
    def total(shift):
        fused = {name: jax_topk.Fused(lambda block: block + shift)}
        return jax_topk.reduce_grouped(np.ones((2, 2)), **fused).sum()

    assert total(jnp.array(1.0)) == 8
    with pytest.raises(TypeError, match=f"{name}'s reference uses a traced value"):
        transform(total)(1.0)
