"""Sharded inputs, on eight CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from inputs import make_rows
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
X, LENGTHS = make_rows("few values", (8, 4, 32)), np.arange(32, dtype=np.int32).reshape(8, 4)
implementations = pytest.mark.parametrize("name", ["cpu", "xla"])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    made = jax.make_mesh((4, 2), ("a", "b"), (request.param,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(made):
        yield made


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_without_collectives(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert not [name for name in COLLECTIVES if name in compiled.as_text()]
    return compiled(*arguments)


def assert_same(got, want):
    jax.tree.map(oracle.assert_same_bits, tuple(got), tuple(want))


@implementations
@pytest.mark.parametrize("spec", [("a",), ("a", "b"), (("a", "b"),)], ids=str)
def test_a_sharded_batch_needs_no_collective(mesh, name, spec):
    def select(x, lengths):
        return jax_topk.top_k(x, 5, lengths=lengths, implementation=name)

    def gradient(x, lengths):
        values, pull_back = jax.vjp(lambda x: select(x, lengths)[0], x)
        return pull_back(jnp.ones_like(values))[0]

    arguments = put(mesh, X, *spec), put(mesh, LENGTHS, *spec)
    want = oracle.top_k(X, 5, lengths=LENGTHS)
    assert_same(run_without_collectives(select, *arguments), want)
    assert_same(run_without_collectives(jax.vmap(select), *arguments), want)
    picked = (want[1][..., None] == np.arange(32)).any(-2)
    np.testing.assert_array_equal(run_without_collectives(gradient, *arguments), picked)


@implementations
@pytest.mark.parametrize("used", [0, 1], ids=["values", "indices"])
def test_one_result_alone_under_shard_map_of_vmap(mesh, name, used):
    select = jax.vmap(lambda x: jax_topk.top_k(x, 5, lengths=7, implementation=name)[used])
    mapped = jax.shard_map(select, in_specs=P("a", "b"), out_specs=P("a", "b"))
    got = run_without_collectives(mapped, put(mesh, X, "a", "b"))
    oracle.assert_same_bits(got, oracle.top_k(X, 5, lengths=7)[used])


@implementations
@pytest.mark.parametrize("spec", [(), (None, None, "a"), ("b", None, "a")], ids=str)
def test_operands_that_are_placed_differently(mesh, name, spec):
    select = functools.partial(jax_topk.top_k, k=40, implementation=name)
    got = jax.jit(select)(
        put(mesh, X, *spec), lengths=put(mesh, LENGTHS, "a"), index_offset=put(mesh, LENGTHS, "b")
    )
    assert_same(got, oracle.top_k(X, 40, lengths=LENGTHS, index_offset=LENGTHS))


def test_merging_a_sharded_pair_with_a_whole_one(mesh):
    empty = jnp.full((8, 4, 5), -jnp.inf), jnp.full((8, 4, 5), -1)
    got = jax_topk.merge_top_k(empty, jax_topk.top_k(put(mesh, X, "a"), 5))
    assert_same(got, oracle.top_k(X, 5))
    mapped = jax.vmap(
        lambda x: jax_topk.merge_top_k((x, jnp.arange(32)), (x[:1], -jnp.ones(1, int)), 5)
    )
    assert_same(mapped(put(mesh, X[:, 0], "a")), oracle.top_k(X[:, 0], 5))


OTHERS = {
    "max_over_ranks": lambda x: jax_topk.max_over_ranks(x, axis=1)[0],
    "reduce_grouped": lambda x: jax.vmap(
        lambda x: jax_topk.reduce_grouped(x, jnp.array([[0, 3], [3, -1]]), jnp.ones((2, 2)))
    )(x),
    "mx": lambda x: x * jax_topk.mx.dequantize(jax_topk.mx.quantize(jax.lax.stop_gradient(x))),
}


@pytest.mark.parametrize("operation", OTHERS.values(), ids=OTHERS)
def test_other_operations_with_sharded_inputs(mesh, operation):
    in_shards = jax.shard_map(operation, in_specs=P("a"), out_specs=P("a"))
    whole = jax.jit(jax.value_and_grad(lambda x: (operation(x) ** 2).sum()))(put(mesh, X))
    for function, spec in ((operation, ("a", "b")), (in_shards, ("a",))):
        loss = jax.jit(jax.value_and_grad(lambda x, function=function: (function(x) ** 2).sum()))
        got = loss(put(mesh, X, *spec))
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, whole)
