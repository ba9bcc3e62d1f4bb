"""The CUDA handlers under XLA's runtime: command buffers, streams and the partitioner."""

import functools
import gzip
import inspect
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import compute_on
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._core import capability
from jax_topk._select.top_k.primitive import select_rows
from tests import ROOT
from tests.support import oracle, programs
from tests.support.implementations import needs_cuda_kernels
from tests.support.inputs import make_rows
from tests.support.triton_backends import skip_unless_it_multiplies

GRAPHS = {"xla_gpu_graph_min_graph_size": 1, "xla_enable_command_buffers_during_profiling": True}


def our_launches(work, folder):
    """The profiler's events for our kernels. Its Python reader aborts on those from a graph."""
    with jax.profiler.trace(folder):
        jax.block_until_ready(work())
    trace = json.loads(gzip.decompress(next(folder.rglob("*.trace.json.gz")).read_bytes()))
    return [
        event
        for event in trace["traceEvents"]
        if "kernel_details" in event.get("args", {}) and "jax_topk" in event["name"]
    ]


def check_uses_that_sort(function, _, *more):
    """A dispatch of fewer choices is one launch."""
    programs.check_uses(function, 65, *more)


def products_in_cuda(rows, sizes):
    return programs.products(rows, sizes, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "check", "kernels"),
    [
        (programs.selections, programs.check_selections, ["top_k", "write_slices"]),
        (
            programs.merges,
            programs.check_merges,
            ["merge", "ranks", "top_k_mask", "filter_or_draw"],
        ),
        (
            programs.uses,
            programs.check_uses,
            ["top_k_mask", "filter_or_draw", "route", "dispatch_rows"],
        ),
        (programs.uses, check_uses_that_sort, ["group_slots", "dispatch_rows"]),
        (programs.chances, programs.check_chances, ["sum_pieces", "renormalise"]),
        (programs.reductions, programs.check_reductions, ["deal_slots", "sum_rows"]),
        (
            programs.reductions,
            functools.partial(programs.check_reductions, width=600),
            ["jax_topk_reduce_grouped", "backward"],
        ),
        (programs.products, programs.check_products, ["grouped_product", "grouped_outer"]),
        (products_in_cuda, programs.check_products, ["grouped_product", "grouped_outer"]),
    ],
    ids=[
        "selections",
        "merges",
        "uses",
        "uses that sort",
        "chances",
        "narrow reductions",
        "reductions",
        "products",
        "products in CUDA",
    ],
)
def test_kernels_are_captured_in_command_buffers_and_replayed(program, check, kernels, tmp_path):
    if program in (programs.reductions, programs.products) and jax.__version_info__ < (0, 11):
        pytest.skip("Triton kernels are captured from jax 0.11 on")
    if check is programs.check_products:
        skip_unless_it_multiplies(None if program is programs.products else "cuda")
    compiled = jax.jit(program, compiler_options=GRAPHS)
    check(compiled, 3, "gpu")
    ours = our_launches(lambda: [check(compiled, 3, "gpu", seed) for seed in (1, 2, 3)], tmp_path)
    assert all(any(kernel in event["name"] for event in ours) for kernel in kernels)
    assert [event for event in ours if not int(event["args"].get("cuda_graph_id", 0))] == []


def on_stream(number, function):
    has_function = "f" in inspect.signature(compute_on.compute_on).parameters
    annotate = compute_on.compute_on if has_function else compute_on.compute_on2
    return annotate(
        function, compute_type=f"gpu_stream:{number}", out_memory_spaces=jax.memory.Space.Device
    )


@pytest.mark.gpu
def test_two_streams_select_while_a_long_kernel_holds_the_chip(tmp_path):
    a, b = make_rows("normal", (4, 131072)), make_rows("normal", (1, 2**23))

    def select(k, is_sorted):
        # Not top_k itself: XLA cannot give a stream to a jit within a jit.
        return lambda x: select_rows(x, k, largest=True, is_sorted=is_sorted, implementation=None)[
            1
        ]

    def program(a, b, square):
        return (
            on_stream(1, select(2048, False))(a),
            on_stream(2, select(20000, True))(b),
            square @ square,
        )

    options = {"xla_gpu_experimental_stream_annotation": True, "xla_gpu_enable_command_buffer": ""}
    compiled = jax.jit(program, compiler_options=options)
    operands = jax.device_put((a, b, jnp.eye(8192)))
    want = oracle.top_k(a, 2048, sorted=False)[1], oracle.top_k(b, 20000)[1]
    for _ in range(10):
        jax.tree.map(oracle.assert_same_bits, compiled(*operands)[:2], want)
    assert len({event["tid"] for event in our_launches(lambda: compiled(*operands), tmp_path)}) >= 2


@pytest.mark.gpu
@pytest.mark.skipif(capability.visible() != {90}, reason="it needs a Hopper GPU")
def test_hoppers_products_run_even_from_a_build_for_an_older_gpu(monkeypatch):
    monkeypatch.setattr(capability, "is_hopper", lambda: True)  # Despite --compute-capability.
    programs.check_products(jax.jit(products_in_cuda), 13, "gpu")


ON_EIGHT_MOCK_GPUS = """
import re, jax
jax.config.update("jax_mock_gpu_topology", "1x8x1")
from tests.support import programs
from jax.sharding import AxisType, PartitionSpec as P
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((8,), ("a",), (kind,))
    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))
    counts, key = array((32,), "i4", "a"), array((2,), "u4")
    for program, operands in (
        (programs.selections, (array((32, programs.SELECTIONS_N), "f4", "a"), counts)),
        (programs.row_wise_uses, (array((32, programs.N), "f4", "a"), counts, key)),
        (programs.merges, (array((32, programs.N), "f4", "a"), counts, key)),
    ):
        with jax.set_mesh(mesh):
            text = jax.jit(program).lower(*operands).compile().as_text()
        assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text), text
        print(*re.findall(r'= \\(?\\w+\\[(\\d+).*custom_call_target="jax_topk', text))
"""


@pytest.mark.gpu
def test_a_batch_sharded_over_gpus_needs_no_collective():
    """It only compiles, for seven GPUs that are not there."""
    command = [sys.executable, "-c", ON_EIGHT_MOCK_GPUS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stdout.split() == ["4"] * 26  # Each of 13 calls has an eighth of the rows.


@needs_cuda_kernels
@pytest.mark.parametrize(
    ("devices", "is_manual", "bias_type"), [(1, False, "64"), (8, True, "64"), (8, False, "32x64")]
)
def test_a_routers_bias_is_repeated_only_where_xla_may_split_the_call(
    devices, is_manual, bias_type
):
    mesh = AbstractMesh((devices,), ("a",), (AxisType.Auto,))

    def route(x):
        return jax_topk.route(x, 4, **programs.ROUTER)

    function = (
        jax.shard_map(route, mesh=mesh, in_specs=P("a"), out_specs=P("a")) if is_manual else route
    )
    logits = jax.ShapeDtypeStruct((32, 64), np.float32, sharding=NamedSharding(mesh, P("a")))
    text = jax.jit(function).trace(logits).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "custom_call @jax_topk_route" in line)
    assert f", tensor<{bias_type}xf32>) ->" in call
    assert f'num_batch_dims = "{int(bias_type != "64")}"' in call
