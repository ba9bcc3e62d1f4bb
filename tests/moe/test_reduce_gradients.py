"""reduce_grouped's gradients, against differences of the float64 oracle."""

import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jax_topk import mx, reduce_grouped
from jax_topk._moe.reduce import reference, tuning
from tests.support.float_oracle import wide
from tests.support.inputs import BF16, F32, make_rows
from tests.support.oracle import assert_same_bits
from tests.support.reductions import GRADIENT_CASES, TYPES, Reduction, differentiable


def gradients(case, implementation, wrt, dy):
    return jax.jit(lambda wrt: jax.vjp(lambda wrt: case.run(implementation, **wrt), wrt)[1](dy)[0])(
        wrt
    )


def numerical_gradient(case, name, dy):
    """Every entry's central difference. Entries that reach separate results share one step."""
    base, step = wide(case.operands[name]), 1e-6

    def change(where, **only):
        nudge = np.zeros(base.shape)
        nudge[where] = step
        ahead, behind = (case.exact(**{name: base + sign * nudge}, **only) for sign in (1, -1))
        return wide(dy) * (ahead - behind) / (2 * step)

    if name in ("scale", "residual"):
        return change(...).sum() if name == "scale" else change(...)
    if name == "weights":
        return np.stack([change((..., slot)).sum(1) for slot in range(base.shape[1])], 1)
    gradient, reduction = np.zeros(base.shape), base.shape[-1] // case.width
    rows, indices = np.arange(case.rows), case.operands.get("indices")
    named = rows if indices is None else np.intersect1d(rows, indices)  # The others reach nothing.
    for row, column in itertools.product(named, range(reduction)):
        where = ..., row, slice(column, None, reduction)
        gradient[where] = change(where).sum(0) / (case.splits or 1)
    return gradient


def check(case, implementation, names=None):
    wrt = {name: value for name, value in differentiable(case).items() if name in (names or [name])}
    dy = make_rows("normal", case.exact().shape, TYPES[case.out], seed=1)
    for name, got in gradients(case, implementation, wrt, dy).items():
        want = numerical_gradient(case, name, dy)
        assert (got.dtype, got.shape) == (wrt[name].dtype, wrt[name].shape)
        info = ml_dtypes.finfo(got.dtype)
        slack = 2e-5 * (np.abs(want).max() + 1) * (10 if name == "scale" else 1)
        slack += float(info.smallest_subnormal)
        want = np.clip(want, float(info.min), float(info.max))
        np.testing.assert_allclose(wide(got), want, float(info.eps), slack, err_msg=name)


@pytest.mark.sweep
@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_every_pair_of_options(backend, case):
    check(case, backend.name)


@pytest.mark.parametrize("name", ["x", "weights", "scale", "residual"])
def test_one_gradient_alone(backend, name):
    check(Reduction(scale=0.5, residual="f32"), backend.name, [name])


