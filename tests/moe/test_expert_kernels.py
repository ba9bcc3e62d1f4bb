"""Which kernel a grouped product gets, and the corners of each."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_topk import expert_mlp, export_checks, grouped_matmul, mx, swiglu_interleaved
from jax_topk._core import capability
from jax_topk._core import triton as runtime
from jax_topk._core.native import LIBRARIES
from jax_topk._moe.matmul import reference, tuning
from tests.support import float_oracle
from tests.support.expert_cases import LAYERS, MATMULS, Layer, Matmul, wide
from tests.support.implementations import on_gpu
from tests.support.inputs import BF16
from tests.support.lowered import SHARED_KIB, triton_kernels
from tests.support.oracle import assert_same_bits
from tests.support.triton_backends import needs_triton, running_on, skip_unless_it_multiplies

needs_compilers = pytest.mark.skipif(
    bool(runtime.why_missing() or LIBRARIES["cuda"].problem),
    reason=str(runtime.why_missing() or LIBRARIES["cuda"].problem),
)


def products_in(text):
    cuda = len(re.findall(r"custom_call @jax_topk_grouped_", text))
    return {"cuda": cuda, "xla": text.count("stablehlo.dot_general")}


def training(case, implementation=None, **options):
    return lambda: case.with_gradients(functools.partial(case.run, implementation, **options))


@pytest.mark.sweep
@needs_compilers
@pytest.mark.parametrize(
    ("architecture", "case", "cuda"),
    [
        (90, Matmul("bf16", transposed=True), 3),
        (90, Matmul("bf16", width=41), 0),
        (90, Matmul("bf16", sizes=(3000, 5)), 2),
        (90, Matmul("bf16", activation="swiglu"), 2),
        (90, Matmul("bf16", "e2m1", transposed=True, depth=64), 1),
        (90, Layer("f16", is_pair=True), 7),
        (90, Layer("bf16", activation="tanh"), 6),
        (90, Layer("bf16", activation="bend"), 5),
        (80, Layer("bf16"), 0),
    ],
    ids=str,
)
def test_every_product_is_in_a_kernel(lower_for, as_if_large, architecture, case, cuda):
    assert products_in(lower_for(architecture, training(case)).as_text()) == {
        "cuda": cuda,
        "xla": 0,
    }


@needs_compilers
@pytest.mark.parametrize(
    ("rows", "groups", "columns", "has_triton", "cuda"),
    [
        (64, 2, 256, True, 0),
        (64, 2, 256, False, 1),
        (2**14, 2, 256, True, 0),
        (2**15, 2, 256, True, 1),
        (512, 512, 256, True, 0),
        (64, 512, 256, True, 0),
        (2**15, 2, 128, True, 0),
        (2**20, 2, 128, True, 0),
    ],
)
def test_small_and_narrow_products_go_to_triton(
    lower_for, monkeypatch, rows, groups, columns, has_triton, cuda
):
    if not has_triton:
        monkeypatch.setattr(runtime, "why_missing", lambda: "it is not installed")
    operands = (
        jax.ShapeDtypeStruct(shape, BF16) for shape in [(rows, 256), (groups, 256, columns)]
    )
    text = lower_for(90, grouped_matmul, *operands, np.ones(groups, "i4")).as_text()
    assert products_in(text) == {"cuda": cuda, "xla": 0}


@needs_compilers
@pytest.mark.parametrize(("depth", "xla"), [(32, 0), (40, 1)])
def test_the_gradient_of_one_float32_matrix_is_xlas_unless_it_is_thin(lower_for, depth, xla):
    case = Matmul(sizes=(70,), depth=depth, width=72)
    assert products_in(lower_for(90, training(case)).as_text()) == {"cuda": 0, "xla": xla}


@needs_compilers
@pytest.mark.parametrize(("tokens", "xla"), [(2**10, 0), (2**15, 1)])
def test_one_float32_experts_second_product_is_xlas_if_it_is_large(lower_for, tokens, xla):
    shapes = (tokens, 256), (tokens, 1), (1, 256, 384), (1, 192, 256)
    x, weights, up, down = (jax.ShapeDtypeStruct(shape, "f4") for shape in shapes)
    layer = functools.partial(expert_mlp, activation=swiglu_interleaved())
    text = lower_for(90, layer, x, weights.update(dtype="i4"), weights, up, down).as_text()
    assert products_in(text) == {"cuda": 0, "xla": xla}


@needs_compilers
@pytest.mark.parametrize(("matrices", "cuda"), [(None, 0), ("e2m1", 2)])
def test_a_small_layer_goes_to_triton_unless_it_decodes(lower_for, matrices, cuda):
    case = Layer("bf16", matrices, width=64, hidden=256, bias="f32", transposed=True)
    text = lower_for(90, functools.partial(case.run, None)).as_text()
    assert products_in(text) == {"cuda": cuda, "xla": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["bf16", "f16"])
@pytest.mark.parametrize("sizes", [(1, 2), (40, 70), (700, 300)])
def test_plain_products_have_the_same_bits_in_both_kernels(sizes, kind, transposed):
    skip_unless_it_multiplies("cuda")
    case = Matmul(kind, sizes=sizes, depth=1032, width=264, transposed=transposed)
    assert_same_bits(case.run("triton", precision=None), case.run("cuda", precision=None))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Layer("bf16", tokens=300, width=1032, hidden=200, is_pair=True, bias="bf16"),
        Layer("f16", tokens=2, width=24, hidden=520, transposed=True, activation="gpt-oss"),
        Layer("bf16", tokens=70, width=8, hidden=16, bias="f32", activation="gpt-oss"),
        Layer("f16", width=136, hidden=72, bias="f16", activation="tanh"),
    ],
    ids=str,
)
def test_layers_have_the_same_bits_in_both_kernels(case):
    skip_unless_it_multiplies("cuda")
    (y, gradients), (want, wanted) = (training(case, name)() for name in ("triton", "cuda"))
    assert_same_bits(y, want)
    for name in ("x", "weights"):
        assert_same_bits(gradients[name], wanted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, np.dtype("f2")], ids=str)
@pytest.mark.parametrize("settings", [(), (1.702, 7.0, 1.0), (0.9993,)], ids=str)
def test_swiglu_of_every_gate_has_the_same_bits_in_both_kernels(settings, dtype):
    skip_unless_it_multiplies("cuda")
    x = np.zeros((2**16, 8), dtype)
    x[:, 0] = np.arange(2**16, dtype="u2").view(dtype)
    x[:, 1] = np.random.default_rng(0).normal(0, 99, len(x))
    up, down = np.eye(8, 16, dtype=dtype)[None], np.eye(8, dtype=dtype)[None]
    operands = x, np.zeros((len(x), 1), "i4"), np.ones((len(x), 1), "f4"), up, down
    layer = functools.partial(expert_mlp, *operands, activation=swiglu_interleaved(*settings))
    assert_same_bits(layer(implementation="triton"), layer(implementation="cuda"))


@needs_compilers
def test_tritons_swiglu_takes_the_instructions_that_give_those_bits(lower_for):
    case = Layer("bf16", activation="gpt-oss")
    kernels = triton_kernels(lower_for(90, functools.partial(case.run, "triton")))
    used = re.findall(r"\b((?:ex2|div|rcp|tanh)\.\w+)\S*\.f32", "".join(x.ptx for x in kernels))
    assert set(used) == {"ex2.approx", "div.full"}


@needs_compilers
def test_what_no_kernel_takes(lower_for):
    case = Matmul("bf16")
    assert products_in(lower_for(75, training(case)).as_text()) == {"cuda": 0, "xla": 3}
    for architecture, name, other, message in (
        (75, "triton", case, "it needs sm_80 or later"),
        (80, "cuda", case, "it needs a Hopper GPU"),
        (90, "cuda", Matmul(), "it works in bfloat16 or in float16 throughout"),
        (90, "cuda", Matmul("bf16", depth=9), "every width must be a multiple of 8"),
    ):
        with pytest.raises(ValueError, match=f"implementation='{name}' cannot run: {message}"):
            lower_for(architecture, training(other, name))


@needs_compilers
def test_vmap_makes_one_call_and_copies_no_weights(lower_for, as_if_large):
    mapped = jax.vmap(jax.vmap(grouped_matmul, (0, None, 0)), (0, None, None))
    operands = jnp.ones((2, 3, 9, 16), BF16), jnp.ones((5, 16, 24), BF16), jnp.ones((3, 5), int)
    text = lower_for(90, mapped, *operands).as_text()
    assert products_in(text) == {"cuda": 1, "xla": 0}
    assert "6x5x16x24" not in text


@pytest.mark.sweep
@needs_compilers
@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize(
    ("rows", "weights", "tokens", "precision"),
    [
        ("bfloat16", "bfloat16", 4096, None),
        ("bfloat16", "bfloat16", 64, None),
        ("float32", "float32", 4096, None),
        ("float32", "bfloat16", 4096, "highest"),
        ("bfloat16", "float4_e2m1fn", 4096, None),
    ],
)
def test_tritons_tiles_fit(lower_for, architecture, rows, weights, tokens, precision):
    matrices = jax.ShapeDtypeStruct((8, 1024, 1024), weights)
    if weights == "float4_e2m1fn":
        matrices = jax.eval_shape(mx.MXArray, matrices, np.zeros((8, 1024, 32), "u1"))

    def both(rows, matrices, sizes):
        options = {"transposed": True, "precision": precision, "implementation": "triton"}
        multiply = functools.partial(grouped_matmul, group_sizes=sizes, **options)
        if isinstance(matrices, mx.MXArray):
            y, pull_back = jax.vjp(lambda rows: multiply(rows, matrices), rows)
        else:
            y, pull_back = jax.vjp(multiply, rows, matrices)
        return y, pull_back(y)

    operands = jax.ShapeDtypeStruct((tokens, 1024), rows), matrices, np.ones(8, "i4")
    kernels = triton_kernels(lower_for(architecture, both, *operands))
    needed = [kernel.shared_bytes for kernel in kernels]
    assert len(needed) == (2 if weights == "float4_e2m1fn" else 3)
    assert 0 < max(needed) <= SHARED_KIB[architecture] << 10


@pytest.mark.parametrize("element", ["e2m1", "e4m3", "e5m2"])
def test_every_code_at_the_ends_of_the_scales(expert_backend, element):
    dtype, scale_bytes = (
        float_oracle.ELEMENTS[element],
        np.array([20, 120, 127, 129, 230, 255], "u1"),
    )
    codes = np.arange(16 if element == "e2m1" else 256, dtype="u1").view(dtype)
    # One code in each row, so that an infinity spoils no other.
    data = np.zeros((len(scale_bytes), len(codes), 64), dtype)
    data[:, np.arange(len(codes)), np.arange(len(codes)) * 5 % 64] = codes
    scales = np.broadcast_to(scale_bytes[:, None, None], (*data.shape[:2], 2))
    rows = np.ones((len(scale_bytes), 64), BF16)
    sizes, options = np.ones(len(rows), int), {"implementation": expert_backend.name}
    got = grouped_matmul(rows, mx.MXArray(data, scales), sizes, transposed=True, **options)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(got), float_oracle.dequantize(data, scales).sum(-1))


# Every height of a tile, alone and in clusters, and more groups than a warp holds.
HEIGHTS = (*range(0, 150, 7), 0, 144, 145, 288, 289, *[1] * 9)
HOPPER_CASES = [
    Matmul("bf16", sizes=HEIGHTS, depth=136, width=264, bias="bf16", spare=300),
    Matmul("f16", sizes=HEIGHTS, depth=72, width=8, transposed=True, bias="f32"),
    Matmul("bf16", sizes=(2500, 1, 0, 150, 700), depth=256, width=520, transposed=True, spare=-50),
    *(
        Matmul("bf16", element, HEIGHTS, depth=576, width=200, transposed=True, bias="f32")
        for element in ("e2m1", "e4m3", "e5m2")
    ),
    Layer("bf16", tokens=1500, width=264, hidden=136, bias="f32", activation="gpt-oss"),
    Layer("f16", tokens=500, experts=70, width=72, hidden=328, is_pair=True, transposed=True),
    Layer("bf16", tokens=800, width=64, hidden=2056, is_pair=True, bias="bf16", capacity=2100),
    Layer("bf16", "e2m1", 200, width=192, hidden=320, is_pair=True, transposed=True),
    Layer("bf16", "e4m3", 5, width=64, hidden=64, transposed=True, activation="fours"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", HOPPER_CASES, ids=str)
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_many_tiles(name, case):
    skip_unless_it_multiplies(name)
    case.check_all(*training(case, name)())


def check_small_integers(name, sizes, depth, width, types=("f4", "f4"), transposed=False):
    """Their sums are exact at any precision, so that no error can pass for rounding."""
    rng, count, ends = np.random.default_rng(0), sum(sizes), np.cumsum(sizes)[:-1]
    shapes = (count, depth), (len(sizes), depth, width), (count, width)
    rows, weights, dy = (rng.integers(-3, 4, shape).astype("f4") for shape in shapes)
    groups = list(zip(np.split(rows, ends), weights, np.split(dy, ends), strict=True))
    want = (
        np.concatenate([x @ matrix for x, matrix, _ in groups]),
        np.concatenate([by_y @ matrix.T for _, matrix, by_y in groups]).astype(types[0]),
        np.stack([x.T @ by_y for x, _, by_y in groups]).astype(types[1]),
    )

    @jax.jit
    def both(rows, weights, dy):
        def multiply(rows, weights):
            weights = weights.mT if transposed else weights
            return grouped_matmul(rows, weights, sizes, transposed=transposed, implementation=name)

        y, pull_back = jax.vjp(multiply, rows, weights)
        return y, *pull_back(dy)

    for got, right in zip(
        both(rows.astype(types[0]), weights.astype(types[1]), dy), want, strict=True
    ):
        np.testing.assert_array_equal(wide(got), wide(right))


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("types", [("f4", "f4"), (BF16, "f4"), ("f4", "f2")], ids=str)
@pytest.mark.parametrize("sizes", [(5000, 0, 3191), (40, 77, 3)])
def test_float32_products_that_fill_the_chip(sizes, types, transposed):
    skip_unless_it_multiplies("triton")
    check_small_integers("triton", sizes, 1028, 1024, types, transposed)


ALWAYS_TURNING = tuning.Tuning(max_unturned_multiplications=0, max_unturned_outer_multiplications=0)
turning_or_not = pytest.mark.parametrize(
    "tuned", [ALWAYS_TURNING, tuning.Tuning()], ids=["turned", "low tiles"]
)


@pytest.mark.gpu
def test_turned_and_low_tiles_give_the_same_bits(monkeypatch):
    skip_unless_it_multiplies("triton")
    case = Matmul(sizes=(170, 0, 261), depth=260, width=136)
    low = training(case, "triton")()
    monkeypatch.setitem(tuning._TABLE, 90, ALWAYS_TURNING)
    jax.clear_caches()
    jax.tree.map(assert_same_bits, training(case, "triton")(), low)


@needs_triton
@pytest.mark.slow
@turning_or_not
def test_float32_as_on_hopper(monkeypatch, tuned):
    monkeypatch.setitem(tuning._TABLE, 90, tuned)
    with running_on("triton", "cpu"):
        monkeypatch.setattr("jax_topk._moe.matmul.triton_launch.is_hopper", lambda: True)
        check_small_integers("triton", (70, 0, 61), 68, 44)


FOR_CUBLAS = [
    Matmul(depth=2050, width=9, bias="f32", activation="swiglu"),
    Matmul("bf16", sizes=(3, -1, 2**31 - 1), spare=9 - 2**31, depth=4096, transposed=True),
    Matmul(sizes=(70,), depth=72, bias="f32"),
    Layer(tokens=5, width=2048, hidden=8, is_pair=True, bias="f32"),
    Layer(tokens=30, k=2, experts=1, width=72, hidden=24, bias="f32"),
    Layer(tokens=30, k=1, experts=1, width=16, hidden=72, is_pair=True, bias="f32"),
]


@needs_compilers
@pytest.mark.parametrize(("rows", "depth", "xla"), [(16, 8192, 1), (16, 512, 0), (4096, 8192, 0)])
def test_a_few_long_sums_go_to_xla(lower_for, rows, depth, xla):
    operands = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(rows, depth), (2, depth, 64)])
    text = lower_for(90, grouped_matmul, *operands, np.ones(2, "i4")).as_text()
    assert products_in(text)["xla"] == xla
    assert "stablehlo.while" not in text


@needs_compilers
@pytest.mark.parametrize("capacity", [None, 30])
def test_symbolic_tokens_take_the_cuda_kernel_at_any_size(monkeypatch, capacity):
    case = Layer("bf16", capacity=capacity)
    own = {name: case.operands[name] for name in ("x", "experts", "weights")}
    monkeypatch.setattr(capability, "visible", lambda: {90})
    export = jax.export.export(
        jax.jit(lambda own: case.run(None, **own)),
        platforms=["cuda"],
        disabled_checks=export_checks(),
    )
    text = export(jax.export.symbolic_args_specs(own, "tokens, _")).mlir_module()
    assert products_in(text) == {"cuda": 1 if capacity else 2, "xla": 0}


@needs_compilers
@pytest.mark.parametrize("sides", ["m, 64, 32", "m, k, n", "0, 64, 32"])
def test_one_float32_matrix_is_exported(monkeypatch, sides):
    monkeypatch.setattr(capability, "visible", lambda: {90})
    m, k, n = jax.export.symbolic_shape(sides)
    operands = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(m, k), (1, k, n)])
    export = jax.export.export(jax.jit(grouped_matmul), platforms=["cuda"])
    assert export(*operands, np.ones(1, "i4")).out_avals[0].shape == (m, n)


@pytest.mark.sweep
@pytest.mark.parametrize("case", FOR_CUBLAS, ids=str)
@pytest.mark.parametrize("platform", ["cpu", on_gpu("gpu", "gpu")])
def test_a_few_long_sums_or_one_matrix(monkeypatch, platform, case):
    if platform == "cpu":
        monkeypatch.setattr(reference, "product", reference.dense_product)
    with running_on(None, platform):
        case.check_all(*training(case)())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [MATMULS[0], LAYERS[1]], ids=str)
def test_float32_takes_the_tensor_cores_by_default(case):
    skip_unless_it_multiplies("triton")
    error = np.abs(wide(case.run("triton", precision=None)) - case.exact[0]).max()
    assert 1e-5 < error / np.abs(case.exact[0]).max() < 5e-3


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("name", [None, "triton"])
def test_arrays_past_32_bit_offsets(name):
    skip_unless_it_multiplies(name)
    count, width = 2**21 + 8, 1024
    rows = jnp.zeros((count, width), BF16).at[-5:].set(jnp.arange(1, 6, dtype=BF16)[:, None])
    weights = jnp.stack([jnp.eye(width, dtype=BF16), 2 * jnp.eye(width, dtype=BF16)])
    multiply = functools.partial(grouped_matmul, rows, implementation=name)
    y, pull_back = jax.vjp(lambda weights: multiply(weights, [count - 3, 2]), weights)
    assert y[-6:, -1].tolist() == [0, 1, 2, 6, 8, 0]
    assert pull_back(y)[0][:, -1, -1].tolist() == [1 + 4, 18 + 32]


@pytest.mark.slow
@needs_compilers
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("axis_name", [None, "a"])
def test_on_a_mesh_each_device_runs_the_kernels(lower_for, as_if_large, architecture, axis_name):
    case = Layer("bf16", tokens=44, is_pair=True, bias="f32", capacity=axis_name and 5, devices=4)

    def layer(operands):
        return case.run(None, axis_name=axis_name, **operands)

    if axis_name:
        layer = jax.shard_map(layer, in_specs=P("a"), out_specs=P("a"))

    def step(operands):
        return case.with_gradients(lambda **own: jax.sharding.reshard(layer(own), P()), operands)

    with jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu")[:4])):
        text = lower_for(architecture, step, jax.device_put(case.operands, P("a"))).as_text()
    assert products_in(text) == {"cuda": 7 * (architecture == 90), "xla": 0}
    own_rows = 4 * 5 if axis_name else 11 * case.k
    assert re.search(rf"custom_call @\w*(triton|grouped_product).*<1x{own_rows}x24xbf16>", text)
