"""Programs saved by jax.export."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from jax_topk._moe.reduce.reference import _sum_by_row
from tests import ROOT
from tests.support.expert_cases import Layer
from tests.support.implementations import on_gpu
from tests.support.inputs import make_rows
from tests.support.programs import (
    SELECTIONS_N,
    N,
    chances,
    check_chances,
    check_cuts,
    check_divisions,
    check_giant_cuts,
    check_merges,
    check_products,
    check_scores,
    check_selections,
    check_slopes,
    check_uses,
    cuts,
    divisions,
    merges,
    selections,
    uses,
)
from tests.support.triton_backends import skip_unless_it_multiplies

# The programs as they were first exported, for both platforms. Never make them again: they stand
# for those that users have saved.
SAVED = ROOT / "tests/saved"
platforms = pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])


def serialised(function, *types, **options):
    export = jax.export.export(
        jax.jit(function), disabled_checks=jax_topk.export_checks(), **options
    )
    return export(*types).serialize()


def serialised_program(name, platforms):
    (rows,) = jax.export.symbolic_shape("rows")
    n = SELECTIONS_N if name == "selections" else N
    types = [jax.ShapeDtypeStruct((rows, n), "f4"), jax.ShapeDtypeStruct((rows,), "i4")]
    if name == "selections":
        return serialised(selections, *types, platforms=platforms)
    programs = {
        "uses": uses,
        "merges": merges,
        "divisions": divisions,
        "cuts": cuts,
        "chances": chances,
    }
    return serialised(programs[name], *types, jax.ShapeDtypeStruct((2,), "u4"), platforms=platforms)


CHECKS = {
    "selections": check_selections,
    "uses": check_uses,
    "merges": check_merges,
    "divisions": check_divisions,
    "cuts": check_cuts,
    "chances": check_chances,
}


@pytest.mark.slow
@platforms
@pytest.mark.parametrize("name", CHECKS)
def test_a_symbolic_batch_round_trips(name, platform):
    saved = serialised_program(name, ["cuda" if platform == "gpu" else "cpu"])
    for rows in (1, 4):
        CHECKS[name](jax.export.deserialize(saved).call, rows, platform)


@platforms
@pytest.mark.parametrize("name", CHECKS)
def test_a_program_that_was_saved_still_runs(name, platform):
    (file,) = SAVED.glob(f"{name}-*.jaxexport")
    saved = bytearray(file.read_bytes())
    CHECKS[name](jax.export.deserialize(saved).call, 3, platform)


def test_every_ffi_target_is_called_by_a_saved_program():
    called = {"jax_topk_group_slots"}  # Only beside a Triton kernel, which is tied to one GPU.
    never_exported = "temper", "summarise", "products", "best_scores"
    called.update(f"jax_topk_{name}" for name in never_exported)
    for file in SAVED.glob("*.jaxexport"):
        text = jax.export.deserialize(bytearray(file.read_bytes())).mlir_module()
        called.update(re.findall(r"custom_call @(jax_topk_\w+)", text))
    modules = "".join(file.read_text() for file in ROOT.glob("c*/module.cc"))
    assert called == set(re.findall(r'"(jax_topk_\w+)"', modules))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax_topk.filter_logits(x, temperature=0.7),
        lambda x: jax_topk.dispatch(x, x.astype("i4"), 3).rows,
        lambda x: jax_topk.max_over_ranks(x, stacked=True),
    ],
    ids=["filter_logits", "dispatch", "max_over_ranks"],
)
def test_some_programs_for_a_cpu_are_saved_with_no_check_disabled(function):
    x = jax.device_put(make_rows("few values", (5, 4)), jax.devices("cpu")[0])
    jitted = jax.jit(function)
    assert "custom_call @jax_topk" in jitted.lower(x).as_text()
    saved = jax.export.export(jitted, platforms=["cpu"])(x)
    np.testing.assert_allclose(saved.call(x), jitted(x), rtol=1e-6)


def test_the_cpu_kernel_of_log_probs_stays_out_of_saved_programs():
    x = jax.device_put(make_rows("few values", (5, 4)), jax.devices("cpu")[0])
    jitted = jax.jit(lambda x: jax_topk.log_probs(x, jnp.arange(5)).chosen)
    assert "custom_call @jax_topk_summarise" in jitted.lower(x).as_text()
    saved = jax.export.deserialize(serialised(jitted, x, platforms=["cpu"]))
    assert "custom_call @jax_topk_summarise" not in saved.mlir_module()
    np.testing.assert_allclose(saved.call(x), jitted(x), rtol=1e-6)


def test_no_saved_program_holds_its_makers_paths():
    paths = re.compile(rb"(?<![\w./])/\w+/[\w./-]+\.py")
    assert [file.name for file in SAVED.iterdir() if paths.search(file.read_bytes())] == []


def weighted_sum(x, indices, weights):
    return (jax_topk.reduce_grouped(x, indices, weights) ** 2).sum()


def split_sum(x, indices):
    return (jax_topk.reduce_grouped(x, indices, split_axis=0) ** 2).sum()


def layer_in_parts(x, logits, up):
    weights, experts = jax_topk.route(logits, 2)
    sent = jax_topk.dispatch(x, experts, 4, capacity=x.shape[0] + 1)
    rows = jax_topk.grouped_matmul(sent.rows, up, sent.group_sizes, precision="highest")
    return (jax_topk.reduce_grouped(rows, sent.slots, weights) ** 2).sum()


def rows_for_each_expert(x, experts):
    return (jax_topk.dispatch(x, experts, 4, expert_capacity=x.shape[0] // 4 + 1).rows ** 2).sum()


def whole_layer(x, logits, up):
    weights, experts = jax_topk.route(logits, 2)
    options = {"capacity": x.shape[0], "precision": "highest"}
    return (jax_topk.expert_mlp(x, experts, weights, (up, up), up, **options) ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (weighted_sum, {"3, 8": "f4", "b, 2": "i4", "b, 2,": "f4"}),
        (weighted_sum, {"2 * b, 8": "f4", "3, b": "i4", "3, b,": "f4"}),
        (split_sum, {"b, 4, 8": "f4", "5, 2": "i4"}),
        (layer_in_parts, {"b, 8": "f4", "b, 4": "f4", "4, 8, 8": "f4"}),
        (rows_for_each_expert, {"b, 8": "f4", "b, 2": "i4"}),
        (whole_layer, {"b, 8": "f4", "b, 4": "f4", "4, 8, 8": "f4"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda", on_gpu("gpu", "gpu")])
def test_gradients_with_symbolic_sizes(platform, loss, shapes):
    scope, rng = jax.export.SymbolicScope(), np.random.default_rng(0)
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in shapes.items()
    ]
    step = jax.value_and_grad(loss, [i for i, x in enumerate(types) if x.dtype == "f4"])
    saved = serialised(
        step, *types, platforms=["cpu", platform.replace("gpu", "cuda")][platform == "cpu" :]
    )
    for b in (1, 13):
        sizes = [[eval(str(size), {"b": b}) for size in x.shape] for x in types]
        operands = [
            rng.uniform(-1, 4, s).astype(x.dtype) for s, x in zip(sizes, types, strict=True)
        ]
        placed = jax.device_put(operands, jax.devices("gpu" if platform == "gpu" else "cpu")[0])
        close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=0.5)
        jax.tree.map(close, jax.export.deserialize(saved).call(*placed), step(*placed))


@pytest.mark.parametrize("slots", [1, 2, 7, 64, 65])
def test_the_sum_without_atomics_takes_a_symbolic_count(slots):
    (count,) = jax.export.symbolic_shape("count")
    types = jax.ShapeDtypeStruct((count,), "i4"), jax.ShapeDtypeStruct((count, 3), "f4")
    saved = serialised(lambda *both: _sum_by_row(*both, 3, platform=None), *types)
    rows, terms = np.arange(slots, dtype="i4") ** 2 % 4, make_rows("few values", (slots, 3))
    want = (rows == np.arange(3)[:, None]) @ terms
    np.testing.assert_array_equal(jax.export.deserialize(saved).call(rows, terms), want)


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


@platforms
def test_saved_grouped_products_still_run(platform):
    if platform == "gpu":
        skip_unless_it_multiplies("cuda")
    saved = bytearray((SAVED / "products-0.2.0.jaxexport").read_bytes())
    check_products(jax.export.deserialize(saved).call, 12, platform)


@platforms
def test_saved_gradients_of_narrow_rows_still_run(platform):
    saved = bytearray((SAVED / "slopes-0.2.1.jaxexport").read_bytes())
    check_slopes(jax.export.deserialize(saved).call, platform)


@platforms
def test_a_saved_filter_of_a_giant_row_still_runs(platform):
    saved = bytearray((SAVED / "giant-cuts-0.2.3.jaxexport").read_bytes())
    check_giant_cuts(jax.export.deserialize(saved).call, platform)


@platforms
def test_a_saved_search_still_runs(platform):
    if platform == "gpu":
        skip_unless_it_multiplies("cuda")
    saved = bytearray((SAVED / "scores-0.2.0.jaxexport").read_bytes())
    check_scores(jax.export.deserialize(saved).call, platform)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case",
    [
        Layer("bf16", is_pair=True, bias="f32", residual="f32"),
        Layer("bf16", "e2m1", width=64, hidden=64, transposed=True, capacity=50),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_symbolic", [False, True])
@platforms
def test_a_layers_training_step_round_trips(platform, is_symbolic, case):
    own = {
        name: x
        for name, x in case.operands.items()
        if name in ("x", "experts", "weights", "residual")
    }
    shared = {name: x for name, x in case.operands.items() if name not in own}

    def step(own, dy):
        operands = shared | own
        wrt = {name: operands[name] for name in case.exact[1]}
        y, pull_back = jax.vjp(lambda wrt: case.run(None, **(operands | wrt)), wrt)
        return y, pull_back(dy)[0]

    types = jax.export.symbolic_args_specs((own, case.dy), "tokens, _" if is_symbolic else "...")
    saved = serialised(step, *types, platforms=["cuda" if platform == "gpu" else "cpu"])
    operands = jax.device_put((own, case.dy), jax.devices(platform)[0])
    case.check_all(*jax.export.deserialize(saved).call(*operands))
