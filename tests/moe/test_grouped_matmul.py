import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk import Fused, grouped_matmul, mx
from jax_topk._moe.matmul import reference
from tests.support.expert_cases import MATMULS, Matmul, wide
from tests.support.expert_oracle import assert_close
from tests.support.inputs import BF16
from tests.support.oracle import assert_same_bits


def with_gradients(rows, weights, sizes, dy=None, **options):
    y, pull_back = jax.vjp(lambda *both: grouped_matmul(*both, sizes, **options), rows, weights)
    return y, *pull_back(jnp.ones_like(y) if dy is None else dy)


@pytest.mark.sweep
@pytest.mark.parametrize("case", MATMULS, ids=str)
def test_results_and_gradients(expert_backend, case):
    case.check(expert_backend)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("width", [1, 8])
class TestFaultsOfOtherLibraries:
    """Each entry is spread over a diagonal, so that a width of 8 reaches every kernel."""

    def run(self, backend, width, dtype, rows, weights, sizes):
        rows = np.outer(rows, np.ones(width)).astype(dtype)
        weights = np.multiply.outer(weights, np.eye(width)).astype(dtype)
        found = with_gradients(rows, weights, sizes, implementation=backend.name)
        return [np.asarray(x).reshape(len(x), -1)[:, 0].tolist() for x in found]

    def test_an_empty_groups_gradient_is_zero(self, expert_backend, width, dtype):
        found = self.run(expert_backend, width, dtype, [1, 2], [5, 6, 7], [1, 0, 1])
        assert found[2] == [1, 0, 2]

    def test_spare_rows_are_zero_and_unread(self, expert_backend, width, dtype):
        found = self.run(expert_backend, width, dtype, [1, 2, np.nan], [3, 4], [1, 1])
        assert found == [[3, 8, 0], [3, 4, 0], [1, 2]]


def test_a_long_groups_gradient_is_rounded_once(expert_backend):
    dtype = BF16
    rows, dy = np.random.default_rng(0).random((2, 8192, 16)).astype(dtype)
    weights = np.ones((1, 16, 16), dtype)
    got = with_gradients(rows, weights, [8192], dy, implementation=expert_backend.name)[2][0]
    half_a_step = float(jnp.finfo(dtype).eps) / 2
    np.testing.assert_allclose(wide(got), wide(rows).T @ wide(dy), rtol=half_a_step + 2e-5)


@settings(max_examples=15)
@given(
    sizes=st.lists(
        st.integers(-3, 30) | st.sampled_from([-(2**31), 2**30, 2**31 - 1]),
        min_size=35,
        max_size=35,
    ),
    empty=st.integers(0, 35),
)
def test_any_sizes(expert_backend, sizes, empty):
    sizes = np.array([0] * empty + sizes[empty:], np.int32)
    rows, weights = np.arange(80, dtype="f2")[:, None].repeat(8, 1), np.ones((35, 8, 8), "f2")
    weights *= np.arange(1, 36, dtype="f2")[:, None, None] / 8
    owners = np.repeat(np.arange(36), [*np.clip(sizes, 0, 80), 80])[:80]
    y, _, dweights = with_gradients(rows / 8, weights, sizes, implementation=expert_backend.name)
    assert_same_bits(y[:, 3], (np.arange(80) / 8 * ((owners + 1) % 36)).astype("f2"))
    assert_same_bits(
        dweights[:, 1, 2], np.bincount(owners, np.arange(80) / 8, 36)[:35].astype("f2")
    )


