"""The CUDA kernel that scores a search's keys on Hopper."""

import functools

import jax
import numpy as np
import pytest

from jax_topk import top_k_dot
from jax_topk._core import triton as runtime
from jax_topk._core.native import LIBRARIES
from jax_topk._search import chunks, tuning
from tests.project.test_package import python
from tests.search.conftest import AS_IF_LARGE
from tests.search.test_search_at_scale import types_of
from tests.support import search_oracle
from tests.support.inputs import BF16
from tests.support.oracle import assert_same_bits
from tests.support.search_oracle import make_search
from tests.support.triton_backends import skip_unless_it_multiplies

CALL = "custom_call @jax_topk_scores"
MISSING = runtime.why_missing() or LIBRARIES["cuda"].problem
BUSY = 4096, 32768, 768, None

# The size of a group, and whether the scores are stored.
WAYS = [(0, True), (8, True), (16, False), (32, True)]


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
@pytest.mark.parametrize(
    ("architecture", "types", "options", "is_used"),
    [
        (90, types_of(*BUSY), {}, True),
        (90, types_of(*BUSY, "f4"), {}, True),
        (90, types_of(4096, 32768, 1001, None), {}, True),  # Once it is padded.
        (90, types_of(1500, 1001, 1000, None), {}, True),
        (90, types_of(1500, 1000, 1008, None), {}, False),
        (90, types_of(137, 91_550, 384, None), {}, True),
        (90, types_of(70, 200_001, 512, None), {}, False),
        (89, types_of(*BUSY), {}, False),
        (90, types_of(*BUSY), {"implementation": "triton"}, False),
        (90, types_of(*BUSY), {"lengths": 100}, False),
        (90, types_of(*BUSY, "f4"), {"precision": "highest"}, False),
        (90, types_of(*BUSY) | {"keys": types_of(*BUSY, "f2")["keys"]}, {}, False),
        (90, types_of(4096, 32768, 768, 2), {}, False),
        (90, types_of(4096, 32768, 300, None), {}, False),
        (90, types_of(4096, 32768, 128, None), {}, False),
        (90, types_of(16, 10**6, 768, None), {}, False),
        (90, types_of(1024, 1024, 768, None), {}, False),
    ],
)
def test_what_it_takes(lower_for, architecture, types, options, is_used):
    program = lower_for(architecture, lambda own: top_k_dot(k=32, **own, **options), types)
    assert (CALL in program.as_text()) == is_used


def test_it_may_be_exported_before_any_search_has_run():
    assert (
        "jax_topk_scores" in python("-c", "import jax_topk as j; print(j.export_checks())").stdout
    )


def take_way(monkeypatch, group, stores_scores):
    skip_unless_it_multiplies("cuda")
    from jax_topk._search import triton_launch

    def choose(*arguments, usual=triton_launch.choose_plan):
        plan = usual(*arguments)
        way = plan.shape, group, stores_scores
        return type(plan)(*way, on_hopper=True) if arguments[-1].implementation is None else plan

    monkeypatch.setattr(triton_launch, "choose_plan", choose)
    monkeypatch.setitem(tuning._TABLE, 90, AS_IF_LARGE._replace(max_lone_depth_for_xla=0))
    jax.clear_caches()


@pytest.fixture(params=WAYS, ids=str)
def way(request, monkeypatch):
    take_way(monkeypatch, *request.param)
    yield
    jax.clear_caches()


def run(function, operands):
    lowered = jax.jit(function).lower(operands)
    assert CALL in lowered.as_text()
    return lowered.compile()(operands)


def check(operands, k):
    got = run(lambda own: top_k_dot(k=k, **own), operands)
    jax.tree.map(assert_same_bits, got, search_oracle.top_k_dot(k=k, **operands))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "n", "depth", "dtype"),
    [
        (131, 300, 200, "f2"),  # One consumer has no turn, and there is no cluster.
        (1, 512, 4, "f4"),
        (5000, 1100, 72, BF16),  # Tiles of 128 queries in bands, and an idle block.
        (500, 16300, 36, "f4"),
        (2200, 2050, 8, BF16),
        (190, 60000, 520, "f2"),  # Tiles of 192, with more steps than stages.
        (2100, 3000, 200, "f4"),  # Those in bands.
        (6500, 1100, 1704, BF16),  # Tiles of 256, likewise.
    ],
    ids=str,
)
def test_tiles(way, count, n, depth, dtype):
    check(make_search(count, n, depth, has_bias=count % 2, dtype=dtype), 5)


@pytest.mark.gpu
def test_zeros_infinities_and_nans(way):
    operands = make_search(70, 333, 8, has_bias=True, dtype=BF16, most=1)
    operands["keys"][[5, 200, 332], 0] = np.inf, -np.nan, -np.inf
    operands["bias"][:], operands["bias"][77] = -np.inf, -np.nan
    operands["bias"][[9, 10, 150]], operands["keys"][9:11] = -0.0, -0.0
    check(operands, 10)


@pytest.mark.gpu
def test_a_key_from_the_chunk_before_hides_no_winner(way, monkeypatch):
    monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(200, 701))
    operands = make_search(333, 1303, 8, has_bias=True, dtype=BF16)
    operands["bias"][690:740] += 6  # The last chunk's first new key is in the middle of a group.
    check(operands, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("mapped", [["keys"], ["bias"], ["queries", "keys", "bias"]])
def test_vmap(way, mapped):
    examples = [make_search(130, 500, 8, has_bias=True, seed=i) for i in range(3)]
    search_oracle.check_mapped(run, examples, mapped, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, "f2", "f4"], ids=str)
def test_it_rounds_as_triton_does(way, dtype):
    """Triton scores the best groups again, and must find the maxima that chose them."""
    rng = np.random.default_rng(0)
    operands = make_search(250, 16300, 328, has_bias=True)
    operands = jax.tree.map(lambda x: rng.standard_normal(x.shape, "f4").astype(dtype), operands)
    search = functools.partial(top_k_dot, k=20)
    want = search(implementation="triton", **operands)
    jax.tree.map(assert_same_bits, run(lambda own: search(**own), operands), want)
