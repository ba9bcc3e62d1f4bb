"""Programs saved by jax.export."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from implementations import on_gpu
from inputs import make_rows

import jax_topk

# `selections` as the first release exported it, for both platforms. Never make it again: it stands
# for the programs that users have saved.
SAVED = Path(__file__).with_name("saved") / "selections-0.1.0.jaxexport"
platforms = pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])
N = 70000


def selections(x, lengths):
    return (
        jax_topk.top_k(x[:, :100], 8, mode="smallest"),
        jax_topk.top_k(x, 50, starts=3, lengths=lengths),
        jax_topk.top_k(x, 20000, sorted=False),
        jax_topk.top_k(x, 20000),
        jax_topk.max_over_ranks(x, axis=1),
    )


def check_selections(function, rows, platform, seed=0):
    x, lengths = make_rows("normal", (rows, N), seed=seed), 30 * np.arange(rows, dtype="i4") ** 9
    want = (
        oracle.top_k(x[:, :100], 8, mode="smallest"),
        oracle.top_k(x, 50, starts=3, lengths=lengths),
        oracle.top_k(x, 20000, sorted=False),
        oracle.top_k(x, 20000),
        (x.max(1), x.argmax(1).astype("i4")),
    )
    got = function(*jax.device_put((x, lengths), jax.devices(platform)[0]))
    jax.tree.map(oracle.assert_same_bits, got, want)


def serialised(function, *types, **options):
    export = jax.export.export(
        jax.jit(function), disabled_checks=jax_topk.export_checks(), **options
    )
    return export(*types).serialize()


def serialised_selections(platforms):
    (rows,) = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows, N), "f4"), jax.ShapeDtypeStruct((rows,), "i4")
    return serialised(selections, *types, platforms=platforms)


@platforms
def test_a_symbolic_batch_round_trips(platform):
    program = jax.export.deserialize(
        serialised_selections(["cuda" if platform == "gpu" else "cpu"])
    )
    for rows in (1, 4):
        check_selections(program.call, rows, platform)


@platforms
def test_a_program_from_the_first_release_still_runs(platform):
    check_selections(jax.export.deserialize(bytearray(SAVED.read_bytes())).call, 3, platform)


def layer_end(x, indices):
    return jax_topk.reduce_grouped(jax_topk.mx.quantize(x), indices, out_type=jnp.float32)


@pytest.mark.parametrize("is_symbolic", [False, True])
@platforms
def test_the_reduction_round_trips(platform, is_symbolic):
    tokens = jax.export.symbolic_shape("tokens")[0] if is_symbolic else 2
    types = jax.ShapeDtypeStruct((3, 40), "f4"), jax.ShapeDtypeStruct((tokens, 2), "i4")
    saved = serialised(layer_end, *types, platforms=["cuda" if platform == "gpu" else "cpu"])
    operands = np.arange(3, dtype="f4")[:, None].repeat(40, 1), np.array([[1, 2], [2, -1]], "i4")
    got = jax.export.deserialize(saved).call(*jax.device_put(operands, jax.devices(platform)[0]))
    np.testing.assert_array_equal(got, np.full((2, 40), [[3], [2]]))
