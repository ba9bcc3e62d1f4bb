import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk import mx
from tests.support import float_oracle
from tests.support.implementations import cuda_anywhere, cuda_through_jax
from tests.support.inputs import BF16, F32, make_rows, random_bits
from tests.support.moe_oracle import check_dispatch


def check(implementation, x, experts, num_experts, capacity=None, expert_capacity=None):
    limits = {"capacity": capacity, "expert_capacity": expert_capacity}
    got = implementation.run("dispatch", x, experts, num_experts, **limits)
    check_dispatch(got, x, experts, num_experts, **limits)
    return got


def quantised(x, element):
    """Rows of different sizes, so that their scales differ."""
    sizes = 2.0 ** np.random.default_rng(0).integers(-9, 9, (*x.shape[:-1], 1))
    return mx.MXArray(*float_oracle.quantize(x * sizes, element))


@pytest.mark.slow
@cuda_anywhere
@settings(max_examples=25)
@given(
    tokens=st.sampled_from([1, 33, 700]),
    choices=st.sampled_from([1, 2, 8, 11]),
    num_experts=st.sampled_from([1, 8, 257]),
    width=st.sampled_from([1, 6, 64]),
    dtype=st.sampled_from([F32, BF16, np.dtype("i1")]),
    room=st.sampled_from([None, 0, 0.5, 1.5]),
    skew=st.sampled_from([1, 6]),
)
def test_any_choices(implementation, tokens, choices, num_experts, width, dtype, room, skew):
    rng = np.random.default_rng(tokens)
    experts = (rng.random((tokens, choices)) ** skew * (num_experts + 1)).astype(np.int32)
    experts[2::9] = rng.choice([-1, -(2**31), 2**31 - 1], experts[2::9].shape)
    capacity = None if room is None else int(room * experts.size)
    x = random_bits(rng, (tokens, width), dtype)
    check(implementation, x, experts, num_experts, capacity)
    if capacity is not None:
        check(implementation, x, experts, num_experts, expert_capacity=-(-capacity // num_experts))


@cuda_anywhere
@pytest.mark.parametrize("count", [15, 16, 17, 255, 256, 257])
@pytest.mark.parametrize("num_experts", [3, 700])
def test_short_lists_of_choices(implementation, count, num_experts):
    experts = np.random.default_rng(0).integers(-1, num_experts + 2, (count, 1), np.int32)
    check(implementation, make_rows("normal", (count, 8)), experts, num_experts, count - 3)


@cuda_through_jax
@pytest.mark.parametrize(("tokens", "capacity"), [(101, 70), (101, 400), (7, 25)])
def test_a_stack_of_wide_tokens(implementation, tokens, capacity):
    x = make_rows("normal", (3, tokens, 1001))
    experts = np.random.default_rng(0).integers(-1, 6, (3, tokens, 3), np.int32)

    def send(x, experts):
        options = {"capacity": capacity, "implementation": implementation.name}
        return jax_topk.dispatch(x, experts, 5, **options)

    got = jax.device_get(jax.vmap(send)(*implementation.put((x, experts))))
    for i in range(len(x)):
        check_dispatch(jax.tree.map(operator.itemgetter(i), got), x[i], experts[i], 5, capacity)


@cuda_anywhere
@pytest.mark.parametrize(
    ("tokens", "num_experts"), [(8192, 3), (9001, 256), (50001, 5), (8200, 2048), (8200, 2049)]
)
def test_long_lists_of_choices(implementation, tokens, num_experts):
    experts = np.random.default_rng(0).integers(-1, num_experts + 1, (tokens, 3), np.int32)
    check(implementation, np.arange(tokens, dtype=F32)[:, None], experts, num_experts, 2 * tokens)


@cuda_through_jax
def test_vmap_over_long_lists(implementation):
    experts = np.random.default_rng(0).integers(0, 9, (2, 12289, 2), np.int32)
    x = np.arange(12289, dtype=F32)[:, None]
    got = jax.vmap(lambda e: jax_topk.dispatch(x, e, 8, implementation=implementation.name))(
        implementation.put(experts)
    )
    for i in range(2):
        check_dispatch(jax.tree.map(lambda part, i=i: part[i], got), x, experts[i], 8)


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize(
    ("leading", "choices", "width", "num_experts"),
    [
        ((2, 3), 2, 4, 5),
        ((), 2, 4, 5),
        ((0,), 2, 4, 5),
        ((3,), 0, 4, 5),
        ((3,), 2, 0, 5),
        ((3,), 2, 4, 0),
    ],
)
def test_leading_axes_and_empty_arrays(implementation, leading, choices, width, num_experts):
    experts = np.random.default_rng(0).integers(0, 5, (*leading, choices), np.int32)
    x = make_rows("normal", (*leading, width))
    for tokens in (x, quantised(x, "e2m1")):
        for limit in ({}, {"capacity": 4}, {"expert_capacity": 2}):
            check(implementation, tokens, experts, num_experts, **limit)


def test_wide_integers_that_would_wrap_into_range():
    assert jax_topk.dispatch(np.ones((1, 2)), np.array([[2**32, 1]]), 4).slots.tolist() == [[-1, 0]]


X = make_rows("normal", (3, 10, 6))
EXPERTS = np.random.default_rng(0).integers(-1, 4, (3, 10, 2), np.int32)


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize("limit", [{}, {"capacity": 20}, {"expert_capacity": 12}], ids=str)
@pytest.mark.parametrize("element", float_oracle.ELEMENTS)
def test_mx_tokens(implementation, element, limit):
    x = quantised(make_rows("normal", (3, 10, 70)), element)
    got = check(implementation, x, EXPERTS, 4, **limit)
    assert isinstance(got.rows, mx.MXArray)
    assert not float_oracle.dequantize(got.rows.data, got.rows.scales)[got.row_sources < 0].any()


def test_mx_tokens_have_no_gradient():
    def loss(data, weights, hold=lambda x: x):
        sent = jax_topk.dispatch(hold(mx.MXArray(data, x.scales)), EXPERTS, 4)
        return jax_topk.reduce_grouped(sent.rows, sent.slots, weights, out_type=F32).sum()

    x, weights = quantised(X, "e4m3"), np.ones(EXPERTS.shape, F32)
    with pytest.raises(TypeError, match="dispatch's x is an MXArray, which has no gradient"):
        jax.grad(loss)(x.data, weights)
    got = jax.grad(loss, (0, 1))(x.data, weights, jax.lax.stop_gradient)[1]
    want = float_oracle.dequantize(x.data, x.scales).sum(-1, keepdims=True) * (EXPERTS >= 0)
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize("limit", [{"capacity": 15}, {"expert_capacity": 3}], ids=str)
@pytest.mark.parametrize("element", [None, "e2m1"])
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_vmap(implementation, in_axes, element, limit):
    def part(tree, i):
        return jax.tree.map(lambda array: np.asarray(array)[i], tree)

    def send(x, experts):
        return jax_topk.dispatch(x, experts, 4, **limit, implementation=implementation.name)

    stacks = quantised(X, element) if element else X, EXPERTS
    operands = [part(x, 0) if axis is None else x for x, axis in zip(stacks, in_axes, strict=True)]
    got = jax.vmap(send, in_axes)(*implementation.put(operands))
    for i in range(3):
        own = [x if axis is None else part(x, i) for x, axis in zip(operands, in_axes, strict=True)]
        check_dispatch(part(got, i), *own, 4, **limit)


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize("limit", [{"capacity": 30}, {"expert_capacity": 9}], ids=str)
def test_the_gradient_is_a_reduction_and_can_be_taken_again(implementation, limit):
    def loss(x):
        sent = jax_topk.dispatch(x, EXPERTS, 4, **limit, implementation=implementation.name)
        return (sent.rows**2).sum() / 2

    x = implementation.put(X)
    copies = (jax_topk.dispatch(X, EXPERTS, 4, **limit).slots >= 0).sum(-1, keepdims=True)
    np.testing.assert_allclose(jax.grad(loss)(x), copies * X, rtol=1e-6)
    np.testing.assert_allclose(
        jax.grad(lambda x: jax.grad(loss)(x).sum())(x), copies * np.ones_like(X)
    )
    program = str(jax.make_jaxpr(jax.grad(loss))(x))
    assert "reduce_grouped" in program
    assert "scatter" not in program


@cuda_through_jax
@pytest.mark.parametrize("element", [None, "e2m1"])
@pytest.mark.parametrize("limit", [{}, {"expert_capacity": 3}], ids=str)
def test_export_with_a_symbolic_batch(implementation, limit, element):
    def send(x, experts):
        return vars(
            jax_topk.dispatch(
                mx.MXArray(*x) if element else x[0],
                experts,
                4,
                **limit,
                implementation=implementation.name,
            )
        )

    x = quantised(X, element) if element else X
    operands = jax.tree.leaves(x), EXPERTS
    export = jax.export.export(
        jax.jit(send),
        platforms=["cuda" if implementation.platform == "gpu" else "cpu"],
        disabled_checks=jax_topk.export_checks(),
    )
    exported = export(*jax.export.symbolic_args_specs(operands, "batch, ..."))
    got = jax_topk.Dispatch(**exported.call(*implementation.put(operands)))
    check_dispatch(got, x, EXPERTS, 4, **limit)


@pytest.mark.parametrize("element", [None, "e2m1"])
@pytest.mark.parametrize("in_shard_map", [False, True])
def test_expert_capacity_under_a_sharded_vmap(in_shard_map, element):
    x = quantised(X, element) if element else X
    send = jax.vmap(lambda x, experts: jax_topk.dispatch(x, experts, 4, expert_capacity=3))
    with jax.set_mesh(jax.make_mesh((3,), ("a",), devices=jax.devices("cpu")[:3])):
        send = jax.shard_map(send, out_specs=P("a")) if in_shard_map else send
        got = jax.jit(send)(*jax.device_put((x, EXPERTS), P("a")))
    last = jax.tree.map(lambda part: np.asarray(part)[2], (got, x, EXPERTS))
    check_dispatch(*last, 4, expert_capacity=3)


def test_memory_follows_expert_capacity():
    x, experts = jax.ShapeDtypeStruct((512, 4096), F32), jax.ShapeDtypeStruct((512, 16), "i4")
    send = jax.jit(lambda x, experts: jax_topk.dispatch(x, experts, 16, expert_capacity=2))
    memory = send.lower(x, experts).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * x.size


def test_64_bit_tokens():
    with jax.enable_x64():
        x = jnp.full((2, 1), 1 + 1e-12)
        gradient = jax.grad(lambda x: (jax_topk.dispatch(x, [[0, 1], [1, 9]], 2).rows ** 2).sum())(
            x
        )
        assert gradient.tolist() == [[4 * (1 + 1e-12)], [2 * (1 + 1e-12)]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"experts": X}, TypeError, "experts must hold integers"),
        ({"experts": EXPERTS[0]}, ValueError, "with the same leading axes"),
        ({"num_experts": 2.0}, TypeError, "num_experts must be a static integer"),
        ({"capacity": -1}, ValueError, "capacity must be from 0"),
        ({"expert_capacity": -1}, ValueError, "expert_capacity must be from 0"),
        ({"expert_capacity": 1.0}, TypeError, "expert_capacity must be a static integer"),
        ({"expert_capacity": 2**29}, ValueError, r"num_experts \* expert_capacity must be from"),
        ({"capacity": 0, "expert_capacity": 2}, ValueError, "capacity or expert_capacity, not"),
        ({"implementation": "cpu"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.dispatch(**{"x": X, "experts": EXPERTS, "num_experts": 4, **arguments})


@cuda_through_jax
@pytest.mark.parametrize("options", [{}, {"capacity": 3}, {"expert_capacity": 2}], ids=str)
def test_forward_mode_sends_the_tangent_the_same_way(implementation, options):
    x, moved = implementation.put(make_rows("normal", (2, 3, 4)))
    experts = np.array([[1, 0], [-1, 1], [1, 2]])

    def rows(x):
        return jax_topk.dispatch(x, experts, 3, implementation=implementation.name, **options).rows

    np.testing.assert_array_equal(jax.jvp(rows, (x,), (moved,)), (rows(x), rows(moved)))
