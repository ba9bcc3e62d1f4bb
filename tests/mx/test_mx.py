import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk import mx
from tests.support import float_oracle
from tests.support.float_oracle import ELEMENTS, wide
from tests.support.inputs import BF16, F32, make_rows
from tests.support.oracle import assert_same_bits, raw

elements = pytest.mark.parametrize("element", ELEMENTS)
roundings = pytest.mark.parametrize("rounding", ["ceil", "floor"])
TINY = 2.0**-126


def without_subnormals(x):
    """They may count as zero."""
    return np.where(np.abs(wide(x)) < TINY, np.zeros_like(x), x)


def check_quantize(backend, x, element, rounding):
    got = mx.quantize(x, mx.Format(element, rounding), implementation=backend.name)
    data, scales = float_oracle.quantize(x, element, rounding)
    assert got.scales.dtype == ml_dtypes.float8_e8m0fnu
    assert_same_bits(raw(got.scales), scales)
    assert_same_bits(got.data, data)


@elements
@roundings
def test_every_code_and_every_tie(backend, element, rounding):
    table = float_oracle.magnitudes(ELEMENTS[element]).astype(F32)
    ties = (table[:-1] + table[1:]) / 2
    sizes = np.concatenate([table, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    blocks = np.resize(np.concatenate([sizes, -sizes]), (-(-2 * len(sizes) // 31), 31))
    x = np.pad(blocks, ((0, 0), (0, 1)), constant_values=table[-1])  # The scale is then 1.
    check_quantize(
        backend, np.stack([x, x * F32.type(2.0**-60), x * F32.type(2.0**90)]), element, rounding
    )


@elements
@roundings
def test_every_scale(backend, element, rounding):
    mantissas = [0, 1, 0x3FFFFF, 0x400000, 0x400001, 0x5FFFFF, 0x600000, 0x600001, 0x7FFFFF]
    peaks = ((np.arange(1, 256)[:, None] << 23) + mantissas).astype("u4").view(F32)
    with np.errstate(all="ignore"):
        x = without_subnormals(peaks[..., None] * np.array([1, -0.3], F32))
    check_quantize(backend, x, element, rounding)


@elements
@pytest.mark.parametrize("dtype", [F32, BF16, np.float16, ELEMENTS["e5m2"]], ids=str)
def test_dequantize_every_code_at_every_scale(backend, element, dtype):
    codes = (np.arange(256) % (1 << ml_dtypes.finfo(ELEMENTS[element]).bits)).astype("u1")
    data = np.tile(codes.view(ELEMENTS[element]), (256, 1))
    scales = np.arange(256, dtype="u1")[:, None].repeat(8, 1)
    got = mx.dequantize(mx.MXArray(data, scales), dtype, implementation=backend.name)
    exact = float_oracle.dequantize(data, scales)
    want = np.where(np.isinf(exact), exact, wide(float_oracle.round_saturating(exact, dtype)))
    assert got.dtype == dtype
    flushed = (np.abs(exact) < TINY) & (wide(got) == 0)
    np.testing.assert_array_equal(np.where(flushed, want, wide(got)), want)


@settings(max_examples=10)
@given(
    shape=st.tuples(st.integers(0, 5), st.sampled_from([0, 2, 30, 32, 34, 100, 1056, 2880])),
    kind=st.sampled_from(["bits", "normal", "mostly zero", "outliers"]),
    dtype=st.sampled_from([F32, BF16, np.float16, ELEMENTS["e4m3"]]),
    element=st.sampled_from(list(ELEMENTS)),
    rounding=st.sampled_from(["ceil", "floor"]),
)
def test_any_width_and_type(backend, shape, kind, dtype, element, rounding):
    check_quantize(backend, without_subnormals(make_rows(kind, shape, dtype)), element, rounding)


def round_trip(backend, x, rounding="ceil"):
    quantised = mx.quantize(
        np.array(x, F32), mx.Format("e4m3", rounding), implementation=backend.name
    )
    return np.asarray(mx.dequantize(quantised, implementation=backend.name))


def test_scale_bytes_0_and_255(backend):
    array = mx.MXArray(np.full((3, 1), 256, ELEMENTS["e4m3"]), np.array([[0], [127], [255]], "u1"))
    got = mx.dequantize(array, implementation=backend.name)
    np.testing.assert_array_equal(got[:, 0], [2.0**-119, 256, np.nan])


def test_the_two_rules_differ_on_957(backend):
    assert [round_trip(backend, [957], rule)[0] for rule in ("ceil", "floor")] == [960, 896]


def test_zero_tiny_and_nan_blocks(backend):
    x = np.repeat([0, 1e-36, 1, 1], 32)
    x[70] = np.nan
    zeros, tiny, spoiled, after = round_trip(backend, x).reshape(4, 32)
    assert (zeros == 0).all()
    np.testing.assert_allclose(tiny, 1e-36, rtol=2**-4)
    assert np.isnan(spoiled).all()
    assert (after == 1).all()


def test_the_oracle_saturates():
    assert float_oracle.round_saturating(np.array(500.0), ELEMENTS["e4m3"]) == 448


@pytest.mark.parametrize("shape", [(3, 32), (3, 2, 16)], ids=str)
def test_packed_checkpoints(backend, shape):
    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, shape, "u1"), rng.integers(120, 130, (3, 2), "u1")
    array, flat = mx.MXArray.from_packed(blocks, scales), blocks.reshape(3, 32)
    nibbles = np.stack([flat & 15, flat >> 4], -1).reshape(3, 64)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    assert array.shape == (3, 64)
    want = values * 2.0 ** (scales.repeat(32, 1) - 127.0)
    np.testing.assert_array_equal(mx.dequantize(array, implementation=backend.name), want)
    assert_same_bits(array.packed(), flat)
    assert_same_bits(raw(array.scales), scales)


def test_vmap_and_pytrees(backend):
    x = make_rows("normal", (4, 3, 2, 40))
    got = jax.vmap(jax.vmap(lambda x: mx.quantize(x, implementation=backend.name)), 1)(x)
    assert_same_bits(got.data, float_oracle.quantize(x.swapaxes(0, 1), "e4m3")[0])
    assert jax.eval_shape(mx.quantize, x).scales.shape == (4, 3, 2, 2)


def test_results_go_straight_into_scaled_matmul(backend):
    if backend.platform == "cpu" and jax.__version_info__ < (0, 11):
        pytest.skip("this JAX has no scaled_matmul for the CPU")
    a, b = (
        mx.quantize(make_rows("normal", (1, 128, 256), seed=seed), implementation=backend.name)
        for seed in (0, 1)
    )
    with jax.numpy_rank_promotion("allow"):
        got = jax.nn.scaled_matmul(a.data, b.data, a.scales, b.scales)
    left, right = (float_oracle.dequantize(m.data, m.scales)[0] for m in (a, b))
    np.testing.assert_allclose(got[0], left @ right.T, atol=1e-2)


DATA, SCALES = np.zeros((2, 40), ELEMENTS["e4m3"]), np.zeros((2, 2), "u1")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.Format("e3m4"), ValueError, "element must be one of"),
        (lambda: mx.Format("e4m3", "up"), ValueError, "rounding must be one of"),
        (lambda: mx.MXArray(np.zeros((2, 40), F32), SCALES), TypeError, "data must be one of"),
        (lambda: mx.MXArray(DATA, SCALES.astype("i1")), TypeError, "scales must be .* got int8"),
        (lambda: mx.MXArray(DATA, SCALES[:, :1]), ValueError, r"needs scales of \(2, 2\)"),
        (lambda: mx.MXArray(DATA, SCALES).packed(), TypeError, "only e2m1"),
        (lambda: mx.MXArray.from_packed(DATA, SCALES), TypeError, "blocks must be uint8"),
        (lambda: mx.MXArray.from_packed(SCALES, SCALES), ValueError, "blocks of shape"),
        (lambda: mx.quantize(np.ones(3), mx.Format("e2m1")), ValueError, "x has 3 columns"),
        (lambda: mx.quantize(np.ones(3, int)), TypeError, "x must hold floats"),
        (lambda: mx.quantize(1.0), ValueError, r"x of shape \(\)"),
        (lambda: mx.quantize(DATA, "e4m3"), TypeError, "format must be an mx.Format"),
        (lambda: mx.quantize(DATA, implementation="cuda"), ValueError, "implementation must be"),
        (lambda: mx.dequantize(DATA), TypeError, "a must be an mx.MXArray"),
        (
            lambda: mx.dequantize(mx.MXArray(DATA, SCALES), int),
            TypeError,
            "dtype must be a signed float",
        ),
        (
            lambda: jax.grad(lambda x: mx.dequantize(mx.quantize(x)).sum())(jnp.ones(3)),
            TypeError,
            "no derivative",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "derive",
    [jax.grad, lambda f: jax.vmap(jax.grad(f)), lambda f: jax.jit(jax.jacfwd(f))],
    ids=["grad", "vmap", "forward"],
)
def test_only_a_derivative_that_is_used_is_an_error(derive):
    def round_trip(x):
        return mx.dequantize(mx.quantize(x))

    x = jnp.full((2, 40), 1.1)
    straight_through = derive(lambda x: (x + jax.lax.stop_gradient(round_trip(x) - x)).sum())
    np.testing.assert_array_equal(straight_through(x), np.ones(x.shape))
    with pytest.raises(TypeError, match="have no derivative"):
        derive(lambda x: round_trip(x).sum())(x)
