"""top_k_dot's memory, its kernels' plans, and its place on a mesh."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_topk import export_checks, top_k_dot
from jax_topk._core import triton as runtime
from jax_topk._search import chunks, tuning
from jax_topk._search.problem import Keys, Queries, Search
from tests.support import search_oracle
from tests.support.implementations import needs_cuda_kernels
from tests.support.inputs import BF16
from tests.support.lowered import SHARED_KIB, triton_kernels
from tests.support.oracle import assert_same_bits
from tests.support.search_oracle import make_search
from tests.support.triton_backends import skip_unless_it_multiplies

# Queries, keys, depth, heads and k.
LARGE = [
    (4096, 2**20, 128, None, 10),
    (16, 2**25, 384, None, 10),
    (2**20, 4096, 64, None, 8),
    (4096, 65536, 2304, None, 64),
    (8192, 131072, 128, 64, 2048),
    (1024, 2_000_000, 1024, None, 200),
    (4096, 500_000, 1001, None, 2),
    (1, 2**26, 4, None, 10),
    (3750, 65536, 1024, None, 4000),  # The most that is left unfused.
]


def types_of(count, n, depth, heads, dtype=BF16):
    lead = (count, heads) if heads else (count,)
    shapes = {"queries": (*lead, depth), "keys": (n, depth)} | (
        {"head_weights": lead} if heads else {}
    )
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def cpu_program(types, **options):
    """As it is saved, so that every product is XLA's."""
    search = jax.jit(functools.partial(top_k_dot, **options))
    save = jax.export.export(search, platforms=["cpu"], disabled_checks=export_checks())
    return save(**types).mlir_module()


def chunk_in(program):
    """The rows of its one product's operands."""
    (sizes,) = re.findall(r"dot_general.*: \(tensor<(\d+|\?)x.*, tensor<(\d+)x", program)
    return chunks.Chunk(*(int(size) if size.isdigit() else None for size in sizes))


@pytest.mark.sweep
@pytest.mark.parametrize("case", LARGE, ids=str)
@pytest.mark.parametrize("name", [None, "xla"])
@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_scratch_has_a_bound(case, name, platform):
    search = jax.jit(functools.partial(top_k_dot, k=case[-1], implementation=name))
    with jax.default_device(jax.devices(platform)[0]):
        memory = search.lower(**types_of(*case[:-1])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**30 + 4 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    "case",
    [
        (1, 2**23, 383, None),
        (16, 2**22, 1536, None),
        (2, 2**21, 512, 4),
        (64, 4_000_001, 255, None),
        (256, 600_000, 16, None),
        (4_000_000, 1000, 128, None),
        (2_000_000, 8, 1024, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_scratch_has_a_bound_in_float32(case, platform):
    search = jax.jit(functools.partial(top_k_dot, k=2, precision="highest"))
    with jax.default_device(jax.devices(platform)[0]):
        memory = search.lower(**types_of(*case, "f4")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**30


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=needs_cuda_kernels)])
def test_a_few_queries_copy_no_float32_keys(platform):
    search = jax.jit(functools.partial(top_k_dot, k=2, precision="highest"))
    program = search.trace(**types_of(16, 10**6, 1536, None, "f4"))
    assert "dynamic_slice" not in program.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("n", "is_whole"), [(200_000, True), (10**6, False)])
@pytest.mark.parametrize("count", [1, 4])
def test_a_cpu_takes_all_bfloat16_keys_if_a_float32_copy_would_fit(count, n, is_whole):
    chunk = chunk_in(cpu_program(types_of(count, n, 384, None), k=2))
    assert chunk.queries > 1
    assert (chunk.keys == n) == is_whole


@pytest.mark.parametrize(
    ("count", "dtype", "is_whole"), [(10**6, "f4", True), (10**5, BF16, True), (10**6, BF16, False)]
)
def test_a_cpu_takes_all_long_queries_for_a_few_keys(count, dtype, is_whole):
    chunk = chunk_in(cpu_program(types_of(count, 8, 1024, None, dtype), k=2))
    assert (chunk.queries == count) == is_whole


