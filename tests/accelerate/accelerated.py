"""What holds after accelerate(). test_accelerate.py runs this."""

import doctest
import functools
import importlib.util
import inspect
import re
import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._accelerate import ragged_dot
from jax_topk._accelerate.takeover import Call
from jax_topk._core import capability
from jax_topk._core import triton as runtime
from jax_topk._core.native import LIBRARIES
from tests.support import oracle
from tests.support.inputs import BF16, F32, NATIVE_TYPES, make_rows
from tests.support.oracle import assert_same_bits
from tests.support.triton_backends import skip_unless_it_multiplies

HAS_FLAX = importlib.util.find_spec("flax") is not None
ROWS = make_rows("few values", (8, 300))
SIZES = np.array([5, 0, 9, 7], np.int32)
PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
needs_compilers = pytest.mark.skipif(
    bool(runtime.why_missing() or LIBRARIES["cuda"].problem),
    reason=str(runtime.why_missing() or LIBRARIES["cuda"].problem),
)


def whole_numbers(*shape, dtype=F32, seed=0):
    """Their sums are exact in every type, and at every precision."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def everything(x, weights):
    return lax.top_k(x, 3), lax.approx_min_k(x, 3), lax.ragged_dot(x, weights, SIZES)


def exported(platforms, shape):
    rows, n = jax.export.symbolic_shape(shape, constraints=["n >= 3"])
    types = [jax.ShapeDtypeStruct(each, F32) for each in [(rows, n), (4, n, 8)]]
    return jax.export.export(jax.jit(everything), platforms=platforms)(*types)


def operations_in(text):
    return " ".join(re.findall(r"(?:stablehlo|chlo)\.\w+(?: @\S+)?", text))


EXPORTS = [([name], shape) for name in ("cpu", "cuda") for shape in ("24, 16", "rows, n")]


@pytest.fixture(scope="module", autouse=True)
def before():
    """What JAX gave by itself."""
    best = jax.jit(lambda x: lax.top_k(x, 3))
    found = types.SimpleNamespace(best=best, text=best.lower(ROWS).as_text(), result=best(ROWS))
    found.exports = [operations_in(exported(*each).mlir_module()) for each in EXPORTS]
    found.left = [text_for_cuda(*call) for call in CALLS_LEFT_TO_JAX]
    if HAS_FLAX:
        from tests.support.flax_model import training_step

        found.step, found.parameters = training_step()
        found.gradients = found.step(found.parameters)
    jax_topk.accelerate()
    return found


@pytest.fixture(params=PLATFORMS)
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def run_on_ours(function, *operands, target="jax_topk_top_k"):
    lowered = jax.jit(function).lower(*operands)
    assert re.search(f"custom_call @{target}", lowered.as_text())
    return lowered.compile()(*operands)


def text_for_hopper(monkeypatch, function, *operands):
    monkeypatch.setattr(capability, "visible", lambda: {90})
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def assert_selects(got, x, k, **options):
    for ours, want in zip(got, oracle.top_k(x, k, **options), strict=True):
        assert_same_bits(ours, want)


def test_what_was_compiled_is_compiled_again(before):
    assert "jax_topk" not in before.text
    assert "jax_topk_top_k" in before.best.lower(ROWS).as_text()
    jax.tree.map(assert_same_bits, before.best(ROWS), before.result)


def test_a_second_call_does_nothing():
    traces = []
    counted = jax.jit(lambda x: traces.append(x) or lax.top_k(x, 1))
    counted(ROWS)
    jax_topk.accelerate()
    counted(ROWS)
    assert len(traces) == 1


def test_the_docstring():
    names = {"jax": jax, "jnp": jnp, **vars(jax_topk)}
    (example,) = doctest.DocTestFinder().find(jax_topk.accelerate, globs=names)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_exports_stay_as_they_were(before):
    for each, operations in zip(EXPORTS, before.exports, strict=True):
        assert operations_in(exported(*each).mlir_module()) == operations


def test_an_export_for_several_platforms():
    saved = exported(["cpu", "cuda", "tpu"], "rows, n")
    assert "jax_topk" not in operations_in(saved.mlir_module())
    x = whole_numbers(24, 16)
    assert_selects(saved.call(x, whole_numbers(4, 16, 8))[0], x, 3)


OTHER_TYPES = [
    np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("bool", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int64", "uint64"),
        *("float64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"),
    )
]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", NATIVE_TYPES + OTHER_TYPES, ids=str)
def test_top_k_of_every_type(platform, dtype):
    x = make_rows("bits", (3, 2**18 if dtype.itemsize == 8 else 500), dtype)
    with jax.enable_x64(dtype.itemsize == 8):
        assert_selects(run_on_ours(lambda x: lax.top_k(x, 20), x), x, 20)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(platform, axis):
    x = ROWS.reshape(8, 20, 15)
    assert_selects(run_on_ours(lambda x: lax.top_k(x, 5, axis=axis), x), x, 5, axis=axis)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"), [((3, 9), 0, F32), ((0, 9), 2, F32), ((3, 9), 8, np.float64)]
)
def test_where_no_kernel_is_chosen(platform, shape, k, dtype):
    x = make_rows("normal", shape, dtype)
    with jax.enable_x64():
        assert_selects(lax.top_k(x, k), x, k)
        assert_selects(jax_topk.top_k(x, k), x, k)


def test_what_is_built_on_top_k(platform):
    order = run_on_ours(lambda x: jnp.argpartition(x, 7), ROWS)
    parted = np.take_along_axis(ROWS, np.asarray(order), -1)
    assert_same_bits(np.sort(parted[:, :8]), np.sort(ROWS)[:, :8])
    mapped = jax.vmap(lambda column: lax.top_k(column, 2), 1, 1)
    assert_selects(run_on_ours(mapped, ROWS), ROWS, 2, axis=0)
    gradient = run_on_ours(jax.grad(lambda x: lax.top_k(x, 4)[0].sum()), ROWS)
    np.testing.assert_array_equal(
        np.nonzero(gradient)[1], np.sort(oracle.top_k(ROWS, 4)[1]).ravel()
    )


@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("aggregates", [True, False])
def test_approximations_are_exact(platform, mode, axis, aggregates):
    x = np.moveaxis(make_rows("normal", (5, 4000), BF16), -1, axis)
    function = lax.approx_max_k if mode == "largest" else lax.approx_min_k
    got = run_on_ours(lambda x: function(x, 9, axis, 0.6, aggregate_to_topk=aggregates), x)
    assert (got[0].shape[axis] == 9) == aggregates
    assert_selects(got, x, got[0].shape[axis], axis=axis, mode=mode)


def test_work_for_the_host_is_left_to_jax(monkeypatch):
    has_function = "f" in inspect.signature(compute_on.compute_on).parameters
    on_host = (compute_on.compute_on if has_function else compute_on.compute_on2)(
        lambda x: tuple(lax.top_k(x, 3)),
        compute_type="device_host",
        out_memory_spaces=jax.memory.Space.Device,
    )
    assert "jax_topk" not in text_for_hopper(monkeypatch, on_host, ROWS)
    saved = jax.export.export(jax.jit(on_host), platforms=["cpu"])(ROWS)
    assert "jax_topk" not in operations_in(saved.mlir_module())


def mesh_of(kind, devices=4):
    return jax.make_mesh((devices,), ("a",), (kind,), devices=jax.devices("cpu")[:devices])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("select", [lax.top_k, lax.approx_max_k])
@pytest.mark.parametrize("is_manual", [False, True])
def test_a_sharded_batch_stays_where_it_is(kind, select, is_manual):
    def best(x):
        return select(x, 3)

    function = jax.shard_map(best, in_specs=P("a"), out_specs=P("a")) if is_manual else best
    with jax.set_mesh(mesh_of(kind)):
        x = jax.device_put(ROWS, P("a"))
        got = run_on_ours(function, x)
        assert "all-gather" not in jax.jit(function).lower(x).compile().as_text()
    assert_selects(got, ROWS, 3)
    assert all(part.sharding.is_equivalent_to(x.sharding, 2) for part in got)


# In einsum's notation, with the ragged axis first. g is the groups' axis.
FORMS = [
    "m mk gkn mn",
    "m mk gnk mn",
    "m km nkg mn",
    "m ma mc gac",
    "m am mc gac",
    "m bmk bgkn bmn",
    "m bdmk gnbdk bdmn",
    "m bma bcm gbac",
]
FORMS_LEFT_TO_JAX = ["m amk gkn amn", "m mkc gkcn mn", "m mka mkc gac", "m mak mkn man"]
LENGTHS = {"m": 24, "k": 16, "n": 8, "g": 4, "a": 8, "c": 16, "b": 2, "d": 3}


def ragged_call(form, types=(F32, F32), **options):
    """The function, its operands and the right answer."""
    ragged, left, right, result = form.split()
    shared = [axis for axis in left if axis in right]
    summed, batch = ([a for a in shared if (a in result) == is_kept] for is_kept in (False, True))
    numbers = lax.RaggedDotDimensionNumbers(
        [[[side.index(a) for a in axes] for side in (left, right)] for axes in (summed, batch)],
        [left.index(ragged)],
        [right.index("g")] if "g" in right else [],
    )
    x, y = (
        whole_numbers(*map(LENGTHS.get, side), dtype=dtype)
        for side, dtype in zip((left, right), types, strict=True)
    )
    own = [a for a in batch if a != ragged]
    count = np.prod([LENGTHS[a] for a in own], dtype=int)
    sizes = np.stack([np.roll(SIZES, i) for i in range(count)]).reshape(*map(LENGTHS.get, own), 4)
    places, ends = np.arange(LENGTHS[ragged]), sizes.cumsum(-1)[..., None]
    is_member = (places >= ends - sizes[..., None]) & (places < ends) | (ragged in batch)
    want = np.einsum(
        f"{left},{right},{''.join(own)}g{ragged}->{result}",
        x.real.astype(F32),
        y.real.astype(F32),
        is_member,
    ) / (4 if ragged in batch else 1)

    def function(x, y, sizes):
        return lax.ragged_dot_general(x, y, sizes, numbers, **options)

    return function, (x, y, sizes), want


def replacement_of(function, operands):
    """Of its ragged dot, which this can run on any device."""
    equation = jax.make_jaxpr(function)(*operands).eqns[-1]
    types = ([x.aval for x in each] for each in (equation.invars, equation.outvars))
    return ragged_dot.for_ragged_dot(Call(*types, equation.params, "cuda", 1))


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_are_served(form):
    function, operands, want = ragged_call(form)
    np.testing.assert_array_equal(jax.jit(replacement_of(function, operands))(*operands)[0], want)


def test_a_batch_may_share_its_sizes():
    function, (x, y, _), _ = ragged_call("m bmk bgkn bmn")
    got = jax.jit(replacement_of(function, (x, y, SIZES)))(x, y, SIZES)[0]
    np.testing.assert_array_equal(got, function(x, y, SIZES))


CALLS = [
    *((form, (BF16, BF16), {}, True) for form in FORMS),
    *((form, (BF16, BF16), {}, False) for form in FORMS_LEFT_TO_JAX),
    (FORMS[0], (F32, F32), {"precision": "highest"}, True),
    (FORMS[0], (F32, BF16), {}, True),
    (FORMS[0], (np.float16, np.float16), {"preferred_element_type": F32}, True),
    (FORMS[0], (F32, F32), {"precision": "BF16_BF16_F32"}, False),
]


# These are not run on a GPU: without autotuning, XLA's own int8 product is wrong (jax 0.11.2).
CALLS_LEFT_TO_JAX = [
    *(call[:3] for call in CALLS if not call[3]),
    (FORMS[0], (np.int8, np.int8), {"preferred_element_type": np.int32}),
    (FORMS[0], (np.complex64, np.complex64), {}),
]


def text_for_cuda(form, types, options):
    function, operands, _ = ragged_call(form, types, **options)
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def test_the_other_ragged_dots_are_the_programs_that_they_were(before):
    assert [text_for_cuda(*call) for call in CALLS_LEFT_TO_JAX] == before.left


@pytest.mark.sweep
@needs_compilers
@pytest.mark.parametrize(("form", "types", "options", "is_served"), CALLS, ids=str)
def test_which_ragged_dots_are_taken_over(monkeypatch, form, types, options, is_served):
    function, operands, _ = ragged_call(form, types, **options)
    operations = operations_in(text_for_hopper(monkeypatch, function, *operands))
    assert ("triton" in operations, "dot" in operations) == (is_served, not is_served)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "types", "options", "_"), CALLS, ids=str)
def test_ragged_dots_on_a_gpu(form, types, options, _):
    function, operands, want = ragged_call(form, types, **options)
    got = jax.jit(function)(*operands)
    assert got.dtype == jax.eval_shape(function, *operands).dtype
    np.testing.assert_array_equal(np.asarray(got).astype(F32), want)


def with_gradients(x, weights, sizes):
    multiply = jax.vmap(lax.ragged_dot) if x.ndim == 3 else lax.ragged_dot
    y, pull_back = jax.vjp(lambda *both: multiply(*both, sizes), x, weights)
    return y, pull_back(jnp.ones_like(y))


@needs_compilers
def test_both_gradients_are_taken_over_and_no_matrix_is_copied(monkeypatch):
    shapes = (4096, 1024), (4, 1024, 2048)
    operands = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    operations = operations_in(text_for_hopper(monkeypatch, with_gradients, *operands, SIZES))
    assert operations.count("@jax_topk_grouped_") == 3
    assert "transpose" not in operations


@needs_compilers
def test_the_gradients_of_a_small_batch_compile_in_triton(monkeypatch):
    operands = whole_numbers(2, 40, 16), whole_numbers(2, 4, 16, 24), np.stack([SIZES] * 2)
    assert (
        operations_in(text_for_hopper(monkeypatch, with_gradients, *operands)).count("triton") == 3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [16, 2**19])
def test_gradients_of_a_batch_on_a_gpu(depth):
    skip_unless_it_multiplies(None)
    x, weights = whole_numbers(2, 24, depth, dtype=BF16), whole_numbers(2, 4, depth, 8, dtype=BF16)
    x[..., 16:] = 0
    operands = x, weights, np.stack([SIZES, SIZES[::-1]])
    got = run_on_ours(with_gradients, *operands, target=r"\S*(triton|jax_topk_grouped)")
    want = jax.jit(with_gradients)(*jax.device_put(operands, jax.devices("cpu")[0]))
    jax.tree.map(np.testing.assert_array_equal, got, want)


@needs_compilers
@pytest.mark.parametrize(("devices", "is_served"), [(2, True), (4, False)])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_ragged_dot_over_devices(monkeypatch, kind, devices, is_served):
    mesh, options = mesh_of(kind, devices), {}
    if kind == AxisType.Explicit:
        options["out_sharding"] = NamedSharding(mesh, P("a"))
    function, (x, *others), want = ragged_call(FORMS[0], (BF16, BF16), **options)
    with jax.set_mesh(mesh):
        operands = jax.device_put(x, P("a")), *others
        assert ("triton" in text_for_hopper(monkeypatch, function, *operands)) == is_served
        got = jax.jit(replacement_of(function, operands))(*operands)[0]
        assert jax.typeof(got).sharding.spec == P("a" if options else None, None)
    np.testing.assert_array_equal(np.asarray(got).astype(F32), want)


@pytest.mark.skipif(not HAS_FLAX, reason="flax is not installed")
def test_a_flax_model(before, platform):
    parameters = jax.device_put(before.parameters, jax.devices(platform)[0])
    text = before.step.lower(parameters).as_text()
    assert "jax_topk_top_k" in text
    if platform == "gpu" and capability.compute_capability() >= 80:
        assert "triton" in text
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(close, before.step(parameters), before.gradients)
