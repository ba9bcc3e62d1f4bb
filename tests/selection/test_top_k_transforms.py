"""top_k under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from tests.support import oracle
from tests.support.implementations import through_jax
from tests.support.inputs import make_rows

LENGTHS = np.array([20, 3, 0], np.int32)


def bound(implementation, k=5, **options):
    return functools.partial(jax_topk.top_k, k=k, implementation=implementation.name, **options)


@through_jax
@pytest.mark.parametrize("in_axes", [(0, 0), (2, None), (None, 1), (1, 1)], ids=str)
def test_vmap_over_any_operand(implementation, in_axes):
    x, lengths = make_rows("bits", (4, 3, 20)), np.arange(12, dtype=np.int32).reshape(4, 3)
    operands = [
        whole[0] if axis is None else np.moveaxis(whole, 0, axis)
        for whole, axis in zip((x, lengths), in_axes, strict=True)
    ]
    x, lengths = (
        np.broadcast_to(whole[0], whole.shape) if axis is None else whole
        for whole, axis in zip((x, lengths), in_axes, strict=True)
    )
    mapped = jax.vmap(lambda x, n: bound(implementation)(x, lengths=n), in_axes)
    got = mapped(*implementation.put(operands))
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(x, 5, lengths=lengths))


@through_jax
@pytest.mark.parametrize("rows", [4, 25])
def test_nested_vmap(implementation, rows):
    x, starts = make_rows("bits", (rows, 20)), np.array([0, 7, 18], np.int32)
    inner = jax.vmap(lambda x, start: bound(implementation)(x, starts=start), (None, 0))
    got = jax.vmap(inner, (0, None))(implementation.put(x), starts)
    want = oracle.top_k(np.broadcast_to(x[:, None], (rows, 3, 20)), 5, starts=starts)
    jax.tree.map(oracle.assert_same_bits, got, want)


@through_jax
@pytest.mark.parametrize("k", [5, 23])
def test_derivatives_are_those_of_a_gather(implementation, k):
    x, tangent = (make_rows("normal", (3, 20), seed=seed) for seed in (0, 1))
    indices = oracle.top_k(x, k, lengths=LENGTHS)[1]
    picks = (indices[..., None] == np.arange(20)).astype(np.float32)
    cotangent = np.where(indices < 0, np.nan, make_rows("normal", (3, k), seed=2))

    def values(x):
        return bound(implementation, k, lengths=LENGTHS)(x)[0]

    x = implementation.put(x)
    forward = jax.jvp(values, (x,), (implementation.put(tangent),))[1]
    np.testing.assert_array_equal(forward, np.einsum("rkn,rn->rk", picks, tangent))
    backward = jax.vjp(values, x)[1](implementation.put(cotangent))[0]
    np.testing.assert_array_equal(
        backward, np.einsum("rkn,rk->rn", picks, np.nan_to_num(cotangent))
    )


@through_jax
def test_second_derivatives(implementation):
    x = make_rows("normal", (9,))
    hessian = jax.hessian(lambda x: (bound(implementation)(x)[0] ** 3).sum())(implementation.put(x))
    want = np.diag(6 * x * np.isin(np.arange(9), oracle.top_k(x, 5)[1]))
    np.testing.assert_allclose(hessian, want, rtol=1e-6)


@through_jax
def test_scan_of_checkpoint(implementation):
    x = make_rows("few values", (4, 3, 20))

    def loss(x):
        step = jax.checkpoint(
            lambda total, rows: (total + bound(implementation)(rows)[0].sum(), None)
        )
        return jax.lax.scan(step, 0.0, x)[0]

    want = (oracle.top_k(x, 5)[1][..., None] == np.arange(20)).any(-2)
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(implementation.put(x)), want)


def test_integer_operands_inside_a_differentiated_function():
    def loss(x):
        return x[jax_topk.top_k(x.astype(jnp.int32), 5, lengths=2)[1][:2]].sum()

    assert jax.grad(loss)(jnp.array([1.0, 5.0, 3.0])).tolist() == [1, 1, 0]


def test_eval_shape():
    values, indices = jax.eval_shape(
        lambda x: jax_topk.top_k(x, 3, axis=1), jax.ShapeDtypeStruct((2, 9, 4), jnp.bfloat16)
    )
    assert (values.shape, values.dtype) == ((2, 3, 4), jnp.bfloat16)
    assert (indices.shape, indices.dtype) == ((2, 3, 4), jnp.int32)


def test_with_jit_disabled():
    with jax.disable_jit():
        assert jax_topk.top_k(np.array([1.0, 3.0, 2.0]), 2)[1].tolist() == [1, 2]
