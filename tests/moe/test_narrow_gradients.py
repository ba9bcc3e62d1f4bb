"""The gradients of a plain sum of narrow rows, which a GPU's default makes in fixed point."""

import functools
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk import reduce_grouped
from jax_topk._core import triton as runtime
from jax_topk._core.native import LIBRARIES
from jax_topk._moe.reduce import tuning
from tests.support import emulated_operations, emulator
from tests.support.implementations import on_gpu
from tests.support.inputs import BF16, F32, NATIVE_TYPES
from tests.support.oracle import assert_same_bits

MISSING = runtime.why_missing() or LIBRARIES["cuda"].problem
FLOATS = NATIVE_TYPES[:3]
CRAMPED = emulator.Device(1, 25 << 10, 1, 90)  # Its owners take several rounds.


def through_jax(*operands, implementation=None):
    """As `emulated_operations.reduce_gradients`."""

    def pull_back(x, indices, weights, dy):
        run = functools.partial(reduce_grouped, out_type=dy.dtype, implementation=implementation)
        return jax.vjp(lambda x, weights: run(x, indices, weights), x, weights)[1](dy)

    axes = [None if a is None or len(a) == 1 else 0 for a in operands]
    own = [a if a is None or len(a) > 1 else a[0] for a in operands]
    size = max(len(a) for a in operands if a is not None)
    platform = "cpu" if implementation else "gpu"
    placed = jax.device_put(own, jax.devices(platform)[0])
    return jax.tree.map(np.asarray, jax.jit(jax.vmap(pull_back, axes, axis_size=size))(*placed))


def emulated(device, name, *marks):
    run = functools.partial(emulated_operations.reduce_gradients, device=device)
    return pytest.param(run, id=f"emulated-{name}", marks=marks)


KERNELS = [
    emulated(CRAMPED, "cramped"),
    emulated(emulator.T4, "t4", pytest.mark.slow),
    on_gpu(through_jax, "gpu"),
]
kernels = pytest.mark.parametrize("run", KERNELS)
everywhere = pytest.mark.parametrize(
    "run", [pytest.param(functools.partial(through_jax, implementation="xla"), id="xla"), *KERNELS]
)


def oracle(x, indices, weights, dy):
    """Of one entry of the stack, in float64."""
    tokens, slots = np.nonzero((indices >= 0) & (indices < len(x)))
    rows, upstream = indices[tokens, slots], dy[tokens].astype(float)
    factors = 1 if weights is None else weights[tokens, slots, None].astype(float)
    dx, dweights = np.zeros(x.shape), np.zeros(indices.shape)
    np.add.at(dx, rows, factors * upstream)
    dweights[tokens, slots] = (x[rows].astype(float) * upstream).sum(1)
    return dx, dweights


def small_integers(rows, columns, tokens, choices, named=None, types=(F32,) * 3, stacks=(1,) * 4):
    """Their sums are exact in float32. Some slots are empty."""
    rng = np.random.default_rng(tokens)
    shapes = (rows, columns), (tokens, choices), (tokens, choices), (tokens, columns)
    x, _, weights, dy = (
        rng.integers(-7, 8, (stack, *shape)) for stack, shape in zip(stacks, shapes, strict=True)
    )
    indices = rng.integers(0, named or rows, (stacks[1], tokens, choices), np.int32)
    wild = rng.choice(np.array([-1, rows, -(2**31), 2**31 - 1], np.int32), indices.shape)
    indices = np.where(rng.random(indices.shape) < 0.1, wild, indices)
    weights = None if types[1] is None else weights.astype(types[1])
    return x.astype(types[0]), indices, weights, dy.astype(types[2])


def check(run, operands):
    got = run(*operands)
    for entry in range(len(got[0])):
        own = [a if a is None else a[entry % len(a)] for a in operands]
        for result, like, want in zip(got, own[::2], oracle(*own), strict=True):
            assert (result is None) == (like is None)
            if like is not None:
                assert result.dtype == like.dtype
                np.testing.assert_array_equal(
                    result[entry].astype(F32), want.astype(like.dtype).astype(F32)
                )


@everywhere
@settings(max_examples=20)
@given(
    rows=st.sampled_from([1, 2, 33, 700, 4099]),
    columns=st.sampled_from([1, 2, 3, 7, 8, 9, 67]),
    tokens=st.sampled_from([1, 5, 170, 513]),
    choices=st.sampled_from([1, 3]),
    is_crowded=st.booleans(),
    types=st.tuples(*(st.sampled_from(s) for s in (FLOATS, [*FLOATS, None], FLOATS))),
)
def test_exact_sums_are_rounded_once(run, rows, columns, tokens, choices, is_crowded, types):
    check(run, small_integers(rows, columns, tokens, choices, 1 if is_crowded else None, types))


@everywhere
@pytest.mark.parametrize(
    "shape",
    [(9000, 2, 2500, 4), (300_001, 1, 40, 3), (5, 3, 4, 2500), (50, 130, 9, 2)],
    ids=["many slots", "few rows in use", "crowded rows", "wide rows"],
)
def test_larger_sums(run, shape):
    check(run, small_integers(*shape, types=(BF16, F32, BF16)))


@pytest.mark.parametrize("run", KERNELS[2:])
@pytest.mark.parametrize(
    "shape", [(9000, 2, 2**17 + 1, 8), (3_000_000, 5, 900_001, 3), (2**22, 1, 2**20, 4)], ids=str
)
def test_millions_of_slots(run, shape):
    check(run, small_integers(*shape))


