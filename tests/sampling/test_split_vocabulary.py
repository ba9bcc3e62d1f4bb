"""sample and log_probs on a mesh."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_topk
from tests.sampling.test_sampling import INF, KEY, NAN
from tests.support.inputs import F32, make_rows

OWN = 250  # Of the vocabulary, on each device.
LOGITS = make_rows("few values", (8, 4 * OWN)) / 4
LOGITS[0, :600], LOGITS[1, ::3], LOGITS[2], LOGITS[3, [300, 900]] = -INF, NAN, -INF, INF
TOKENS = np.array([700, 3, 0, 300, -1, 1000, LOGITS[6].argmax(), 999])
TEMPERATURES = np.array([1, 0.5, 1, 1, 2, 1, 0, 0.7], F32)
# With whether whole rows may move.
SETTINGS = [
    ({}, False),
    ({"temperature": TEMPERATURES}, False),
    ({"temperature": 0}, False),
    ({"top_k": 70, "top_p": 0.5, "min_p": 0.1, "temperature": TEMPERATURES}, False),
    ({"top_p": 0.5}, True),
    ({"min_p": 0.5}, True),
    ({"top_k": np.arange(8)}, True),
]
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def on_mesh():
    return jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu")[:4]))


def run_split(function, wrap=lambda function: function):
    """Also tells whether a collective moves as much as a device's part."""
    mapped = jax.shard_map(
        functools.partial(function, axis_name="a"), in_specs=P(None, "a"), out_specs=P()
    )
    with on_mesh():
        logits = jax.device_put(LOGITS, P(None, "a"))
        compiled = jax.jit(wrap(mapped)).lower(logits).compile()
        moved = re.findall(r"= (.*) all-(?:gather|reduce|to-all)\(", compiled.as_text())
        assert moved
        return compiled(logits), any(re.search(rf"\b({OWN}|{4 * OWN})\b", each) for each in moved)


@pytest.mark.sweep
@pytest.mark.parametrize(("settings", "gathers"), SETTINGS)
@pytest.mark.parametrize("keys", ["one", "each", "rbg"])
def test_sample(settings, gathers, keys):
    with on_mesh():
        key = {"one": KEY, "each": jax.random.split(KEY, 8), "rbg": jax.random.key(1, impl="rbg")}[
            keys
        ]
        words, kind = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)

    def draw(logits, **more):
        return jax_topk.sample(
            jax.random.wrap_key_data(words, impl=kind), logits, **settings, **more
        )

    tokens, has_gathered = run_split(draw)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(tokens, draw(LOGITS))
    assert has_gathered == gathers


def with_gradient(function):
    def both(logits):
        def total(logits):
            found = function(logits)
            return found.chosen.sum() + (found.top * jnp.arange(3.0)[None]).sum(), found

        return jax.grad(total, has_aux=True)(logits)

    return both


@pytest.mark.sweep
@pytest.mark.parametrize(("settings", "gathers"), SETTINGS)
def test_log_probs(settings, gathers):
    function = functools.partial(jax_topk.log_probs, tokens=TOKENS, num_top=3, **settings)
    got, has_gathered = run_split(function, with_gradient)
    jax.tree.map(close, got, with_gradient(function)(LOGITS))
    assert has_gathered == gathers


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_sharded_rows_stay_where_they_are(settings):
    function = with_gradient(
        functools.partial(jax_topk.log_probs, tokens=TOKENS, num_top=3, **settings)
    )
    with on_mesh():
        logits = jax.device_put(LOGITS, P("a"))
        compiled = jax.jit(function).lower(logits).compile()
        got = compiled(logits)
    assert not re.search("all-(gather|reduce|to-all)", compiled.as_text())
    assert all(jax.typeof(x).sharding.spec[0] == "a" for x in jax.tree.leaves(got))
    jax.tree.map(close, got, function(LOGITS))