def test_more_groups_than_a_program_searches(expert_backend):
    sizes = np.zeros(513, np.int32)
    sizes[[0, 7, 300, 512]] = 3, -1, 20, 2
    rows, weights = np.ones((27, 8), "f2"), np.arange(513, dtype="f2").repeat(64).reshape(-1, 8, 8)
    y, _, dweights = with_gradients(rows, weights, sizes, implementation=expert_backend.name)
    assert y[:, 0].tolist() == [0] * 3 + [2400] * 20 + [4096] * 2 + [0] * 2
    assert dweights[:, 0, 0].tolist() == sizes.clip(0).tolist()


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.uint64])
def test_sizes_that_would_wrap_round(dtype):
    sizes = np.array([1, np.iinfo(dtype).max // 2 + 1], dtype)
    assert grouped_matmul(jnp.ones((3, 1)), jnp.array([[[1.0]], [[2.0]]]), sizes).sum() == 5


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (5, 0, 8, 8), (5, 3, 0, 8), (5, 3, 8, 0)], ids=str)
def test_empty_arrays(expert_backend, shape):
    m, groups, depth, width = shape
    rows, weights = np.ones((m, depth), "f2"), np.ones((groups, depth, width), "f2")
    options = {"bias": np.ones((groups, width)), "implementation": expert_backend.name}
    y, drows, dweights = with_gradients(rows, weights, np.ones(groups, int), **options)
    np.testing.assert_array_equal(y, np.outer(np.arange(m) < groups, np.ones(width)))
    assert_same_bits(drows, np.zeros_like(rows))
    assert_same_bits(dweights, np.zeros_like(weights))


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_rows_bits_do_not_depend_on_the_batch(expert_backend, activation):
    if expert_backend.name == "xla" or expert_backend.is_interpreted:
        pytest.skip("only the kernels promise it")
    for kind in ("bf16", "f32"):
        case = Matmul(kind, sizes=(700, 300), depth=520, width=264, activation=activation)
        run = functools.partial(case.run, expert_backend.name, precision=None)
        few = run(rows=case.operands["rows"][699:702], group_sizes=np.array([1, 2]))
        assert_same_bits(few, np.asarray(run())[699:702])


@pytest.mark.slow
@pytest.mark.parametrize(
    "mapped",
    [("rows",), ("weights",), ("group_sizes",), ("bias",), ("rows", "group_sizes")],
    ids=str,
)
def test_vmap(expert_backend, mapped):
    case, rng = Matmul("f16", bias="f16", spare=0, sizes=(5, 9, 19, 1)), np.random.default_rng(0)
    stacks = {
        name: np.stack([rng.permutation(case.operands[name]) for _ in range(3)], -1)
        for name in mapped
    }
    shared = {name: case.operands[name] for name in case.exact[1] if name not in mapped}

    def run(shared, own, implementation=expert_backend.name):
        return case.run(implementation, **shared, **own)

    def with_gradient(function):
        y, pull_back = jax.vjp(function, shared)
        return y, pull_back(y)

    got = with_gradient(lambda shared: jax.vmap(run, (None, -1))(shared, stacks))
    parts = [jax.tree.map(lambda x, i=i: x[..., i], stacks) for i in range(3)]
    want = with_gradient(lambda shared: jnp.stack([run(shared, own, "xla") for own in parts]))
    for ours, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(ours, wide(right), 2e-3)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(expert_backend):
    case = Matmul(activation="swiglu", bias="f32", sizes=(5, 4), spare=0, depth=6, width=3)
    rows, weights, bias = (case.operands[name] for name in ("rows", "weights", "bias"))
    owners = np.repeat([0, 1], case.sizes)

    def ours(rows):
        return (case.run(expert_backend.name, rows=rows, weights=weights * rows[0, 0]) ** 2).sum()

    def dense(rows):
        matrices = weights[owners] * rows[0, 0]
        sums = jnp.einsum("mk,mkn->mn", rows, matrices, precision="highest") + bias[owners]
        return ((jax.nn.silu(sums[:, ::2]) * sums[:, 1::2]) ** 2).sum()

    for derive in (
        jax.jacfwd,
        lambda f: jax.grad(lambda x: (jax.grad(f)(x) * x).sum()),
        lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))[1],
        lambda f: jax.grad(jax.checkpoint(f)),
    ):
        assert_close(jax.jit(derive(ours))(rows), wide(derive(dense)(rows)), 1e-5)


def test_other_result_types():
    rows, weights = jnp.array([[1.0], [500.0]]), jnp.ones((1, 1, 1))
    y = grouped_matmul(rows, weights, [2], out_type=jnp.float8_e4m3fn)
    assert (y.dtype, y.ravel().tolist()) == (jnp.float8_e4m3fn, [1, 448])


def precisions_in(function):
    text = jax.jit(function).lower(jnp.ones((4, 4)), jnp.ones((2, 4, 4))).as_text()
    return {word for word in ("HIGHEST", "DEFAULT", "bf16") if word in text}


def test_precision_means_what_it_does_for_dot():
    def both(**options):
        return lambda rows, weights: with_gradients(rows, weights, [1, 2], **options)

    assert precisions_in(both()) == {"DEFAULT"}
    assert precisions_in(both(precision=("default", "highest"))) == {"HIGHEST"}
    assert "bf16" in precisions_in(both(precision="BF16_BF16_F32"))
    with jax.default_matmul_precision("float32"):
        assert precisions_in(both()) == {"HIGHEST"}
        assert precisions_in(both(precision="default")) == {"DEFAULT"}


