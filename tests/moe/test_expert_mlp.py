import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_topk import Fused, expert_mlp, mx, swiglu_interleaved
from tests.support.expert_cases import LAYERS, Layer, wide
from tests.support.expert_oracle import assert_close
from tests.support.oracle import assert_same_bits

PER_TOKEN = ("x", "experts", "weights")


@pytest.mark.sweep
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_results_and_gradients(expert_backend, case):
    case.check(expert_backend)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    tokens=st.integers(1, 40),
    k=st.integers(1, 5),
    experts=st.integers(2, 9),
    is_pair=st.booleans(),
    transposed=st.booleans(),
    capacity=st.none() | st.integers(0, 99),
)
def test_any_layer(tokens, k, experts, is_pair, transposed, capacity):
    case = Layer(
        "f32", None, tokens, k, experts, 8, 5, is_pair, transposed, "f32", capacity=capacity
    )
    case.check_all(*case.with_gradients(functools.partial(case.run, None)))


def test_a_pair_is_its_interleaving_and_training_changes_no_bit(expert_backend):
    if expert_backend.name == "xla":
        pytest.skip("XLA orders its sums by the shapes")
    pair, one = (Layer("f16", bias="f32", is_pair=is_pair, width=72) for is_pair in (True, False))
    y = np.asarray(one.run(expert_backend.name))
    assert_same_bits(pair.run(expert_backend.name), y)
    assert_same_bits(one.with_gradients(functools.partial(one.run, expert_backend.name))[0], y)


@pytest.mark.parametrize("matrices", [None, "e2m1"])
def test_a_tokens_bits_do_not_depend_on_the_batch(expert_backend, matrices):
    if expert_backend.name == "xla" or expert_backend.is_interpreted:
        pytest.skip("only the kernels promise it")
    case = Layer("bf16", matrices, 900, width=192, hidden=2048, transposed=True)
    few = case.run(expert_backend.name, **{name: case.operands[name][7:9] for name in PER_TOKEN})
    assert_same_bits(few, np.asarray(case.run(expert_backend.name))[7:9])


def test_a_lone_empty_slot_gives_every_gradient_zero(expert_backend):
    own = Layer(tokens=1, k=1, experts=2, bias="f32").operands
    floats = {name: own[name] for name in ("weights", "up", "down", "up_bias", "down_bias")}
    floats["x"] = np.full_like(own["x"], np.nan)
    layer = functools.partial(
        expert_mlp,
        experts=np.array([[-1]]),
        activation=swiglu_interleaved(),
        implementation=expert_backend.name,
    )
    y, pull_back = jax.vjp(lambda floats: layer(**floats), floats)
    assert not any(np.any(x) for x in jax.tree.leaves((y, pull_back(floats["x"]))))


def test_leading_axes_are_pooled():
    case = Layer(capacity=30)
    folded = {name: case.operands[name].reshape(2, 3, 4, -1) for name in PER_TOKEN}
    assert_close(case.run(None, **folded), case.exact[0].reshape(2, 3, 4, -1), 1e-5)
    alone = case.run(None, **{name: case.operands[name][0] for name in PER_TOKEN})
    assert_close(alone, case.exact[0][0], 1e-5)


@pytest.mark.parametrize("empty", ["tokens", "k", "count", "width", "hidden"])
def test_empty_arrays(expert_backend, empty):
    sizes = {"tokens": 3, "k": 2, "count": 4, "width": 8, "hidden": 8} | {empty: 0}
    tokens, k, count, width, hidden = sizes.values()
    experts, weights = np.zeros((tokens, k), int), np.ones((tokens, k))
    up, down = np.ones((count, width, hidden), "f2"), np.ones((count, hidden, width), "f2")

    def run(x):
        options = {"residual": x, "implementation": expert_backend.name}
        return expert_mlp(x, experts, weights, (up, up), down, **options)

    x = np.ones((tokens, width), "f2")
    y, pull_back = jax.vjp(run, x)
    assert_same_bits(y, x)
    assert_same_bits(pull_back(y)[0], x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mapped", "capacity"),
    [(PER_TOKEN, None), (("weights",), None), (("x",), 20), (("up",), None)],
    ids=str,
)
def test_vmap_inside_and_outside_grad(expert_backend, mapped, capacity):
    case = Layer("f16", bias="f32", tokens=9, capacity=capacity)
    run = functools.partial(case.run, expert_backend.name)
    stacks = {name: np.stack([case.operands[name]] * 2) for name in mapped}
    each = jax.vmap(lambda own: case.with_gradients(run, case.operands | own))(stacks)
    for i in range(2):
        case.check_all(*jax.tree.map(lambda x, i=i: x[i], each))

    def mean(**operands):
        stacks = {name: jnp.stack([operands[name]] * 2) for name in mapped}
        return jax.vmap(lambda own: run(**(operands | own)))(stacks).mean(0)

    case.check_all(*case.with_gradients(mean))