@pytest.mark.sweep
@pytest.mark.parametrize("activation", [None, "gpt-oss", "bend"])
def test_rows_that_very_many_slots_name(backend, activation):
    tokens, width = (130, 20) if backend.is_interpreted else (1000, 530)
    case = Reduction(rows=6, width=width, tokens=tokens, slots=8, activation=activation, scale=0.5)
    check(case, backend.name)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case",
    [
        Reduction(rows=17000, width=7, scale=0.5),
        Reduction("bf16", 2, rows=17000, width=68, tokens=3, activation="swiglu"),
        Reduction(rows=70, width=2, tokens=130, slots=8),
        Reduction("bf16", 2, rows=9, width=8, tokens=2, slots=70, activation="swiglu", scale=0.5),
    ],
    ids=str,
)
def test_few_rows_in_use_and_narrow_rows(backend, case):
    check(case, backend.name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_few_repeated_rows_of_many_are_summed_before_they_are_rounded(backend, dtype):
    indices = np.array([[7, 7, -1], [99, 7, 100], [0, 7, 99]], "i4")
    weights = np.array([[2048, 1, 5], [2, 1, 5], [3, -2048, 4]], F32)

    def total(x):
        y = reduce_grouped(x, indices, weights, split_axis=0, implementation=backend.name)
        return y.sum(dtype=F32)

    want = np.zeros((2, 100, 3), dtype)
    want[:, 0], want[:, 7], want[:, 99] = 3, 2, 6
    assert_same_bits(jax.jit(jax.grad(total))(np.full(want.shape, np.nan, dtype)), want)


FEW_SLOTS = [
    Reduction(rows=3, width=256, tokens=2, slots=1),
    Reduction("bf16", rows=4, width=700, tokens=9, slots=5, scale=0.5),
    Reduction(splits=2, rows=30, width=256, tokens=6, activation="swiglu"),
]


@pytest.mark.sweep
@pytest.mark.parametrize("case", FEW_SLOTS, ids=str)
def test_searching_the_slots_and_inverting_them_agree(backend, case, monkeypatch):
    if backend.name == "xla":
        pytest.skip("only the kernels have two ways")
    check(case, backend.name)
    wrt, dy = differentiable(case), make_rows("normal", case.exact().shape, TYPES[case.out])
    searched = gradients(case, backend.name, wrt, dy)
    monkeypatch.setitem(tuning._TABLE, 90, tuning.Tuning(max_searched=0))
    jax.tree.map(assert_same_bits, gradients(case, backend.name, wrt, dy), searched)


FEWER_SLOTS_THAN_ROWS = [
    Reduction("bf16", rows=12, width=1024, tokens=6, slots=2),
    Reduction("f16", splits=2, rows=30, width=1999, tokens=7, slots=4, scale=0.5),
]


@pytest.mark.sweep
@pytest.mark.parametrize("case", FEWER_SLOTS_THAN_ROWS, ids=str)
def test_a_program_for_each_slot(backend, case, monkeypatch):
    monkeypatch.setitem(tuning._TABLE, 90, tuning.Tuning(max_searched=0))
    check(case, backend.name)


def test_long_groups_take_no_step_for_each_slot():
    def loss(weights, x, indices):
        return reduce_grouped(x, indices, weights, implementation="xla").sum()

    operands = np.ones((2, 9000), F32), np.ones((5, 3), F32), np.zeros((2, 9000), "i4")
    assert "stablehlo.while" not in jax.jit(jax.grad(loss)).lower(*operands).as_text()


def check_exact_sums(implementation, indices, rows, width, dtype=F32):
    rng = np.random.default_rng(0)
    x, dy = (rng.integers(-3, 4, (count, width)).astype(dtype) for count in (rows, len(indices)))
    weights = rng.integers(-3, 4, indices.shape).astype(F32)
    run = functools.partial(reduce_grouped, implementation=implementation)
    dx, dweights = jax.vjp(lambda x, w: run(x, indices, w), x, weights)[1](dy)
    names = indices[..., None] == np.arange(rows)
    np.testing.assert_array_equal(
        dx, np.einsum("tkm,tk,tn->mn", names, weights, wide(dy), optimize=True).astype(dtype)
    )
    np.testing.assert_array_equal(
        dweights, np.einsum("tkm,mn,tn->tk", names, wide(x), wide(dy), optimize=True)
    )


def test_a_hot_row_among_very_many(backend):
    indices = np.random.default_rng(0).choice([-1, 7, 7, 7, 19999, 20000], (130, 8))
    check_exact_sums(backend.name, indices, 20000, 3)


@pytest.mark.parametrize(("rows", "width"), [(12, 256), (12, 4), (400, 4)])
def test_rows_that_end_anywhere_in_a_chunk(backend, rows, width):
    ends = [64, 128 + 63, 256, 257, 384 + 1, 640, 704 - 1, 1024 + 7]
    indices = np.repeat(np.arange(len(ends)), np.diff([0, *ends]))
    check_exact_sums(
        backend.name, np.random.default_rng(0).permutation(indices)[:, None], rows, width
    )


@pytest.mark.slow
def test_a_hot_row_among_wide_ones_that_outnumber_the_slots(backend):
    indices = np.random.default_rng(0).choice([-1, 7, 7, 7, 0, 1029, 1030], (128, 8))
    check_exact_sums(backend.name, indices, 1030, 1024, BF16)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "tokens", "width"), [(3, 96, 512), (17, 99, 600), (2, 9999, 3)])
def test_the_default_for_a_few_crowded_rows(rows, tokens, width):
    indices = np.random.default_rng(0).integers(-1, rows + 1, (tokens, 8))
    check_exact_sums(None, indices, rows, width)


@pytest.mark.parametrize("platform", ["cpu", "cuda", None])
@pytest.mark.parametrize(("m", "count"), [(3, 500), (40, 500), (9000, 2000), (3, 0)])
def test_every_way_that_the_reference_sums_by_row(platform, m, count):
    rng = np.random.default_rng(0)
    rows, terms = rng.integers(0, m + 1, count, "i4"), rng.integers(-3, 4, (count, 2)).astype(F32)
    terms[rows == m], terms[:1] = np.nan, np.inf
    want = np.zeros((m + 1, 2), F32)
    np.add.at(want, rows, terms)
    got = jax.jit(reference._sum_by_row, static_argnums=(2, 3))(rows, terms, m, platform)
    np.testing.assert_array_equal(got, want[:m])


def test_gradients_repeat(backend):
    case = Reduction(rows=99, width=256, tokens=8 if backend.is_interpreted else 4096, slots=16)
    wrt, dy = differentiable(case), make_rows("normal", (case.tokens, 256))
    run = jax.jit(lambda wrt: gradients(case, backend.name, wrt, dy))
    first = run(wrt)
    for _ in range(5):
        jax.tree.map(assert_same_bits, run(wrt), first)


