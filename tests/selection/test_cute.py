"""The CuTe DSL kernel without a GPU: its own code runs in NumPy, and the DSL compiles it."""

import itertools
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_topk
from jax_topk._core import capability
from jax_topk._select.top_k.cute import call, networks
from jax_topk._select.top_k.cute.plan import choose_plan
from jax_topk._select.top_k.kernels import Operands, Options, top_k_kernel
from tests.support import numpy_warp, oracle
from tests.support.implementations import needs_cute
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows


def sorts(pairs, lists):
    lists = np.array(lists)
    for pair in pairs:
        lists[:, pair] = np.sort(lists[:, pair])
    return (np.diff(lists) >= 0).all()


@pytest.mark.parametrize("size", range(1, 17))
def test_the_networks_sort_all_zeros_and_ones(size):
    places = np.arange(size)
    assert sorts(networks.sorting_pairs(size), np.arange(2**size)[:, None] >> places & 1)
    hills = [(a <= places) & (places < b) for a in places for b in range(size + 1)]
    assert sorts(networks.bitonic_pairs(size), np.array(hills, int))


def check(x, k, *, planned_rows=None, mode="largest", is_sorted=True, window=()):
    options = {"largest": mode == "largest", "is_sorted": is_sorted, "is_ragged": bool(window)}
    plan = choose_plan(x.dtype, planned_rows, x.shape[-1], k, **options)
    got, warp = numpy_warp.run(plan, x, window)
    bounds = {"starts": window[0], "lengths": window[1] - window[0]} if window else {}
    want = oracle.top_k(x, k, mode=mode, sorted=is_sorted, **bounds)
    jax.tree.map(oracle.assert_same_bits, tuple(got), want)
    return warp


SHAPES = [
    *[(1, 1), (2, 1), (3, 3), (7, 2), (32, 4), (30, 10), (64, 17), (100, 100), (128, 128)],
    *[(256, 1), (256, 8), (255, 30), (512, 10), (1024, 32), (600, 512), (2050, 3), (4096, 200)],
]


@pytest.mark.sweep
@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_the_kernel_in_numpy(n, k):
    rng = np.random.default_rng(n)
    for dtype, planned_rows, is_ragged in itertools.product(NATIVE_TYPES, (1, None), (False, True)):
        x = np.concatenate([make_rows(kind, (2, n), dtype, rng.integers(999)) for kind in KINDS])
        ends = np.sort(rng.integers(-n // 4, n + 2 + n // 4, (2, len(x))).clip(0, n), 0)
        check(
            x,
            k,
            planned_rows=planned_rows,
            mode=rng.choice(["largest", "smallest"]),
            is_sorted=rng.random() < 0.6,
            window=tuple(ends.astype(np.int32)) if is_ragged else (),
        )


@pytest.mark.parametrize(("n", "k"), [(16, 1), (64, 6), (64, 64), (256, 8), (200, 20), (256, 32)])
@pytest.mark.parametrize("planned_rows", [1, None])
def test_one_pair_that_differs_in_its_lowest_bit(n, k, planned_rows):
    """A row has a warp to itself, so that no neighbour's doubt can rescue it."""
    rng = np.random.default_rng(0)
    x = np.stack([rng.permutation(n) + 1 for _ in range(4 * k)]).astype(F32)
    for number, row in enumerate(x):
        rank = min(k - 1 if number % 2 else number // 4, n - 2)
        first, second = np.sort(np.argsort(-row)[rank : rank + 2])
        row[second] = np.nextafter(row[first], np.inf)
    check(x.repeat(1 if planned_rows else 16, 0), k, planned_rows=planned_rows)


def test_a_winner_that_its_own_batch_dropped():
    x = np.arange(16, 0, -1, dtype=F32)[None]
    x[0, 3] = np.nextafter(x[0, 2], np.inf)
    check(x, 3)


def test_ordinary_rows_are_seldom_redone():
    resorted, redone = check(make_rows("normal", (1024, 256)), 8).branches
    assert resorted < 0.1
    assert redone < 0.05


@pytest.mark.parametrize("batch", [(), (2, 3), (0,)])
@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.int8)], ids=str)
def test_the_call_around_the_kernel(monkeypatch, batch, dtype):
    def launch(plan, rows, window):
        return [*map(jnp.asarray, numpy_warp.run(plan, np.asarray(rows), window)[0])]

    monkeypatch.setattr(call, "_dsl", lambda: types.SimpleNamespace(launch=launch))
    x = make_rows("bits", (*batch, 40), dtype)
    starts, lengths = jnp.full(batch, -3, jnp.int32), jnp.full(batch, 9, jnp.int32)
    options = Options(k=8, largest=True, is_sorted=True, implementation="cute")
    got = top_k_kernel(Operands(jnp.asarray(x), starts, lengths), options)
    jax.tree.map(oracle.assert_same_bits, got, oracle.top_k(x, 8, starts=-3, lengths=9))


def select(x, k=3, **options):
    return jax_topk.top_k(x, k, implementation="cute", **options)


def lowered(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def kernel_calls(text):
    return len(re.findall(r"custom_call @CuteDSLRT", text))


@pytest.mark.sweep
@needs_cute
@pytest.mark.parametrize(
    ("shape", "dtype", "k", "options"),
    [
        ((2, 2**16, 2**16, 256), F32, 8, {}),
        ((5, 1001), BF16, 20, {"sorted": False, "starts": 1}),
        ((9,), np.int8, 1, {"lengths": 4}),
    ],
)
def test_it_compiles(shape, dtype, k, options):
    text = lowered(lambda x: select(x, k, **options), jax.ShapeDtypeStruct(shape, dtype))
    assert kernel_calls(text) == 1


@needs_cute
def test_it_lowers_under_transformations_and_meshes():
    x = np.ones((8, 2, 16), F32)
    assert kernel_calls(lowered(jax.vmap(jax.grad(lambda x: select(x)[0].sum())), x)) == 1
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    sharded = jax.ShapeDtypeStruct(x.shape, np.int8, sharding=NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        for function in (select, jax.shard_map(select, out_specs=P("rows"))):
            assert kernel_calls(lowered(function, sharded)) == 1


@needs_cute
def test_a_symbolic_batch_is_exported():
    export = jax.export.export(
        jax.jit(select), platforms=["cuda"], disabled_checks=jax_topk.export_checks()
    )
    saved = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 16"), F32)).serialize()
    assert kernel_calls(jax.export.deserialize(saved).mlir_module()) == 1


def test_it_says_why_it_cannot_run(monkeypatch):
    with pytest.raises(ValueError, match=r"'cute' cannot run: it takes n <= 32768.*'sampled'"):
        lowered(select, np.ones(40000, F32))
    monkeypatch.delitem(sys.modules, "jax_topk._select.top_k.cute.dsl", raising=False)
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(ValueError, match=r"'cute' cannot run: .*install jax-topk's cute extra"):
        lowered(select, np.ones(11, F32))
    monkeypatch.setattr(capability, "visible", lambda: {75})
    with pytest.raises(ValueError, match=r"'cute' cannot run: .*compute capability 8.0"):
        lowered(select, np.ones(12, F32))
