"""Tokens and experts on several devices: eight in this process, and one in each of two."""

import functools
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import ROOT
from tests.support.expert_cases import Layer, Matmul
from tests.support.expert_oracle import assert_close
from tests.support.triton_backends import interpreting, needs_triton

PER_TOKEN = ("x", "experts", "weights", "residual")
COLLECTIVE = r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    with jax.set_mesh(made := make_mesh(request.param)):
        yield made


@pytest.fixture
def explicit():
    with jax.set_mesh(made := make_mesh(AxisType.Explicit)):
        yield made


def over_devices(case, axis_name, implementation=None, **options):
    def own_part(operands):
        return case.run(implementation, axis_name=axis_name, **operands)

    mapped = jax.shard_map(own_part, in_specs=P(axis_name), out_specs=P(axis_name), **options)
    return lambda **operands: mapped(operands)


def check_split(case, function, spec=P("a")):  # noqa: B008
    def placed(**operands):
        return jax.sharding.reshard(function(**operands), P())

    is_explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes)
    operands = jax.device_put(case.operands, spec)
    case.check_all(*case.with_gradients(placed if is_explicit else function, operands))


def collectives(function, *operands):
    return set(re.findall(COLLECTIVE, jax.jit(function).lower(*operands).compile().as_text()))


SPLIT = functools.partial(Layer, tokens=48, experts=16, bias="f32", residual="f32")


# A device has 6 or 12 tokens of 3 choices, so these go by choice, by token, and drop nothing.
@pytest.mark.sweep
@pytest.mark.parametrize("capacity", [None, 0, 2, 5, 12, 99])
@pytest.mark.parametrize(("axis_name", "devices"), [("a", 4), (("a", "b"), 8)], ids=["4", "8"])
def test_experts_on_many_devices(mesh, axis_name, devices, capacity):
    case = SPLIT(capacity=capacity, devices=devices, is_pair=devices == 4)
    check_split(case, over_devices(case, axis_name), P(axis_name))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 4])
def test_without_shard_maps_checks(mesh, capacity):
    case = SPLIT(capacity=capacity, devices=4)
    check_split(case, over_devices(case, "a", check_vma=False))


@pytest.mark.slow
def test_quantised_experts_and_narrow_tokens(mesh):
    case = Layer("bf16", "e2m1", 48, experts=16, transposed=True, capacity=4, devices=8)
    check_split(case, over_devices(case, ("a", "b")), P(("a", "b")))


@needs_triton
@pytest.mark.slow
def test_the_interpreted_kernels_inside_shard_map(explicit):
    case = SPLIT(capacity=4, devices=4)
    with interpreting():
        check_split(case, over_devices(case, "a", "triton", check_vma=False))


def test_forward_mode_over_devices(explicit):
    case = SPLIT(capacity=4, devices=4)
    operands, function = jax.device_put(case.operands, P("a")), over_devices(case, "a")
    x = operands.pop("x")
    tangent = jax.jit(lambda x: jax.jvp(lambda x: function(x=x, **operands), (x,), (x,))[1])(x)
    want = (case.exact[1]["x"] * case.operands["x"]).sum(1)
    assert_close((np.asarray(tangent) * case.dy).sum(1), want, 1e-5)


def test_traffic_and_memory_follow_the_capacity(explicit):
    case = Layer(tokens=4000, experts=16, capacity=7, devices=4)
    function, operands = over_devices(case, "a"), jax.device_put(case.operands, P("a"))
    text = jax.jit(lambda: case.with_gradients(function, operands)).lower().as_text()
    sent = re.findall(r'"stablehlo.all_to_all".*?: \(tensor<(\d+)x', text)
    assert set(sent) == {"28"}
    assert len(sent) >= 8
    assert f"3000x{case.width}x" not in text
    assert "stablehlo.all_gather" not in text