def multiplications(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += depth * equation.outvars[0].aval.size
        inner = sum(map(multiplications, jax.extend.core.jaxprs_in_params(equation.params)))
        total += equation.params.get("length", 1) * inner
    return total


@pytest.mark.parametrize("groups", [1, 16, 256])
def test_the_references_cost_follows_the_rows(groups):
    m, depth, width = 16384, 64, 32
    rows, dy = jax.ShapeDtypeStruct((m, depth), "f4"), jax.ShapeDtypeStruct((m, width), "f4")
    weights, sizes = jax.ShapeDtypeStruct((groups, depth, width), "f4"), np.zeros(groups, "i4")
    options = reference.Options(np.dtype("f4"), None, "xla")
    for function, factors in (
        (reference.product, reference.Factors((rows,), (weights,), sizes)),
        (reference.outer, reference.OuterFactors(rows, dy, sizes)),
    ):
        program = jax.make_jaxpr(function, static_argnums=1)(factors, options)
        assert 1 <= multiplications(program.jaxpr) / (m * depth * width) <= 2.1
    both = jax.jit(functools.partial(with_gradients, implementation="xla"))
    memory = both.lower(rows, weights, sizes, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 4 * (m * depth + weights.size)


@pytest.mark.sweep
@pytest.mark.parametrize("case", MATMULS[:4] + MATMULS[7:8], ids=str)
def test_the_path_of_a_tpu(case, monkeypatch):
    both = jax.jit(lambda: case.with_gradients(functools.partial(case.run, None)))
    assert "ragged_dot" in both.trace().lower(lowering_platforms=("tpu",)).as_text()

    # Elsewhere ragged_dot is a masked product, which lets NaN through from where it is not used.
    operands = {
        n: jax.tree.map(lambda x: np.where(x != x, x.dtype.type(1), x), x)
        for n, x in case.operands.items()
    }
    monkeypatch.setattr(reference, "product", reference.ragged_product)
    monkeypatch.setattr(reference, "outer", reference.ragged_outer)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        case.check_all(*case.with_gradients(functools.partial(case.run, "xla"), operands))
    jax.clear_caches()


def test_vmap_on_a_tpu():
    mapped = jax.jit(jax.vmap(lambda rows: with_gradients(rows, WEIGHTS, [1, 2])))
    assert (
        "dot_general"
        in mapped.trace(np.stack([ROWS] * 3)).lower(lowering_platforms=("tpu",)).as_text()
    )


ROWS, WEIGHTS = np.ones((4, 32), "f4"), np.ones((2, 32, 6), "f4")
QUANTISED = mx.MXArray(np.ones((2, 6, 32), jnp.float8_e4m3fn), np.full((2, 6, 1), 127, "u1"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": ROWS[None]}, ValueError, r"rows must be \[M, K\], got shape \(1, 4, 32\)"),
        ({"rows": ROWS.astype(int)}, TypeError, "rows must hold floats"),
        ({"rows": ROWS.astype(jnp.float8_e5m2)}, TypeError, "rows must be bfloat16, float16 or"),
        ({"weights": WEIGHTS[0]}, ValueError, r"weights must be \[E, 32, N\]"),
        ({"transposed": True}, ValueError, r"weights must be \[E, N, 32\] with transposed=True"),
        ({"transposed": 1}, TypeError, "transposed must be True or False"),
        ({"weights": QUANTISED}, ValueError, "weights is an MXArray.*needs transposed=True"),
        ({"group_sizes": [1]}, ValueError, "group_sizes must have one entry for each of the 2"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "group_sizes must hold integers"),
        ({"bias": np.ones(6)}, ValueError, r"bias must be shaped like \[E, N\], \(2, 6\)"),
        ({"activation": jnp.tanh}, TypeError, "activation must be a Fused"),
        ({"activation": Fused(jnp.tanh, reduction=4)}, ValueError, "the 6 columns of weights"),
        ({"out_type": jnp.int32}, TypeError, "out_type must be a signed float dtype"),
        ({"precision": "best"}, ValueError, "precision must be one that jnp.dot takes"),
        ({"implementation": "cpu"}, ValueError, "implementation must be one of"),
        ({"implementation": "cuda"}, ValueError, "implementation='cuda' cannot run"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        grouped_matmul(**{"rows": ROWS, "weights": WEIGHTS, "group_sizes": [1, 2], **arguments})


def test_quantised_weights_have_no_gradient():
    with pytest.raises(TypeError, match="weights is an MXArray, which has no gradient"):
        jax.grad(lambda w: grouped_matmul(ROWS, w, [1, 2], transposed=True).sum())(QUANTISED)
