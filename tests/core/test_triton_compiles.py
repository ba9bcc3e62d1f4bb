"""The Triton kernels, lowered for GPUs that need not be there."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_topk import Fused, mx, reduce_grouped
from jax_topk._core import capability
from jax_topk._core import triton as runtime
from tests.moe.test_expert_kernels import training
from tests.moe.test_reduce_gradients import FEW_SLOTS
from tests.support.expert_cases import MASKED_E4M3
from tests.support.lowered import machine_code, triton_kernels
from tests.support.reductions import GRADIENT_CASES, Reduction, covering, differentiable

pytestmark = pytest.mark.skipif(bool(runtime.why_missing()), reason=str(runtime.why_missing()))


@pytest.fixture(params=[75, 80, 90], ids="sm_{}".format)
def architecture(request, monkeypatch):
    monkeypatch.setattr(capability, "visible", lambda: {request.param})
    yield
    jax.clear_caches()


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(text):
    return len(re.findall(r"custom_call @\w*triton", text))


@pytest.mark.sweep
@pytest.mark.parametrize("case", covering(), ids=str)
def test_the_forward_pass_is_one_kernel(architecture, case):
    text = lowered(lambda x: case.run("triton", x=x), case.operands["x"])
    assert kernels_in(text) == 1
    assert "gather" not in text


def test_few_tokens_of_mx_splits_take_no_more_code_than_many():
    """The time to compile grows faster than the code."""
    x = mx.quantize(np.ones((10, 13, 64), "f4"), mx.Format("e4m3"))
    reduce = functools.partial(reduce_grouped, split_axis=0)
    few, many = (len(lowered(reduce, x, np.zeros((n, 11), "i4"))) for n in (9, 2**20))
    assert few < 1.5 * many


@pytest.mark.parametrize(
    "function",
    [
        training(MASKED_E4M3, "triton"),
        lambda: reduce_grouped(np.ones((9, 2060), jnp.float8_e4m3fn), np.zeros((27, 130), "i4")),
    ],
    ids=["a product deeper than its matrices", "more lanes than slots"],
)
def test_no_constant_is_converted_from_e4m3(lower_for, tmp_path, function):
    """ptxas can mistake it for another, such as the code of NaN."""
    kernels = triton_kernels(lower_for(90, function))
    code = "".join(machine_code(kernel, tmp_path) for kernel in kernels if "e4m3" in kernel.ptx)
    sources = re.findall(r"E4M3\.UNPACK_B R\d+, (\S+)", code)
    assert sources
    assert [source for source in sources if not re.match(r"U?R\d", source)] == []


MANY_SLOTS = [
    Reduction("bf16", tokens=500, out="bf16"),
    Reduction("e4m3", splits=3, activation="gpt-oss", scale=0.5, tokens=500),
]


@pytest.mark.sweep
@pytest.mark.parametrize("case", MANY_SLOTS + FEW_SLOTS + GRADIENT_CASES, ids=str)
def test_the_backward_pass(architecture, case):
    def backward(wrt, dy):
        return jax.vjp(lambda wrt: case.run("triton", **wrt), wrt)[1](dy)

    wrt = differentiable(case)
    text = lowered(backward, wrt, jnp.zeros(case.exact().shape, case.out_type))
    passes = bool(set(wrt) - {"residual"}) + (case in MANY_SLOTS) + bool(case.epilogue)
    assert kernels_in(text) == passes
    assert f"{case.tokens}x{case.slots}x{case.width}x" not in text, "a gathered [T, K, N] array"


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1"])
def test_quantize_and_dequantize(architecture, element):
    text = lowered(lambda x: mx.dequantize(mx.quantize(x, mx.Format(element))), np.ones((9, 70)))
    assert kernels_in(text) == 2


def test_vmap_makes_one_call():
    mapped = jax.vmap(jax.vmap(reduce_grouped, (None, 0)), (None, 0))
    text = lowered(mapped, np.ones((999, 64)), np.zeros((2, 3, 4, 5), int))
    assert kernels_in(text) == 1
    assert "x6x999x64x" not in text.replace("<", "x"), "the shared x was copied"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": Fused(jnp.tanh)}, "epilogue has no kernel"),
        ({"out_type": jnp.float8_e3m4}, "no kernel writes float8_e3m4"),
    ],
)
def test_what_no_kernel_takes(options, message):
    assert kernels_in(lowered(functools.partial(reduce_grouped, **options), np.ones((2, 2)))) == 0
    with pytest.raises(ValueError, match=f"implementation='triton' cannot run: {message}"):
        lowered(
            functools.partial(reduce_grouped, **options, implementation="triton"), np.ones((2, 2))
        )


def both_passes():
    """With so many slots, the last of the three kernels updates a buffer in place."""

    def both(x, indices, weights):
        y, pull_back = jax.vjp(lambda x, w: reduce_grouped(x, indices, w), x, weights)
        return y, pull_back(y)

    operands = jnp.ones((99, 512), "bfloat16"), jnp.zeros((600, 2), int), jnp.ones((600, 2))
    return jax.jit(both).trace(*operands).lower(lowering_platforms=("cuda",))


def test_each_parameter_is_given_its_own_buffer():
    kernels = triton_kernels(both_passes())
    assert len(kernels) == 3
    for kernel in kernels:
        assert len(set(kernel.pointer_types)) == 3
        assert kernel.pointer_types == kernel.buffer_types[: len(kernel.pointer_types)]


def test_compiling_leaves_the_environment_alone(architecture, monkeypatch):
    """A change to it can make another thread fail to start ptxas."""
    if triton_kernels(both_passes())[0].ptx_version == "8.0":
        pytest.skip("CUDA 12.0's ptxas needs a setting")
    jax.clear_caches()
    written = []
    monkeypatch.setattr(os, "putenv", lambda name, _: written.append(name))
    both_passes()
    assert written == []


def test_the_target_is_one_that_command_buffers_capture(architecture):
    text = both_passes().as_text()
    calls = [line for line in text.splitlines() if "custom_call @triton_kernel_call" in line]
    assert ["_ffi(" in call for call in calls] == [jax.__version_info__ >= (0, 11)] * 3
    assert ["output_operand_alias<" in call for call in calls] == [False, False, True]
