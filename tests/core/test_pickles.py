"""A pickle names its class's module and attributes, so neither may change."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk import mx
from tests import ROOT
from tests.support.oracle import assert_same_bits


def stored_results():
    x = np.arange(-60, 60, dtype="f4").reshape(3, 40)
    return [
        *(mx.quantize(x, mx.Format(element)) for element in ("e4m3", "e5m2", "e2m1")),
        jax_topk.reduce_grouped(x, out_type=jax_topk.Flexpoint(jnp.float8_e4m3fn, 0.5)),
        jax_topk.reduce_grouped(x, out_type=jax_topk.Flexpoint(jnp.float16, 2.0, checksum=True)),
        jax_topk.dispatch(x, np.array([[1, 0], [9, 1], [2, 1]]), 3),
    ]


def test_results_that_release_0_1_0_pickled_are_whole():
    loaded = pickle.loads((ROOT / "tests/saved/results-0.1.0.pickle").read_bytes())
    jax.tree.map(assert_same_bits, loaded, stored_results())
    assert mx.dequantize(loaded[0])[2, -1] == 60