def test_no_copy_of_the_tokens_is_kept_across_devices(explicit):
    case = Layer(tokens=64, experts=16, width=512, hidden=2, capacity=8, devices=4)
    function, operands = over_devices(case, "a"), jax.device_put(case.operands, P("a"))
    pull_back = jax.vjp(lambda x: function(**(operands | {"x": x})), operands["x"])[1]
    extra = sum(x.size for x in jax.tree.leaves(pull_back))
    extra -= sum(x.size for x in jax.tree.leaves(operands))
    assert 0 < extra < case.tokens * case.width / 8


def with_tokens_on(spec, operands):
    return {
        name: jax.device_put(x, spec if name in PER_TOKEN else P()) for name, x in operands.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P("a"), P(("a", "b"))], ids=str)
def test_tokens_stay_where_they_are(explicit, spec):
    case = SPLIT()
    operands = with_tokens_on(spec, case.operands)

    def scanned(x, **operands):
        return jax.lax.scan(lambda x, _: (case.run(None, x=x, **operands), None), x, length=1)[0]

    assert collectives(lambda operands: scanned(**operands), operands) == set()
    assert scanned(**operands).sharding.is_equivalent_to(operands["x"].sharding, 2)
    case.check_all(
        *case.with_gradients(lambda **o: jax.sharding.reshard(scanned(**o), P()), operands)
    )
    loss = jax.grad(lambda o: scanned(**(operands | o)).sum())
    assert collectives(loss, {name: operands[name] for name in case.exact[1]}) == {"all-reduce"}


@pytest.mark.sweep
@pytest.mark.parametrize("capacity", [None, 70])
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, "b"), P()], ids=str)
def test_any_placement(mesh, spec, capacity):
    case = SPLIT(capacity=capacity)
    operands = jax.device_put(case.operands, P("b")) | {
        "x": jax.device_put(case.operands["x"], spec)
    }
    y = jax.jit(lambda operands: case.run(None, **operands))(operands)
    assert jax.typeof(y) == jax.typeof(operands["x"])
    assert_close(y, case.exact[0], 1e-5)


@pytest.mark.slow
def test_with_no_current_mesh_and_under_vmap():
    case, mesh = SPLIT(), make_mesh(AxisType.Explicit)
    sharding = NamedSharding(mesh, P("b", "a"))
    batch = {n: jax.device_put(case.operands[n].reshape(2, 24, -1), sharding) for n in PER_TOKEN}
    y = case.run(None, **batch)
    assert y.sharding.is_equivalent_to(sharding, 3)
    assert_close(y, case.exact[0].reshape(y.shape), 1e-5)

    def loss(up, x):
        own = batch | {"x": x}
        y = jax.vmap(lambda own: case.run(None, up=up, **own))(own)
        return (y * case.dy.reshape(y.shape)).sum()

    assert collectives(jax.vmap(lambda own: case.run(None, **own)), batch) == set()
    with jax.set_mesh(mesh):
        dup, dx = jax.jit(jax.grad(loss, (0, 1)))(jnp.asarray(case.operands["up"]), batch["x"])
    assert_close(dup, case.exact[1]["up"], 1e-5)
    assert_close(dx, case.exact[1]["x"].reshape(dx.shape), 1e-5)


@pytest.mark.slow
def test_a_mesh_that_also_has_automatic_axes():
    case, cpus = SPLIT(), jax.devices("cpu")
    with jax.set_mesh(
        jax.make_mesh((4, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto), devices=cpus)
    ):
        operands = with_tokens_on(P("a"), case.operands)
        case.check_all(
            *case.with_gradients(
                lambda **o: jax.sharding.reshard(case.run(None, **o), P()), operands
            )
        )
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        check_split(case, over_devices(case, "a", axis_names={"a"}))


@pytest.mark.sweep
def test_grouped_matmul_of_sharded_operands(mesh):
    case = Matmul(bias="f32", activation="swiglu")
    operands = jax.device_put(case.operands, P("a"))
    case.check_all(*case.with_gradients(functools.partial(case.run, None), operands))


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.expert_process", str(port), str(rank)],
            cwd=ROOT,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        assert "3 layers are right on 2 processes" in output, output
