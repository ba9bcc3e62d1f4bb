"""Calls outside jit: what they compile, and what they send to the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from jax_topk import mx
from tests.support.inputs import make_rows

KEY = jax.random.key(0)
X = jnp.asarray(make_rows("normal", (4, 96)))
SLOTS, MATRICES = jnp.zeros((4, 2), int), jnp.ones((2, 96, 96))
WEIGHTS, SIZES = jnp.ones((4, 2)), jnp.array([2, 2])


@pytest.fixture
def events():
    """JAX's own record of what it traces and compiles."""
    seen = []

    def record(name, *_, **__):
        seen.append(name.rpartition("/")[2])

    jax.monitoring.register_event_duration_secs_listener(record)
    yield seen
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize(
    "call",
    [
        lambda k: jax_topk.sample(KEY, X, top_k=k),
        lambda k: jax_topk.filter_logits(X, top_k=np.full(4, k), top_p=1 / k),
        lambda k: jax_topk.top_k_mask(X, k),
        lambda k: jax_topk.top_k_mask(X, np.array([1, 2, k, 0])),
        lambda k: jax_topk.route(X, 2, scale=k / 7),
        lambda k: jax_topk.reduce_grouped(X, SLOTS, scale=k / 7),
    ],
)
def test_a_sweep_of_a_setting_compiles_a_few_times(events, call):
    jax.clear_caches()
    call(2)
    assert "backend_compile_duration" in events
    events.clear()
    for k in range(3, 21):
        call(k)
    assert events.count("backend_compile_duration") <= 2


def test_an_activation_is_not_traced_again():
    calls = []
    activation = jax_topk.Fused(lambda block: calls.append(block) or block)
    jax_topk.reduce_grouped(X, SLOTS, activation=activation)
    assert calls
    calls.clear()
    jax_topk.reduce_grouped(X, SLOTS, activation=activation)
    assert not calls


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax_topk.top_k(X, 3, starts=1, lengths=[5, 6, 7, 8], index_offset=4),
        lambda: jax_topk.merge_top_k(*[jax_topk.top_k(X, 3)] * 2),
        lambda: jax_topk.top_k_mask(X, 3, lengths=9),
        lambda: jax_topk.max_over_ranks(X),
        lambda: jax_topk.sample(KEY, X),
        lambda: jax_topk.sample(KEY, X, temperature=[1, 2, 3, 0.5], top_k=3, top_p=0.9),
        lambda: jax_topk.filter_logits(X, min_p=0.1),
        lambda: jax_topk.route(X, 2, scale=2.5),
        lambda: jax_topk.dispatch(X, SLOTS, 2),
        lambda: jax_topk.reduce_grouped(X, scale=0.5, out_type=jax_topk.Flexpoint("float16", 2.0)),
        lambda: mx.dequantize(mx.quantize(X)),
        lambda: jax_topk.grouped_matmul(X, MATRICES, SIZES),
        lambda: jax_topk.expert_mlp(X, SLOTS, WEIGHTS, (MATRICES, MATRICES), MATRICES),
    ],
)
def test_python_numbers_pass_the_transfer_guard(call):
    with jax.transfer_guard("disallow"):
        guarded = call()
    jax.tree.map(np.testing.assert_array_equal, guarded, call())


def test_data_on_the_host_does_not_pass_it():
    logits = np.asarray(X).copy()
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="host-to-device"):
        jax_topk.sample(KEY, logits)
