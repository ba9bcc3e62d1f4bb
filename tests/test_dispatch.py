import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from implementations import cuda_anywhere, cuda_through_jax
from inputs import BF16, F32, make_rows, random_bits
from moe_oracle import check_dispatch

import jax_topk


def check(implementation, x, experts, num_experts, capacity=None):
    got = implementation.run("dispatch", x, experts, num_experts, capacity=capacity)
    check_dispatch(got, x, experts, num_experts, capacity)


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
    check(implementation, random_bits(rng, (tokens, width), dtype), experts, num_experts, capacity)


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
    for capacity in (None, 4):
        check(
            implementation, make_rows("normal", (*leading, width)), experts, num_experts, capacity
        )


def test_wide_integers_that_would_wrap_into_range():
    assert jax_topk.dispatch(np.ones((1, 2)), np.array([[2**32, 1]]), 4).slots.tolist() == [[-1, 0]]


X = make_rows("normal", (3, 10, 6))
EXPERTS = np.random.default_rng(0).integers(-1, 4, (3, 10, 2), np.int32)


@cuda_through_jax
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_vmap(implementation, in_axes):
    def send(x, experts):
        return jax_topk.dispatch(x, experts, 4, capacity=15, implementation=implementation.name)

    operands = [x[0] if axis is None else x for x, axis in zip((X, EXPERTS), in_axes, strict=True)]
    got = jax.vmap(send, in_axes)(*implementation.put(operands))
    for i in range(3):
        own = [x if axis is None else x[i] for x, axis in zip(operands, in_axes, strict=True)]
        check_dispatch(jax.tree.map(lambda part, i=i: part[i], got), *own, 4, 15)


@cuda_through_jax
def test_the_gradient_is_a_reduction_and_can_be_taken_again(implementation):
    def loss(x):
        sent = jax_topk.dispatch(x, EXPERTS, 4, capacity=30, implementation=implementation.name)
        return (sent.rows**2).sum() / 2

    x = implementation.put(X)
    copies = (jax_topk.dispatch(X, EXPERTS, 4, capacity=30).slots >= 0).sum(-1, keepdims=True)
    np.testing.assert_allclose(jax.grad(loss)(x), copies * X, rtol=1e-6)
    np.testing.assert_allclose(
        jax.grad(lambda x: jax.grad(loss)(x).sum())(x), copies * np.ones_like(X)
    )
    program = str(jax.make_jaxpr(jax.grad(loss))(x))
    assert "reduce_grouped" in program
    assert "scatter" not in program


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
        ({"implementation": "cpu"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.dispatch(**{"x": X, "experts": EXPERTS, "num_experts": 4, **arguments})
