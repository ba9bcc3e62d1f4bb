"""Sharded inputs, on eight CPU devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.support import oracle
from tests.support.inputs import make_rows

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


@pytest.mark.sweep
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


BIAS = np.linspace(0, 0.1, 32, dtype="f4")
ROW_WISE = {
    "top_k_mask": lambda x: x * jax_topk.top_k_mask(x, x.mean(-1).astype(int), lengths=30),
    "route": lambda x: jax_topk.route(x / 8, 4, selection_bias=BIAS, num_groups=4, top_groups=2)[0],
    "filter_logits": lambda x: jnp.exp(
        jax_topk.filter_logits(x, temperature=x.mean(-1), top_p=0.7)
    ),
    "one temperature": lambda x: jax_topk.filter_logits(x, temperature=0.7),
    "temperatures": lambda x: jax_topk.filter_logits(x, temperature=x.mean(-1)),
    "sample": lambda x: (
        x * jax.vmap(lambda x: jax_topk.sample(jax.random.key(0), x, top_k=9))(x)[..., None]
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("operation", ROW_WISE.values(), ids=ROW_WISE)
def test_operations_on_rows_need_no_collective(mesh, operation):
    def both(x):
        result, pull_back = jax.vjp(operation, x)
        return result, pull_back(result)

    got = run_without_collectives(both, put(mesh, X, "a", "b"))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(close, got, jax.jit(both)(put(mesh, X)))
    close(jax.jit(operation)(put(mesh, X, "a", None, "b")), got[0])


def test_one_key_draws_the_same_tokens_however_the_batch_is_sharded(mesh):
    key = jax.random.key(0)
    got = run_without_collectives(
        lambda x: jax_topk.sample(key, x, temperature=9.0), put(mesh, X, "a", "b")
    )
    np.testing.assert_array_equal(got, jax.random.categorical(key, X / 9))


OTHERS = {
    **ROW_WISE,
    "max_over_ranks": lambda x: jax_topk.max_over_ranks(x, axis=1)[0],
    "reduce_grouped": lambda x: jax.vmap(
        lambda x: jax_topk.reduce_grouped(x, jnp.array([[0, 3], [3, -1]]), jnp.ones((2, 2)))
    )(x),
    "dispatch": lambda x: jax.vmap(
        lambda x: jax_topk.dispatch(x, (x[:, :2] % 3).astype(int), 2, capacity=5).rows
    )(x),
    "mx": lambda x: x * jax_topk.mx.dequantize(jax_topk.mx.quantize(jax.lax.stop_gradient(x))),
}


@pytest.mark.sweep
@pytest.mark.parametrize("operation", OTHERS.values(), ids=OTHERS)
def test_other_operations_with_sharded_inputs(mesh, operation):
    in_shards = jax.shard_map(operation, in_specs=P("a"), out_specs=P("a"))
    whole = jax.jit(jax.value_and_grad(lambda x: (operation(x) ** 2).sum()))(put(mesh, X))
    for function, spec in ((operation, ("a", "b")), (in_shards, ("a",))):
        loss = jax.jit(jax.value_and_grad(lambda x, function=function: (function(x) ** 2).sum()))
        got = loss(put(mesh, X, *spec))
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), got, whole)


def over_devices(function, in_specs, check_vma=True):
    return jax.jit(jax.shard_map(function, in_specs=in_specs, out_specs=P(), check_vma=check_vma))


@pytest.mark.sweep
@pytest.mark.parametrize("axis_name", ["a", ("a", "b")], ids=str)
@pytest.mark.parametrize(
    ("k", "options"),
    [
        (0, {}),
        (3, {"mode": "smallest"}),
        (32, {"sorted": False}),
        (6, {"starts": LENGTHS - 9, "lengths": LENGTHS[0] * 7, "index_offset": 100}),
        (40, {"starts": LENGTHS, "sorted": False}),
    ],
)
def test_rows_split_over_devices(mesh, axis_name, k, options):
    spec = P(None, None, axis_name)
    select = over_devices(lambda x: jax_topk.top_k(x, k, axis_name=axis_name, **options), spec)
    for x in (X, make_rows("bits", X.shape, jnp.bfloat16)):
        assert_same(select(put(mesh, x, *spec)), oracle.top_k(x, k, **options))


def test_at_most_k_entries_leave_a_shard(mesh):
    select = over_devices(lambda x: jax_topk.top_k(x, 3, axis_name="a"), P(None, "a"))
    text = select.lower(put(mesh, np.zeros((5, 4000), "f4"), None, "a")).as_text()
    sent = re.findall(r'"stablehlo.all_\w+".*?: \(tensor<([\dx]+)x\w+>', text)
    assert sent == ["1x5x3"] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_gradient_of_split_rows_is_the_unsharded_one(mesh, check_vma):
    def loss(x, axis_name):
        return (jax_topk.top_k(x, 5, lengths=20, axis_name=axis_name)[0] ** 2).sum()

    split = over_devices(lambda x: loss(x, "a"), P(None, None, "a"), check_vma)
    got = jax.grad(split)(put(mesh, X, None, None, "a"))
    np.testing.assert_array_equal(got, jax.grad(loss)(put(mesh, X), None))


def test_devices_as_ranks(mesh):
    best = over_devices(
        lambda x: jax_topk.max_over_ranks(x[0], axis=7, axis_name=("a", "b")), P(("a", "b"))
    )
    x = put(mesh, X, ("a", "b"))
    assert_same(best(x), (X.max(0), X.argmax(0).astype(np.int32)))
    gradient = jax.jit(jax.grad(lambda x: best(x)[0].sum()))(x)
    np.testing.assert_array_equal(gradient, np.arange(8)[:, None, None] == X.argmax(0))


@pytest.mark.parametrize(
    "function", [functools.partial(jax_topk.top_k, k=1), jax_topk.max_over_ranks]
)
def test_an_axis_name_outside_shard_map(function):
    with pytest.raises(ValueError, match="axis_name='a' is not a mesh axis here"):
        function(X, axis_name="a")
