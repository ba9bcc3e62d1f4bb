"""top_k along an axis that an explicit mesh shards."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_topk import top_k
from tests.support import oracle
from tests.support.inputs import NATIVE_TYPES, make_rows

ROWS = make_rows("few values", (4, 6, 1000))


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), devices=jax.devices("cpu"))):
        yield


def assert_only_winners_move(compiled):
    moved = re.findall(r"= (.*) all-(?:gather|reduce|to-all)\(", compiled.as_text())
    assert moved
    assert not re.search(r"\b(125|250|1000)\b", " ".join(moved))


@pytest.mark.parametrize(
    "spec", [P(None, None, "b"), P("a", None, "b"), P(None, None, ("b", "a"))], ids=str
)
@pytest.mark.parametrize(
    "options",
    [{}, {"sorted": False, "mode": "smallest", "starts": 240, "lengths": np.arange(6) * 99}],
    ids=["whole", "windows"],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_only_winners_move(spec, options, is_mapped):
    def select(x):
        return top_k(x, 7, **options)

    def with_gradient(x):
        values, pull_back, indices = jax.vjp(
            jax.vmap(select) if is_mapped else select, x, has_aux=True
        )
        return values, indices, pull_back(jax.numpy.ones_like(values))[0]

    x = jax.device_put(ROWS, spec)
    compiled = jax.jit(with_gradient).lower(x).compile()
    assert_only_winners_move(compiled)
    values, indices, gradient = compiled(x)
    jax.tree.map(oracle.assert_same_bits, (values, indices), oracle.top_k(ROWS, 7, **options))
    np.testing.assert_array_equal(
        gradient,
        oracle.top_k_mask(ROWS, 7, **{name: x for name, x in options.items() if name != "sorted"}),
    )
    assert jax.typeof(values).sharding.spec == P(*spec[:2], None)


def test_inside_a_shard_map_over_another_axis():
    select = jax.shard_map(
        lambda x: top_k(x, 3)[0], in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
    )
    gradient = jax.jit(jax.grad(lambda x: select(x).sum()))(jax.device_put(ROWS, P("a", None, "b")))
    np.testing.assert_array_equal(gradient, oracle.top_k_mask(ROWS, 3))


def test_axis_name_where_another_explicit_axis_shards_the_batch():
    select = jax.shard_map(
        lambda x: top_k(x, 3, axis_name="b")[0],
        in_specs=P(None, None, "b"),
        out_specs=P(),
        axis_names={"b"},
    )
    gradient = jax.jit(jax.grad(lambda x: select(x).sum()))(jax.device_put(ROWS, P("a", None, "b")))
    np.testing.assert_array_equal(gradient, oracle.top_k_mask(ROWS, 3))


@pytest.mark.parametrize("dtype", NATIVE_TYPES, ids=str)
def test_every_bit_arrives(dtype):
    x = make_rows("bits", (3, 1000), dtype)
    got = top_k(jax.device_put(x, P(None, "b")), 20)
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(x, 20))


@pytest.mark.parametrize("spec", [P(), P("a")], ids=str)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_only_winners_move_with_traced_windows(spec, is_mapped):
    def select(x, starts, lengths):
        return top_k(x, 7, starts=starts, lengths=lengths)

    starts, lengths = np.arange(24).reshape(4, 6) * 41 - 9, np.arange(24).reshape(4, 6) ** 2
    operands = jax.device_put((ROWS, starts, lengths), (P(*spec or [None], None, "b"), spec, spec))
    compiled = jax.jit(jax.vmap(select) if is_mapped else select).lower(*operands).compile()
    assert_only_winners_move(compiled)
    want = oracle.top_k(ROWS, 7, starts=starts, lengths=lengths)
    jax.tree.map(oracle.assert_same_bits, compiled(*operands), want)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["a", "b"])
def test_results_lie_like_their_windows_if_the_batch_is_whole(name, wrap):
    x, lengths = jax.device_put((ROWS[:, 0], np.array([9, 500, 3, 40])), (P(None, "b"), P(name)))
    got = wrap(lambda x, lengths: top_k(x, 3, lengths=lengths))(x, lengths)
    assert [jax.typeof(each).sharding.spec for each in got] == [P(name, None)] * 2
    gradient = jax.grad(lambda x: top_k(x, 3, lengths=lengths)[0].sum())(x)
    np.testing.assert_array_equal(
        gradient, oracle.top_k_mask(ROWS[:, 0], 3, lengths=np.asarray(lengths))
    )
    want = oracle.top_k(ROWS[:, 0], 3, lengths=np.asarray(lengths))
    jax.tree.map(oracle.assert_same_bits, got, want)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_vmap_may_spread_lengths_over_the_rows_own_mesh_axis(wrap):
    row, lengths = jax.device_put((ROWS[0, 0], np.array([9, 500, 3, 40])), P("b"))
    select = wrap(lambda row, own: top_k(row, 3, lengths=own))
    select(row, jax.device_put(np.int32(9), P()))  # What it compiles must not serve the vmap.
    got = jax.vmap(lambda own: select(row, own))(lengths)
    want = oracle.top_k(np.tile(ROWS[0, 0], (4, 1)), 3, lengths=np.asarray(lengths))
    jax.tree.map(oracle.assert_same_bits, got, want)
