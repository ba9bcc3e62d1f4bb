"""route, dispatch, ragged_dot and reduce_grouped together, against a dense layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from implementations import on_gpu
from inputs import make_rows
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.layer import Weights, layer, main, make_weights, plain_layer

K, EXPERTS = 3, 16
X, PULL = make_rows("normal", (2, 40, 24))


def dense_layer(x, weights):
    """Every expert sees every token."""
    logits = x @ weights.router
    gates = jax.nn.softmax(jnp.where(logits >= jnp.sort(logits)[:, -K, None], logits, -jnp.inf))
    hidden = jax.nn.silu(jnp.einsum("td,edh->teh", x, weights.up))
    return jnp.einsum("te,teh,ehd->td", gates, hidden, weights.down)


def output_and_gradients(function, place):
    def both(x, weights):
        output, pull_back = jax.vjp(function, x, weights)
        return output, pull_back(PULL)

    with jax.default_matmul_precision("highest"):
        return jax.jit(both)(*place((X, jax.device_get(make_weights(24, 32, EXPERTS, "float32")))))


def check(function, place):
    want = output_and_gradients(
        dense_layer, functools.partial(jax.device_put, device=jax.devices("cpu")[0])
    )
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, output_and_gradients(function, place), want)


@pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])
@pytest.mark.parametrize(
    "function",
    [layer, jax.checkpoint(layer, static_argnums=2), plain_layer],
    ids=["ours", "checkpoint", "plain"],
)
def test_on_one_device(platform, function):
    check(
        lambda x, w: function(x, w, K), lambda tree: jax.device_put(tree, jax.devices(platform)[0])
    )


def test_with_the_experts_spread_over_eight_devices():
    mesh = jax.make_mesh((8,), ("experts",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = P(), Weights(P(), P("experts"), P("experts"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def spread(x, weights):
        first = jax.lax.axis_index("experts") * len(weights.up)
        return jax.lax.psum(layer(x, weights, K, first), "experts")

    check(
        spread,
        lambda tree: jax.device_put(
            tree, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs)
        ),
    )


def test_the_benchmark(capsys):
    main(["--tokens", "8", "--width", "16", "--hidden", "8", "--experts", "4", "--k", "2"])
    assert capsys.readouterr().out.count("forward and backward") == 2
