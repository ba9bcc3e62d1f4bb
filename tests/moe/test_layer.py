"""Whole layers, router included, against one in which every expert sees every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_topk
from benchmarks.cases.experts import Operands, Shape, layer, make_operands, plain_layer
from benchmarks.layer import main
from tests.support.implementations import on_gpu
from tests.support.inputs import make_rows

SHAPE = Shape(tokens=40, experts=16, k=3, width=24, hidden=32)
PULL = make_rows("normal", (SHAPE.tokens, SHAPE.width))


def dense_layer(operands, k):
    x, logits, up, down = operands
    gates = jax.nn.softmax(jnp.where(logits >= jnp.sort(logits)[:, -k, None], logits, -jnp.inf))
    inner = jnp.einsum("td,edh->teh", x, up)
    return jnp.einsum(
        "te,teh,ehd->td", gates, jax.nn.silu(inner[..., ::2]) * inner[..., 1::2], down
    )


def from_the_parts(operands, k, first_expert=0):
    """With only the experts from `first_expert` on, this is their share."""
    x, logits, up, down = operands
    weights, experts = jax_topk.route(logits, k)
    sent = jax_topk.dispatch(x, experts - first_expert, len(up))
    swiglu = jax_topk.swiglu_interleaved()
    hidden = jax_topk.grouped_matmul(sent.rows, up, sent.group_sizes, activation=swiglu)
    rows = jax_topk.grouped_matmul(hidden, down, sent.group_sizes)
    return jax_topk.reduce_grouped(rows, sent.slots, weights)


def output_and_gradients(function, place):
    def both(operands):
        output, pull_back = jax.vjp(lambda operands: function(operands, SHAPE.k), operands)
        return output, pull_back(PULL)

    with jax.default_matmul_precision("highest"):
        return jax.jit(both)(place(jax.device_get(make_operands(SHAPE, "float32"))))


def check(function, place):
    want = output_and_gradients(
        dense_layer, functools.partial(jax.device_put, device=jax.devices("cpu")[0])
    )
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, output_and_gradients(function, place), want)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])
@pytest.mark.parametrize(
    "function",
    [layer, from_the_parts, jax.checkpoint(from_the_parts, static_argnums=1), plain_layer],
    ids=["ours", "parts", "checkpoint", "plain"],
)
def test_on_one_device(platform, function):
    check(function, lambda tree: jax.device_put(tree, jax.devices(platform)[0]))


@pytest.mark.slow
def test_with_the_experts_spread_over_eight_devices():
    mesh = jax.make_mesh((8,), ("experts",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = Operands(P(), P(), P("experts"), P("experts"))

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P())
    def spread(operands):
        first = jax.lax.axis_index("experts") * len(operands.up)
        return jax.lax.psum(from_the_parts(operands, SHAPE.k, first), "experts")

    check(
        lambda operands, _: spread(operands),
        lambda tree: jax.device_put(
            tree, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs)
        ),
    )


@pytest.mark.slow
def test_the_benchmark(capsys):
    main(["--shape", "8", "4", "2", "16", "8"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row[:40].strip() for row in rows] == [
        "yours, 8 tokens",
        "yours, 8 tokens, with gradients",
    ]
    assert all(float(time) > 0 for row in rows for time in row.split()[-3:])
