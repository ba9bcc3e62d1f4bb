"""Every way to run the Triton operations, behind one fixture."""

import concurrent.futures
import contextlib
import importlib.util
import types

import jax
import numpy as np
import pytest

from jax_topk._core import assembler, capability, choice
from jax_topk._core import triton as runtime
from jax_topk._moe import slots
from jax_topk._moe.matmul import primitive as matmul_primitive
from jax_topk._moe.reduce import tuning as reduce_tuning
from tests.support.inputs import BF16

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")


class HostTensor:
    """What Triton's interpreter needs of a tensor."""

    def __init__(self, array):
        self.array = array
        self.dtype = array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def wrapping_sum(self, block):
    """The interpreter's own refuses to overflow."""
    data = block.handle.data
    return self.to_tensor(data.sum(self.axis, data.dtype, keepdims=self.keep_dims), block.dtype)


def interpret(kernel, inputs, outputs, *, programs, spec, zeroed=(), in_place=0, **_):
    """`runtime.launch`, in Triton's interpreter."""
    import triton.language as tl
    from triton.runtime import interpreter

    def run(arrays):
        arrays = [np.zeros(1, "i4") if x is None else x for x in arrays]
        results = [np.zeros(1, "i4") if y is None else np.zeros(y.shape, y.dtype) for y in outputs]
        for number, result in enumerate(results):
            result.reshape(-1).view("u1")[:] = 0 if number in zeroed else 0xFF
        results[:in_place] = arrays[len(arrays) - in_place :]
        with contextlib.ExitStack() as undo, np.errstate(all="ignore"):
            # Triton expects to be imported for the interpreter alone; here it also compiles.
            patch = undo.enter_context(pytest.MonkeyPatch.context())
            undo.callback(interpreter._patch_lang(tl.max.fn).restore)
            patch.setattr(type(kernel), "__call__", call_interpreted)
            patch.setattr(tl.constexpr, "__rmod__", lambda self, n: n % self.value, raising=False)
            patch.setattr(tl.constexpr, "__add__", with_bare_tensors)
            patch.setattr(interpreter.ReduceOps, "sum", wrapping_sum)
            patch.setattr(interpreter, "_patch_lang_tensor", with_scalar_indices)
            patch.setattr(interpreter.InterpreterBuilder, "binary_op", with_boolean_results)
            patch.setattr(interpreter.InterpreterBuilder, "cast_impl", with_rounded_bfloat16)
            patch.setattr(interpreter.InterpreterBuilder, "create_dot", with_widened_bfloat16)
            executor = interpreter.GridExecutor
            patch.setattr(executor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs))
            patch.setattr(executor, "_restore_args_dev", lambda *_: None)
            interpreter.InterpretedFunction(kernel.fn)[(programs,)](
                *map(HostTensor, arrays + results), spec=spec
            )
        return [None if y is None else result for y, result in zip(outputs, results, strict=True)]

    def with_scalar_indices(tensor, scope, original=interpreter._patch_lang_tensor):
        """The interpreter's own cannot take a loop's bound from memory."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def with_boolean_results(*arguments, original=interpreter.InterpreterBuilder.binary_op):
        """Its own gives a comparison the operands' type, and so broadcasts it to integers."""
        result = original(*arguments)
        return type(result)(result.data, tl.int1) if result.data.dtype == bool else result

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return type(x)(x.data.view(BF16).astype("f4"), tl.float32)

    def with_rounded_bfloat16(self, x, to, original=interpreter.InterpreterBuilder.cast_impl):
        """It holds bfloat16 as integers, and its own cast cuts them off."""
        if to.scalar != tl.bfloat16:
            return original(self, widened(x), to)
        return type(x)(widened(x).data.astype(BF16).view("u2"), tl.bfloat16)

    def with_widened_bfloat16(
        self, a, b, *rest, original=interpreter.InterpreterBuilder.create_dot
    ):
        return original(self, widened(a), widened(b), *rest)

    def with_bare_tensors(constant, other, original=tl.constexpr.__add__):
        """A loop's counter is a constant here, and its own sum would wrap a tensor as one."""
        return other + constant if isinstance(other, tl.tensor) else original(constant, other)

    def call_interpreted(function, *args, **kwargs):
        if function.fn not in rewritten:
            rewritten[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
        return rewritten[function.fn](*args, **kwargs)

    def callback(arrays):
        return interpreter_thread.submit(run, jax.tree.map(np.array, arrays)).result()

    return jax.pure_callback(callback, list(outputs), list(inputs))


rewritten = {}
# Started here, because a thread of XLA's would flush subnormals.
interpreter_thread = concurrent.futures.ThreadPoolExecutor(1)
interpreter_thread.submit(int).result()


def with_triton_on_the_cpu(kernel, platform, original=choice._why_not_here):
    return original(
        kernel._replace(platform="cpu") if kernel.name == "triton" else kernel, platform
    )


@contextlib.contextmanager
def interpreting():
    """Makes `implementation="triton"` run on the CPU, by the paths for GPUs without float8."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_why_not_here", with_triton_on_the_cpu)
        patch.setattr(slots, "is_quicker_to_sort", lambda *_: True)
        patch.setattr(runtime, "launch", interpret)
        patch.setattr(runtime, "why_unusable", lambda: None)
        patch.setattr(assembler, "why_unassemblable", lambda: None)
        patch.setattr(capability, "visible", lambda: {80})
        # Small cases take the tiles of large ones, which a GPU's own small cases do not reach.
        patch.setitem(reduce_tuning._TABLE, 90, reduce_tuning.Tuning(min_warps=1))
        yield
    jax.clear_caches()


BACKENDS = [
    pytest.param(("xla", "cpu"), id="xla"),
    pytest.param(("triton", "cpu"), id="interpreted", marks=[needs_triton, pytest.mark.slow]),
    pytest.param(("xla", "gpu"), id="gpu-xla", marks=pytest.mark.gpu),
    pytest.param(("triton", "gpu"), id="gpu-triton", marks=pytest.mark.gpu),
]
# On Hopper, only the default reaches some CUDA kernels.
DEFAULT_ON_A_GPU = pytest.param((None, "gpu"), id="gpu", marks=pytest.mark.gpu)


@contextlib.contextmanager
def running_on(name, platform):
    is_interpreted = (name, platform) == ("triton", "cpu")
    with interpreting() if is_interpreted else contextlib.nullcontext():  # noqa: SIM117
        with jax.default_device(jax.devices(platform)[0]):
            yield types.SimpleNamespace(name=name, platform=platform, is_interpreted=is_interpreted)


@pytest.fixture(params=BACKENDS)
def backend(request):
    with running_on(*request.param) as chosen:
        yield chosen


def skip_unless_it_multiplies(implementation):
    if implementation == "cuda" and not capability.is_hopper():
        pytest.skip("it needs a Hopper GPU")
    if implementation in ("triton", None) and capability.compute_capability() < 80:
        pytest.skip("the grouped products' kernels need sm_80 or later")


@pytest.fixture
def as_if_large(monkeypatch):
    """On Hopper, the grouped products' default is then the CUDA kernel wherever that fits."""
    monkeypatch.setattr(matmul_primitive, "is_small", lambda *_: False)


@pytest.fixture(params=[*BACKENDS, DEFAULT_ON_A_GPU])
def expert_backend(request, as_if_large):
    if request.param[1] == "gpu":
        skip_unless_it_multiplies(request.param[0])
    with running_on(*request.param) as chosen:
        yield chosen