def test_a_cpu_stores_the_scores_once():
    search = jax.jit(functools.partial(top_k_dot, k=2))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = search.lower(**types_of(16, 10**5, 256, None, "f4")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.5 * 4 * 16 * 10**5


def test_a_cpu_keeps_chunks_to_skip_keys_outside_the_windows():
    program = cpu_program(types_of(1, 10**6, 128, None, "f4"), k=2, lengths=100)
    assert chunk_in(program).keys < 10**6 / 4


def test_a_symbolic_batch_leaves_room_to_rank_every_score():
    types = types_of(jax.export.symbolic_shape("b")[0], 600_000, 16, None, "f4")
    search = jax.jit(functools.partial(top_k_dot, k=10, implementation="xla"))
    program = jax.export.export(search, platforms=["cuda"])(**types).mlir_module()
    assert 8 * 4 * tuning.SYMBOLIC_QUERIES * chunk_in(program).keys < 2**30


def test_queries_that_fill_the_room_are_cut_before_the_keys():
    search = Search(Queries(np.empty((1, 4096, 1, 0))), Keys(np.empty((1, 32768, 0))))

    def size(_, chunk):
        return chunk.queries * (tuning.ROOM_BYTES // 4000 + chunk.keys)

    assert chunks.choose_chunk(search, 8, size, copies_keys=True).keys == 32768


@pytest.mark.parametrize("case", [(256, 50257, 768, 1000), (64, 20000, 2048, 400)], ids=str)
def test_queries_share_a_chunk_of_wide_keys(case):
    """With one query in a chunk, every key would be copied again for each."""
    assert chunk_in(cpu_program(types_of(*case[:-1], None), k=case[-1])).queries >= 64


def beams(queries, keys):
    return jax.vmap(jax.vmap(functools.partial(top_k_dot, k=8)), (0, None))(queries, keys)


def shared_queries(queries, keys):
    return jax.vmap(functools.partial(top_k_dot, queries, k=8))(keys)


@pytest.mark.parametrize(
    ("search", "shapes"),
    [
        (beams, [(16, 4, 2, 128), (4, 2**18, 128)]),
        (shared_queries, [(2**16, 1024), (16, 99, 1024)]),
        (jax.vmap(functools.partial(top_k_dot, k=2)), [(1024, 512, 1024), (1024, 4096, 1024)]),
    ],
)
def test_vmap_copies_no_whole_operand(search, shapes):
    lowered = jax.jit(search).lower(*(jax.ShapeDtypeStruct(shape, "f4") for shape in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**30


def test_beams_share_their_sequences_keys():
    queries, keys = (make_search(12, 100, 4)[name] for name in ("queries", "keys"))
    queries, keys = queries.reshape(3, 2, 2, 4), keys.reshape(2, 50, 4)
    got = beams(queries, keys)
    for i in range(2):
        want = search_oracle.top_k_dot(queries[:, i], keys[i], 8)
        jax.tree.map(lambda x, y, i=i: assert_same_bits(x[:, i], y), got, want)


def test_vmap_over_queries_shares_one_gradient_of_the_keys():
    def loss(keys, queries):
        return jax.vmap(lambda own: top_k_dot(own, keys, 2)[0])(queries).sum()

    keys, queries = np.ones((1000, 16), "f4"), np.ones((50, 3, 16), "f4")
    assert "50x1000x16" not in jax.jit(jax.grad(loss)).lower(keys, queries).as_text()


@pytest.mark.parametrize(
    ("count", "k", "stores_all"), [(50, 2, False), (50, 300, True), (2**20, 300, False)]
)
def test_the_backward_pass_takes_all_the_keys_only_if_many_win_and_they_fit(count, k, stores_all):
    def backward(operands):
        return with_gradients(lambda own: top_k_dot(k=k, **own), operands)[1]

    text = str(jax.make_jaxpr(backward)(types_of(count, 1000, 64, None, "f4")))
    assert (f"f32[{count},1000]" in text) == stores_all


needs_gpu_extra = pytest.mark.skipif(bool(runtime.why_missing()), reason=str(runtime.why_missing()))


# By default, on Hopper.
SCORED_ELSEWHERE = [LARGE[3], (200, 10**6, 301, None, 2)]
SCORED_ELSEWHERE += [(1500, 1000, 1008, None, 8), (167, 4704, 648, None, 8)]


def kernels_for(lower_for, architecture, case, dtype, **options):
    types = types_of(*case[:-1], dtype)
    program = lower_for(architecture, lambda own: top_k_dot(k=case[-1], **own, **options), types)
    return triton_kernels(program)


@pytest.mark.sweep
@needs_gpu_extra
@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize(
    ("case", "dtype", "kernels"),
    [
        (LARGE[0], BF16, ["keys", "members"]),
        (LARGE[1], BF16, ["keys", "members"]),
        (LARGE[3], "f4", ["keys", "members"]),
        (LARGE[4], BF16, ["heads"]),
        ((1, 9000, 512, 128, 64), "f4", ["heads"]),
        ((200, 10**6, 301, None, 2), BF16, ["keys", "members"]),
        ((2**20, 8192, 128, None, 2), BF16, ["keys", "members"]),
        ((2**20, 1000, 64, None, 1), "f4", ["best"]),
        ((2**20, 1000, 768, None, 1), BF16, ["best"]),
        ((256, 9000, 64, None, 64), "f4", ["keys"]),
        # In one wave, with more stages.
        ((1500, 1000, 1008, None, 8), BF16, ["keys"]),
        ((167, 4704, 648, None, 8), "f4", ["keys"]),
        # Groups pay neither for short rows nor for very many winners.
        ((10**5, 119, 32, None, 2), BF16, ["keys"]),
        ((10**5, 3, 32, None, 2), BF16, ["keys"]),
        ((10**6, 3, 8, None, 2), BF16, ["keys"]),
        ((1, 2**22, 8, None, 49), "f4", ["keys"]),
        # For k = 1 the kernel selects, but not for a few very short queries.
        ((3, 10**6, 2, None, 1), BF16, ["keys"]),
        ((3, 10**6, 64, None, 1), BF16, ["best"]),
        ((4, 84731, 127, None, 32), BF16, ["keys"]),
        ((55924, 6, 2400, None, 2), BF16, ["keys"]),
        ((10**5, 3, 96, 12, 2), BF16, ["heads"]),
        ((9000, 16, 128, 128, 2), BF16, ["heads"]),
        ((500, 65536, 32, None, 1200), BF16, ["keys"]),
    ],
    ids=str,
)
def test_tiles_fit(lower_for, architecture, case, dtype, kernels):
    name = "triton" if architecture == 90 and case in SCORED_ELSEWHERE else None
    found = kernels_for(lower_for, architecture, case, dtype, implementation=name)
    assert [each.name for each in found] == [f"jax_topk_score_{name}" for name in kernels]
    assert max(each.shared_bytes for each in found) <= SHARED_KIB[architecture] << 10


@pytest.mark.sweep
@needs_gpu_extra
@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize(
    "case",
    [LARGE[0], LARGE[1], (500, 65537, 64, None, 1200), LARGE[4], (99, 9000, 64, 128, 64)],
    ids=str,
)
def test_tiles_of_pieces_fit(lower_for, architecture, case):
    options = {"precision": "highest", "implementation": "triton"}
    found = kernels_for(lower_for, architecture, case, "f4", **options)
    assert max(each.shared_bytes for each in found) <= SHARED_KIB[architecture] << 10


@needs_gpu_extra
@pytest.mark.parametrize("architecture", [89, 90])
def test_only_hopper_takes_pieces_by_default(lower_for, architecture):
    found = kernels_for(lower_for, architecture, (9, 99, 16, None, 2), "f4", precision="highest")
    assert len(found) == (architecture == 90)


@needs_gpu_extra
@pytest.mark.parametrize(("depth", "kernels"), [(16, 0), (17, 1)])
def test_a_lone_short_query_takes_no_pieces(lower_for, depth, kernels):
    found = kernels_for(lower_for, 90, (1, 99, depth, None, 2), "f4", precision="highest")
    assert len(found) == kernels


@needs_gpu_extra
@pytest.mark.parametrize(
    ("count", "n", "depth", "kernels"),
    [(1, 999, 4, 0), (2, 999, 4, 1), (1, 999, 5, 1), (1, 2**22, 4, 0)],
)
def test_a_lone_query_of_a_few_entries_is_xlas(lower_for, count, n, depth, kernels):
    assert len(kernels_for(lower_for, 90, (count, n, depth, None, 2), BF16)) == kernels


@needs_gpu_extra
def test_a_lone_query_still_skips_many_keys_outside_its_window(lower_for):
    assert kernels_for(lower_for, 90, (1, 2**22, 4, None, 2), BF16, lengths=100)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "n", "depth"), [(2**22, 256, 768), (2**16, 8, 8192)])
def test_many_long_queries_are_not_copied(count, n, depth):
    skip_unless_it_multiplies(None)
    search = jax.jit(functools.partial(top_k_dot, k=2))
    program = search.lower(**types_of(count, n, depth, None)).compile().as_text()
    assert set(re.findall(rf"bf16\[(?:1,)?(\d+),(?:1,)?{depth}\]", program)) == {str(count), str(n)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "n", "depth", "heads", "k"),
    [
        (300, 100003, 128, None, 100),
        (1100, 300001, 128, None, 100),  # With no windows, this takes the tiles' peaks.
        (17, 2**20, 40, None, 10),
        (300, 100003, 25, None, 10),
        (130, 100003, 301, None, 10),
        (300, 100003, 301, None, 10),
        (37, 9001, 50, 8, 300),
        (513, 20000, 776, None, 32),
        (130, 300000, 264, None, 5),
        (37, 9001, 128, 64, 2048),
        (90001, 119, 24, None, 2),
        (90001, 3, 24, None, 2),
        (90001, 9, 8, None, 3),
        (9001, 3, 96, 12, 2),
        (2001, 16, 64, 100, 2),
        (1500, 1000, 1008, None, 8),  # In one wave.
        (1500, 1000, 1000, None, 8),
        (167, 4704, 648, None, 7),
        (90001, 1000, 24, None, 1),
        (9001, 1000, 264, None, 1),
        (700001, 3, 8, None, 2),  # In long, thin tiles.
        (3, 700001, 16, None, 40),
        (4, 84731, 127, None, 32),
        (30, 400001, 301, None, 2),
        (84731, 5, 207, None, 1),
        (20001, 6, 2400, None, 2),
        (700001, 256, 40, None, 9),  # In chunks of queries.
    ],
)
@pytest.mark.parametrize("dtype", [BF16, "f4"], ids=str)
def test_many_tiles(count, n, depth, heads, k, dtype):
    skip_unless_it_multiplies(None)
    operands = make_search(count, n, depth, heads, has_bias=True, dtype=dtype, most=1)
    some = np.arange(count)[:: -max(count // 5, 1)]
    own = {name: x if name in ("keys", "bias") else x[some] for name, x in operands.items()}
    for lengths in None, np.linspace(0, n, count).astype(int):
        got = top_k_dot(k=k, lengths=lengths, precision="highest", **operands)
        want = search_oracle.top_k_dot(
            k=k, lengths=None if lengths is None else lengths[some], **own
        )
        jax.tree.map(lambda x, y: assert_same_bits(x[some], y), got, want)


@pytest.fixture
def mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu")[:4])):
        yield


def with_gradients(search, operands):
    scores, pull_back, indices = jax.vjp(search, operands, has_aux=True)
    return (scores, indices), pull_back(jax.numpy.ones_like(scores))[0]


def assert_right(got, operands, k, **options):
    want = search_oracle.top_k_dot(k=k, **operands, **options)
    jax.tree.map(assert_same_bits, got[0], want)
    gradients = search_oracle.gradients(want[1], np.ones(want[1].shape), **operands)
    jax.tree.map(np.testing.assert_array_equal, got[1], gradients)


def specs(operands, *sharded):
    return {name: P("a") if name in sharded else P() for name in operands}


@pytest.mark.parametrize("heads", [None, 2])
@pytest.mark.parametrize(
    "options", [{}, {"lengths": np.arange(8) * 7, "starts": 3, "sorted": False}]
)
def test_keys_split_over_devices(mesh, either_backward_pass, heads, options):
    operands = make_search(8, 48, 4, heads, has_bias=True)
    placed = specs(operands, "keys", "bias")

    @jax.shard_map(in_specs=(placed,), out_specs=P())
    def search(own):
        return top_k_dot(k=15, axis_name="a", **own, **options)

    assert_right(
        jax.jit(with_gradients, static_argnums=0)(search, jax.device_put(operands, placed)),
        operands,
        15,
        **options,
    )


@pytest.mark.parametrize("heads", [None, 2])
def test_queries_stay_where_they_are(mesh, either_backward_pass, heads):
    operands, lengths = make_search(8, 48, 4, heads, has_bias=True), np.arange(8) * 7
    placed = jax.device_put(operands, specs(operands, "queries", "head_weights"))
    search = jax.jit(lambda own: top_k_dot(k=5, lengths=lengths, **own))
    text = search.lower(placed).compile().as_text()
    assert not any(name in text for name in ("all-gather", "all-reduce", "all-to-all"))
    got = jax.jit(with_gradients, static_argnums=0)(search, placed)
    assert [jax.typeof(x).sharding.spec for x in got[0]] == [P("a", None)] * 2
    assert_right(got, operands, 5, lengths=lengths)


@pytest.mark.parametrize("count", [1, 300])
def test_export_with_a_symbolic_batch(count):
    operands = make_search(count, 50, 4, 2)
    types = types_of(jax.export.symbolic_shape("b")[0], 50, 4, 2, "f4")
    function = jax.jit(functools.partial(with_gradients, lambda own: top_k_dot(k=3, **own)))
    saved = jax.export.export(function, disabled_checks=export_checks())(types)
    assert_right(saved.call(operands), operands, 3)
