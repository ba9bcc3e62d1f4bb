"""Tokens that stay where they are, on eight CPU devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_topk import Flexpoint, mx, reduce_grouped
from tests.core.test_meshes import COLLECTIVES, put
from tests.support import float_oracle
from tests.support.inputs import BF16, F32
from tests.support.oracle import assert_same_bits


def make_mesh(second=AxisType.Explicit, shape=(4, 2)):
    return jax.make_mesh(shape, ("a", "b"), (AxisType.Explicit, second), devices=jax.devices("cpu"))


@pytest.fixture
def mesh():
    with jax.set_mesh(made := make_mesh()):
        yield made


def run_without_collectives(function, *arguments):
    """Through jit: on jax 0.10, a compiled function refuses e2m1 that came from the host."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert not [name for name in COLLECTIVES if name in text]
    return jax.jit(function)(*arguments)


def small_integers(*shape):
    """Their sums are exact, in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(F32)


X, WEIGHTS, RESIDUAL = small_integers(5, 64), small_integers(8, 2, 3), small_integers(8, 2, 64)
INDICES = np.random.default_rng(0).integers(-1, 6, WEIGHTS.shape, np.int32)
Y = float_oracle.reduce_grouped(
    X[None], INDICES.reshape(16, 3), WEIGHTS.reshape(16, 3), 2, RESIDUAL.reshape(16, 64)
).reshape(RESIDUAL.shape)
SPECS = [P("a"), P("a", "b"), P(("a", "b")), P(None, "b"), P("a", None, "b"), P(None, None, "a")]


def combine(x, indices, weights, residual, **options):
    return reduce_grouped(x, indices, weights, scale=2.0, residual=residual, **options)


def placed(mesh, spec):
    return put(mesh, X), *(put(mesh, part, *spec[:2]) for part in (INDICES, WEIGHTS, RESIDUAL))


def assert_sharded(array, *spec):
    assert tuple(jax.typeof(array).sharding.spec) == (*spec, *[None] * (array.ndim - len(spec)))


def assert_quantised(got, values, element):
    data, scales = float_oracle.quantize(values, element)
    np.testing.assert_array_equal(float_oracle.wide(got.data), float_oracle.wide(data))
    assert_same_bits(np.asarray(got.scales).view("u1"), scales)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_sharded_tokens_need_no_collective(mesh, spec):
    got = run_without_collectives(
        functools.partial(combine, out_sharding=spec), *placed(mesh, spec)
    )
    assert_sharded(got, *spec)
    np.testing.assert_array_equal(got, Y)


@pytest.mark.parametrize("spec", [None, P(), P("b")], ids=str)
def test_operands_that_are_placed_otherwise(mesh, spec):
    operands = put(mesh, X, None, "a"), INDICES, put(mesh, WEIGHTS, "a"), put(mesh, RESIDUAL, "a")
    got = combine(*operands, out_sharding=spec)
    assert_sharded(got, *(spec or ()))
    np.testing.assert_array_equal(got, Y)


@pytest.mark.parametrize("element", [None, "e2m1"])
@pytest.mark.parametrize("split_axis", [None, 0])
@pytest.mark.parametrize("has_indices", [False, True])
def test_splits_and_rows_that_stand_alone(mesh, has_indices, split_axis, element):
    parts = small_integers(1 if split_axis is None else 3, 8, 64)
    x = parts[0] if split_axis is None else parts
    x = mx.MXArray(*float_oracle.quantize(x, element)) if element else x
    x_spec = () if has_indices else ("a",) if split_axis is None else (None, "a")
    indices, residual = INDICES[:, 0] if has_indices else None, RESIDUAL[:, 0]
    got = run_without_collectives(
        functools.partial(combine, split_axis=split_axis, out_type=F32, out_sharding=P("a")),
        put(mesh, x, *x_spec),
        put(mesh, indices, "a"),
        None,
        put(mesh, residual, "a"),
    )
    assert_sharded(got, "a")
    want = float_oracle.reduce_grouped(parts, indices, None, 2, residual)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_an_mx_result(mesh, element):
    spec = P("a", None, "b")
    call = functools.partial(combine, out_type=mx.Format(element), out_sharding=spec)
    got = run_without_collectives(call, *placed(mesh, spec))
    assert_quantised(got, Y, element)
    assert_sharded(got.data, *spec)
    assert_sharded(got.scales, *spec)


@pytest.mark.parametrize("spec", [P("a"), P("a", "b"), P(None, None, "b")], ids=str)
@pytest.mark.parametrize("last", [100, np.inf])
def test_a_flexpoint_result_has_the_scalars_of_the_whole(mesh, spec, last):
    residual = RESIDUAL.copy()
    residual[-1, -1, -1] = last
    out_type = Flexpoint(F32, 0.5, checksum=True)
    got = combine(X, INDICES, WEIGHTS, residual, out_type=out_type, out_sharding=spec)
    want = (Y - RESIDUAL + residual).astype(F32)
    assert_sharded(got.data, *spec)
    assert_same_bits(got.data, 2 * want)
    assert got.scale == 0.5
    assert got.checksum == (2 * want).view("u4").sum(dtype="u4")
    out_type = Flexpoint("float16", 0.5)
    got = combine(X, INDICES, WEIGHTS, residual, out_type=out_type, out_sharding=spec)
    np.testing.assert_allclose(got.actual_scale, np.abs(want).max() / 65504, rtol=1e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("element", float_oracle.ELEMENTS)
@pytest.mark.parametrize(
    ("width", "spec", "scales_spec"),
    [
        (64, P("a", "b"), P("a", "b")),
        (64, P("a", None, "b"), P("a", None, "b")),
        (64, P("b", None, "a"), P("b")),
        (38, P("a", None, "b"), P("a")),
    ],
    ids=str,
)
def test_quantize_and_dequantize(mesh, element, width, spec, scales_spec):
    x = Y[..., :width].astype(F32)
    quantize = functools.partial(mx.quantize, format=mx.Format(element), out_sharding=spec)
    dequantize = functools.partial(mx.dequantize, out_sharding=spec)
    got = run_without_collectives(quantize, put(mesh, x, *spec[:2]))
    assert_quantised(got, x, element)
    assert_sharded(got.data, *spec)
    assert_sharded(got.scales, *scales_spec)
    want = float_oracle.dequantize(*float_oracle.quantize(x, element))
    for values in (run_without_collectives(dequantize, put(mesh, got, *spec[:2])), dequantize(got)):
        assert_sharded(values, *spec)
        np.testing.assert_array_equal(values, want)
    assert_sharded(mx.dequantize(got))
    assert_sharded(mx.quantize(values).data)


def layers(x, table, weights, **options):
    """Twice, adds weighted rows of a table to the tokens."""

    def layer(x, _):
        return reduce_grouped(table, INDICES, weights, residual=x, **options), None

    return jax.lax.scan(layer, x, length=2)[0]


def check_layers(function, mesh, dtype=F32):
    def both(*operands):
        y, pull_back = jax.vjp(function, *operands)
        return y, pull_back(operands[0])

    x, table, weights = (np.sign(part).astype(dtype) for part in (RESIDUAL, X, WEIGHTS))
    got = jax.jit(both)(put(mesh, x, "a"), put(mesh, table), put(mesh, weights, "a"))
    assert_sharded(got[0], "a")
    x, table, weights = map(float_oracle.wide, (x, table, weights))
    named = 2.0 * (INDICES[..., None] == np.arange(len(table)))
    want = (
        x + np.einsum("stkm,stk,mn->stn", named, weights, table),
        x,
        np.einsum("stkm,stk,stn->mn", named, weights, x),
        np.einsum("stkm,mn,stn->stk", named, table, x),
    )
    for part, wanted in zip(jax.tree.leaves(got), want, strict=True):
        np.testing.assert_array_equal(float_oracle.wide(part), wanted)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("second", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_scan_over_layers_and_its_gradients(second, dtype):
    with jax.set_mesh(mesh := make_mesh(second)):
        check_layers(functools.partial(layers, out_sharding=P("a")), mesh, dtype)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map_over_another_axis(mesh, check_vma):
    def on_own_columns(x, table, weights):
        for _ in range(2):
            # Not `table` itself, so that the backward pass needs more than the operands.
            x = reduce_grouped(-table, INDICES, -weights, residual=x, out_sharding=P("a"))
        return x

    columns = P(None, None, "b")
    mapped = jax.shard_map(
        on_own_columns,
        in_specs=(columns, P(None, "b"), P()),
        out_specs=columns,
        axis_names={"b"},
        check_vma=check_vma,
    )

    def whole(x, table, weights):
        x, table = jax.sharding.reshard((x, table), (P("a", None, "b"), P(None, "b")))
        return jax.sharding.reshard(mapped(x, table, weights), P("a"))

    check_layers(whole, mesh)


def test_with_no_current_mesh():
    mesh = make_mesh()
    sharding = NamedSharding(mesh, P("a"))
    check_layers(functools.partial(layers, out_sharding=sharding), mesh)
    for got in (
        combine(X, INDICES, WEIGHTS, RESIDUAL, out_sharding=sharding),
        combine(*placed(mesh, P("a")), out_sharding=P("a")),
    ):
        assert_sharded(got, "a")
        np.testing.assert_array_equal(got, Y)
    assert_sharded(mx.quantize(RESIDUAL, out_sharding=sharding).data, "a")


def test_the_sharding_of_an_array_that_is_on_no_mesh():
    got = combine(X, INDICES, WEIGHTS, RESIDUAL, out_sharding=jax.typeof(RESIDUAL).sharding)
    np.testing.assert_array_equal(got, Y)


@pytest.mark.parametrize("mapped", [None, "b"])
def test_vmap(mesh, mapped):
    call = jax.vmap(functools.partial(combine, X, INDICES, WEIGHTS, out_sharding=P("a")))
    got = call(put(mesh, np.stack([RESIDUAL, RESIDUAL + 1]), mapped, "a"))
    assert_sharded(got, mapped, "a")
    np.testing.assert_array_equal(got, [Y, Y + 1])


def test_one_row_and_none(mesh):
    got = combine(X, INDICES[0, 0], WEIGHTS[0, 0], RESIDUAL[0, 0], out_sharding=P("a"))
    assert_sharded(got, "a")
    np.testing.assert_array_equal(got, Y[0, 0])
    assert_quantised(mx.quantize(got, out_sharding=P("b")), Y[0, 0], "e4m3")
    assert reduce_grouped(X, INDICES[:0], out_sharding=P("a")).shape == (0, 2, 64)
    assert mx.quantize(X[:0], out_sharding=P("a")).shape == (0, 64)
    got = combine(X[:0], INDICES, WEIGHTS, RESIDUAL, out_sharding=P("a"))
    np.testing.assert_array_equal(got, RESIDUAL)
    no_slots = functools.partial(combine, indices=INDICES[..., :0], out_sharding=P("a"))
    got = jax.grad(lambda x, w: no_slots(x, weights=w, residual=RESIDUAL).sum(), (0, 1))(
        X, WEIGHTS[..., :0]
    )
    np.testing.assert_array_equal(got[0], 0 * X)
    assert got[1].shape == (8, 2, 0)


CALLS = {
    "reduce_grouped": reduce_grouped,
    "quantize": mx.quantize,
    "dequantize": lambda x, **options: mx.dequantize(mx.quantize(x), **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_bad_out_sharding(call):
    x = np.ones((6, 32), F32)
    with pytest.raises(ValueError, match=r"out_sharding=.*use jax\.set_mesh"):
        call(x, out_sharding=P("a"))
    other = NamedSharding(make_mesh(shape=(2, 4)), P("a"))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        for value, error, message in [
            ("a", TypeError, "must be a PartitionSpec or a NamedSharding, got 'a'"),
            (P(None, None, "a"), ValueError, "has more axes than the result"),
            (P("c"), ValueError, r"only the mesh's explicit axes, \('a',\)"),
            (P("b"), ValueError, "only the mesh's explicit axes"),
            (P(P.UNCONSTRAINED), ValueError, "only the mesh's explicit axes"),
            (P("a", "a"), ValueError, "once each"),
            (P("a"), ValueError, r"axis 0 of the result, of shape \(6, 32\), into 4 parts"),
            (P(unreduced={"a"}), ValueError, "cannot have reduced or unreduced axes"),
            (other, ValueError, "but the call is on"),
        ]:
            with pytest.raises(error, match=f"out_sharding.*{message}"):
                call(x, out_sharding=value)