@pytest.mark.parametrize("activation", [None, "swiglu", "bend"])
def test_what_is_not_read_spoils_no_gradient(backend, activation):
    case = Reduction(rows=3, activation=activation, scale=0.5)
    x, indices = case.operands["x"].copy(), np.array([[0, -1], [7, 0], [3, -5]])
    x[1:] = np.nan
    weights = np.where(indices == 0, 1, np.nan).astype(F32)

    def run(x, weights, scale):
        return case.run(backend.name, x=x, indices=indices, weights=weights, scale=scale)

    dy = np.ones((3, 50), F32) * np.array([[1], [1], [np.nan]], F32)
    dx, dweights, dscale = jax.vjp(run, x, weights, F32.type(0.5))[1](dy)
    assert all(np.isfinite(gradient).all() for gradient in (dx, dweights, dscale))
    assert ((np.asarray(dx) != 0).any(1) == [True, False, False]).all()
    assert ((np.asarray(dweights) != 0) == (indices == 0)).all()


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, 0), (None, None, 0)], ids=str)
def test_vmap_of_grad(backend, in_axes):
    case = Reduction(rows=5, width=8, tokens=130 if in_axes[1] == 0 else 4, slots=8)
    given = [case.operands[name] for name in ("x", "indices", "weights")]
    pairs = [
        (array, array if axis is None else array[::-1])
        for array, axis in zip(given, in_axes, strict=True)
    ]

    def gradient(*operands, name=backend.name):
        return jax.grad(
            lambda *args: (reduce_grouped(*args, implementation=name) ** 2).sum(), (0, 2)
        )(*operands)

    stacked = [
        pair[0] if axis is None else np.stack(pair)
        for pair, axis in zip(pairs, in_axes, strict=True)
    ]
    got = jax.vmap(gradient, in_axes)(*stacked)
    for i in range(2):
        for part, want in zip(got, gradient(*(pair[i] for pair in pairs), name="xla"), strict=True):
            np.testing.assert_allclose(part[i], want, rtol=1e-4, atol=1e-4)


def test_scan_checkpoint_and_a_second_derivative(backend):
    def loss(x):
        square = jax.checkpoint(
            lambda x: reduce_grouped(x, np.array([[0, 0]]), implementation=backend.name) ** 2
        )
        return jax.lax.scan(lambda total, _: (total + square(x).sum(), None), 0.0, length=3)[0]

    x = jnp.array([[1.0, 2.0]])
    assert jax.grad(loss)(x).tolist() == [[24, 48]]
    assert jax.grad(lambda x: jax.grad(loss)(x).sum())(x).tolist() == [[24, 24]]


@pytest.mark.parametrize("empty", ["rows", "tokens", "slots"])
def test_empty_arrays(backend, empty):
    case = Reduction(**{empty: 0})
    got = gradients(case, backend.name, differentiable(case), np.ones((case.tokens, 50), F32))
    jax.tree.map(assert_same_bits, got, jax.tree.map(np.zeros_like, differentiable(case)))


@pytest.mark.parametrize("out", ["mx-e4m3", "flex-f16"])
def test_a_quantised_result_has_no_gradient(out):
    case = Reduction(out=out)
    with pytest.raises(TypeError, match="no gradient through a quantised result"):
        jax.grad(lambda x: case.run(None, x=x).data.astype(F32).sum())(case.operands["x"])


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its CPU compiler fuses across barriers")
def test_a_cpu_sums_the_splits_once():
    def step(x):
        y, pull_back = jax.vjp(functools.partial(reduce_grouped, split_axis=0), x)
        return y, pull_back(y)

    x = jax.device_put(np.ones((16, 99, 33), F32), jax.devices("cpu")[0])
    assert jax.jit(step).lower(x).compile().as_text().count(" add(") == 15


def test_a_quantised_input_has_no_gradient():
    with pytest.raises(TypeError, match="x is an MXArray"):
        jax.grad(lambda x: reduce_grouped(x).sum())(mx.quantize(jnp.ones((2, 32))))


@pytest.mark.parametrize("case", GRADIENT_CASES[:4], ids=str)
def test_forward_mode_is_the_transpose_of_reverse_mode(backend, case):
    wrt = jax.tree.map(lambda x: np.asarray(x, F32), differentiable(case))
    moved = jax.tree.map(lambda x: make_rows("normal", x.size, seed=3).reshape(x.shape), wrt)

    def run(wrt):
        return case.run(backend.name, **wrt).astype(F32)

    y, dy = jax.jvp(run, (wrt,), (moved,))
    pulled = jax.vjp(run, wrt)[1](jnp.sign(dy))[0]
    products = jax.tree.leaves(jax.tree.map(np.vdot, pulled, moved))
    np.testing.assert_allclose(y, run(wrt), rtol=2**-22)  # Beside the tangent, XLA fuses otherwise.
    assert_same_bits(jax.jit(lambda w: jax.jvp(run, (w,), (moved,))[0])(wrt), jax.jit(run)(wrt))
    np.testing.assert_allclose(np.abs(dy).sum(), sum(products), rtol=1e-2)