def test_examples_under_vmap_share_one_gradient():
    case = Layer(tokens=64, width=128, hidden=128)
    examples = {name: case.operands[name][:, None] for name in PER_TOKEN}

    def loss(up):
        return jax.vmap(lambda own: case.run("xla", up=up, **own))(examples).sum()

    compiled = jax.jit(jax.grad(loss)).lower(case.operands["up"]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * case.operands["up"].nbytes


def test_scan_and_checkpoint(expert_backend):
    case = Layer(is_pair=True)

    def scanned(x, **operands):
        step = jax.checkpoint(lambda x, _: (case.run(expert_backend.name, x=x, **operands), None))
        return jax.lax.scan(step, x, length=1)[0]

    case.check_all(*case.with_gradients(scanned))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    case = Layer(tokens=4, k=1, bias="f32", residual="f32")
    x = case.operands["x"]

    def loss(x):
        return (case.run(None, x=x) * case.dy).sum()

    assert_close(jax.jacfwd(loss)(x), case.exact[1]["x"], 1e-5)
    gradient = jax.jit(jax.grad(loss))
    differences = wide(gradient(1.01 * x) - gradient(0.99 * x)) / 0.02
    assert_close(jax.jvp(gradient, (x,), (x,))[1], differences, 1e-3)
    assert_close(jax.vjp(gradient, x)[1](x)[0], differences, 1e-3)


@pytest.mark.parametrize(
    ("experts", "count", "unread"),
    [([[0, 1], [1, -1], [0, 1]], 2, ("weights", (1, 1))), ([[-1], [-1]], 1, ("down", 0))],
    ids=["an empty slot's weight", "an unused expert"],
)
def test_what_is_not_read_stays_out_of_second_derivatives(experts, count, unread):
    rng, experts = np.random.default_rng(0), np.array(experts)
    shapes = {"x": (len(experts), 4), "weights": experts.shape, "up": (count, 4, 6)}
    shapes["down"] = count, 3, 4
    floats = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    floats[unread[0]][unread[1]] = np.nan

    def gradient_of_squares(function):
        return jax.grad(lambda own: sum((x**2).sum() for x in jax.tree.leaves(function(own))))

    def layer(own):
        return expert_mlp(experts=experts, activation=swiglu_interleaved(), **own)

    twice = jax.jit(gradient_of_squares(gradient_of_squares(layer)))(floats)
    assert all(np.isfinite(x).all() for x in twice.values())


def test_what_is_kept_between_the_passes():
    case = Layer(tokens=64, k=4, width=256, hidden=8, bias="f32")
    wrt = {name: case.operands[name] for name in case.exact[1]}
    kept = jax.tree.leaves(jax.vjp(lambda wrt: case.run(None, **wrt), wrt)[1])
    extra = sum(x.size for x in kept) - sum(x.size for x in jax.tree.leaves(case.operands))
    assert 2 * case.hidden <= extra / (case.tokens * case.k) <= 2 * case.hidden + 4


def test_straight_from_checkpoint_bytes(expert_backend):
    case = Layer(
        "f16", "e2m1", transposed=True, width=64, hidden=32, activation="gpt-oss", bias="f32"
    )

    def stored(a):
        return np.asarray(a.packed()).reshape(*a.scales.shape, 16), np.asarray(a.scales).view("u1")

    @jax.jit
    def run(up, down):
        up, down = mx.MXArray.from_packed(*up), mx.MXArray.from_packed(*down)
        return case.run(expert_backend.name, up=up, down=down)

    y = run(stored(case.operands["up"]), stored(case.operands["down"]))
    assert_close(y, case.exact[0], case.tolerances[0])


X, UP, DOWN = np.ones((3, 4), "f4"), np.ones((2, 4, 6), "f4"), np.ones((2, 6, 4), "f4")
GOOD = {"x": X, "experts": np.zeros((3, 2), int), "weights": X[:, :2], "up": (UP, UP), "down": DOWN}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": 1.0}, ValueError, r"x must be \[..., D\], got a scalar"),
        ({"x": X[:2]}, ValueError, "with the same leading axes"),
        ({"experts": X}, TypeError, "experts must hold integers"),
        ({"weights": X}, ValueError, "weights must be shaped like experts"),
        ({"weights": None}, TypeError, "weights must be an array"),
        ({"up": UP}, ValueError, "activation must be given when up is one matrix"),
        ({"up": (UP,) * 3}, ValueError, r"up must be one array or a pair \(gate, linear\)"),
        ({"up": (UP, UP[..., :2])}, ValueError, "up's gate and linear part must be alike"),
        ({"up": (DOWN, DOWN)}, ValueError, r"up must be \[E, 4, N\]"),
        ({"activation": Fused(jnp.tanh)}, ValueError, "reduction=2 when up is a pair"),
        ({"activation": "silu"}, TypeError, "activation must be a Fused"),
        ({"up": UP, "activation": swiglu_interleaved()}, ValueError, r"down must be \[E, 3, N\]"),
        ({"down": DOWN[:1]}, ValueError, r"down must have shape \(2, 6, 4\)"),
        ({"up_bias": UP[:, 0]}, ValueError, "up_bias must be a pair of arrays"),
        ({"down_bias": UP[:, 0]}, ValueError, "down_bias must be shaped like"),
        ({"residual": X[0]}, ValueError, "residual must be shaped like x"),
        ({"capacity": -1}, ValueError, "capacity must be 0 or more"),
        ({"capacity": 1.5}, TypeError, "capacity must be a static integer"),
        ({"axis_name": "a"}, ValueError, "axis_name='a' is not a mesh axis here"),
        ({"implementation": "cute"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        expert_mlp(**(GOOD | arguments))