@everywhere
@pytest.mark.parametrize(
    "stacks", [(3, 3, 3, 3), (3, 1, 1, 1), (1, 3, 1, 1), (1, 1, 3, 3)], ids=str
)
def test_a_stack_may_share_any_operand(run, stacks):
    check(run, small_integers(37, 3, 301, 2, types=(BF16, BF16, F32), stacks=stacks))


@everywhere
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_infinities_and_nans_reach_only_their_own_entries(run, dtype):
    inf, nan = np.inf, np.nan
    dy = np.array([[inf, -inf, inf, nan, 1], [inf, 2, -inf, inf, 3], [nan] * 5, [4] * 5], dtype)
    indices, x = np.array([[0], [0], [-1], [2]], np.int32), np.ones((3, 5), dtype)
    x[1] = nan
    with np.errstate(invalid="ignore"):
        check(run, [a[None] for a in (x, indices, np.array([[1], [1], [nan], [1]], F32), dy)])


def of_many_magnitudes(rows, tokens):
    """Each row's weights and each column of dy have their own, and their products are exact."""
    rng = np.random.default_rng(0)
    indices = rng.integers(0, rows, (tokens, 2), np.int32)
    weights = np.ldexp(F32.type(1), rng.integers(-50, 50, rows)[indices])
    dy = np.ldexp(rng.standard_normal((tokens, 5), F32), rng.integers(-9, 9, (tokens, 5)))
    return np.zeros((rows, 5), F32), indices, weights, np.ldexp(dy, np.arange(-50, 51, 25))


@kernels
@pytest.mark.parametrize(("rows", "tokens"), [(900, 1000), (3, 3000)])
def test_each_entry_is_summed_to_forty_bits_of_its_own_terms(run, rows, tokens):
    x, indices, weights, dy = operands = of_many_magnitudes(rows, tokens)
    got, want = run(*(a[None] for a in operands))[0][0], oracle(*operands)[0]
    sizes = oracle(x, indices, weights, abs(dy))[0]
    terms = np.bincount(indices.ravel(), minlength=rows)[:, None]
    assert (abs(got - want) <= 2**-24 * abs(want) + 2**-40 * terms * sizes).all()


@kernels
def test_the_order_of_the_tokens_does_not_matter(run):
    x, *per_token = (a[None] for a in of_many_magnitudes(40, 1500))
    dx, dweights = run(x + 1, *per_token)
    turned = run(x + 1, *(a[:, ::-1] for a in per_token))
    jax.tree.map(assert_same_bits, tuple(turned), (dx, dweights[:, ::-1]))


@kernels
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_lone_term_of_any_size_is_rounded_as_numpy_rounds_it(run, dtype):
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    terms = rng.integers(0, 2**32, 4000, np.uint32)
    terms[::2] &= ~np.uint32(2 ** max(22 - info.nmant, 0) - 1)  # Half of these are ties.
    edges = [info.max, info.smallest_subnormal, 65519.9, 65520, np.finfo(F32).max, 1e-45, 2**-25]
    terms = np.append(terms.view(F32), np.array(edges, F32))[None, :, None]
    indices = np.arange(terms.size, dtype=np.int32).reshape(terms.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        check(run, (np.zeros(terms.shape, dtype), indices, None, terms))


@pytest.mark.gpu
def test_a_weights_gradient_is_the_same_where_the_slots_are_sorted(monkeypatch):
    x, indices, weights, dy = operands = small_integers(50, 37, 300, 4)
    rough = x * F32.type(0.1), indices, weights, dy * F32.type(0.7)
    unsorted = through_jax(*rough)[1]
    monkeypatch.setitem(tuning._TABLE, 90, tuning.Tuning(max_unsorted_slots_per_row=0))
    assert_same_bits(through_jax(*rough)[1], unsorted)
    check(through_jax, operands)


@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
@pytest.mark.parametrize(
    ("rows", "columns", "tokens", "options", "calls"),
    [
        (99, 8, 99, {}, ["reduce_gradients"]),
        (3, 64, 99999, {}, ["group_slots", "reduce_gradients"]),
        (2, 8, 9999, {}, ["reduce_gradients"]),  # XLA compares the rows with every slot.
        (3, 512, 99, {}, []),
        (9999, 200, 9999, {}, ["group_slots", "reduce_gradients"]),
        (2**20, 2, 2**21, {}, ["reduce_gradients"]),
        (999, 512, 999, {}, ["group_slots"]),
        (99, 8, 99, {"scale": 2.0}, ["group_slots"]),
        (99, 8, 99, {"implementation": "triton"}, ["group_slots"]),
    ],
    ids=str,
)
def test_what_the_kernel_takes(lower_for, rows, columns, tokens, options, calls):
    def loss(x, weights):
        return reduce_grouped(x, np.zeros((tokens, 2), "i4"), weights, **options).sum()

    operands = np.ones((rows, columns), F32), np.ones((tokens, 2), F32)
    text = lower_for(90, jax.grad(loss, (0, 1)), *operands).as_text()
    assert sorted(re.findall(r"custom_call @jax_topk_(\w+)", text)) == calls


@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
@pytest.mark.parametrize(("stack", "tokens"), [(1, 4), (2**14, 4), (1, 2**24)])
def test_a_weights_gradient_takes_the_kernel_at_any_batch_size(lower_for, stack, tokens):
    def loss(weights, indices, x):
        return reduce_grouped(x, indices, weights).sum()

    types = [jax.ShapeDtypeStruct((stack, tokens, 2), dtype) for dtype in ("f4", "i4")]
    types.append(jax.ShapeDtypeStruct((2**16, 500), "f4"))
    program = lower_for(90, jax.vmap(jax.grad(loss), (0, 0, None)), *types)
    assert "custom_call @jax_topk_reduce_gradients" in program.as_text()
