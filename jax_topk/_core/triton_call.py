"""The one place that imports jax-triton, which only the GPU extras install.

It drives Triton's compiler through private interfaces, so only known pairs of the two are used.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk._core.primitive import define_primitive

PLAIN_TARGET, FFI_TARGET = "triton_kernel_call", "triton_kernel_call_ffi"
_OLD, _NEW = "0.3.1", "0.4.1"
_TRITONS_FOR = {_OLD: ("3.6", "3.7", "3.8", "3.9"), _NEW: ("3.7", "3.8", "3.9")}
_PTX_OF_CUDA_12_0 = 80
_INSTALL = "install jax-topk's cuda12 or cuda13 extra"

_compiling = threading.Lock()


class Launch(NamedTuple):
    """`kernel(*inputs, *outputs, spec)`, as `triton.launch` describes it."""

    kernel: Any
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    spec: Any
    programs: int
    warps: int
    stages: int
    registers: int | None
    zeroed: tuple[int, ...]
    in_place: int
    capability: int
    ptx_version: int


_importing = threading.Lock()  # Several threads may lower their first calls at once.


@functools.cache
def _jax_triton() -> Any:
    # Importing it blanks this variable, which other users of Triton in the process rely on.
    with _importing:
        cache = os.environ.get("TRITON_CACHE_DIR")
        try:
            return importlib.import_module("jax_triton")
        finally:
            os.environ.pop("TRITON_CACHE_DIR", None)
            if cache is not None:
                os.environ["TRITON_CACHE_DIR"] = cache


@functools.cache
def why_unusable() -> str | None:
    try:
        version = importlib.metadata.version("jax-triton")
        triton = ".".join(importlib.import_module("triton").__version__.split(".")[:2])
        if triton not in _TRITONS_FOR.get(version, ()):
            return f"jax-triton {version} with triton {triton} is not supported; {_INSTALL}"
        if not hasattr(_jax_triton().triton_lib.triton_kernel_call_lib, "TritonKernel"):
            return f"jax-triton finds no CUDA plugin for this jax; {_INSTALL}"
    except ImportError as error:
        return f"jax-triton cannot be imported ({error}); {_INSTALL}"
    return None


def _call(launch: Launch, *operands: jax.Array, **options: Any) -> Any:
    return _jax_triton().triton_call(
        *operands,
        kernel=launch.kernel,
        grid=launch.programs,
        name=launch.kernel.__name__,
        num_warps=launch.warps,
        num_stages=launch.stages,
        compute_capability=launch.capability,
        zeroed_outputs=launch.zeroed,
        spec=launch.spec,
        **options,
    )


@contextlib.contextmanager
def _backend_options(options: dict[str, Any]) -> Iterator[None]:
    """The old release has no way to pass most of them."""
    backend = importlib.import_module("triton.backends.nvidia.compiler").CUDABackend
    parse = backend.parse_options
    backend.parse_options = lambda self, given: parse(self, given | options)
    try:
        yield
    finally:
        backend.parse_options = parse


def _lower_old(ctx: Any, operands: Sequence[Any], launch: Launch, options: dict[str, Any]) -> Any:
    aliases = {len(operands) - launch.in_place + i: i for i in range(launch.in_place)}
    call = functools.partial(
        _call,
        launch,
        out_shape=launch.outputs,
        input_output_aliases=aliases,
        enable_fp_fusion=options["enable_fp_fusion"],
    )
    with _backend_options(options):
        results = mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
    # Command buffers can capture only the FFI target, which jax 0.11 brought. Both targets take
    # the same description of the kernel.
    plain_call = results[0].owner
    if jax.__version_info__ < (0, 11) or "backend_config" not in plain_call.attributes:
        return results
    description = ir.StringAttr(plain_call.attributes["backend_config"]).value_bytes
    plain_call.erase()
    rule = jax.ffi.ffi_lowering(FFI_TARGET, operand_output_aliases=aliases)
    return rule(ctx, *operands, opaque=description)


def _lower_new(ctx: Any, operands: Sequence[Any], launch: Launch, options: dict[str, Any]) -> Any:
    def call(*inputs: jax.Array) -> Any:
        if not (count := launch.in_place):
            return _call(launch, *inputs, out_type=launch.outputs, backend_options=options)
        # The kernel is given the operands and then the results, and this release counts an aliased
        # output among the first. So those must be the last operands, and the last results too.
        # An input's own place is filled by another operand, or XLA would copy the buffer.
        others = launch.outputs[count:]
        results = _call(
            launch._replace(zeroed=tuple(place - count for place in launch.zeroed)),
            *(*inputs[:-count], *inputs[:1] * count, *inputs[-count:]),
            out_type=(*others, *launch.outputs[:count]),
            input_output_aliases={len(inputs) + i: len(others) + i for i in range(count)},
            backend_options=options,
        )
        return *results[-count:], *results[:-count]

    with warnings.catch_warnings():
        # It would have mutable references instead, which a lowering cannot hold.
        warnings.filterwarnings("ignore", "(input_output_aliases|zeroed_outputs) is deprecated")
        return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    # Fusing is left to the kernels, so that a row's rounding cannot depend on the tile.
    options = {
        "enable_fp_fusion": False,
        "ptx_version": launch.ptx_version,
        "maxnreg": launch.registers,
    }
    lower = _lower_old if _jax_triton().__version__ == _OLD else _lower_new
    with _compiling, contextlib.ExitStack() as changes:  # They are to the whole process's state.
        # For sm_90, CUDA 12.0's ptxas can crash on the line numbers of inlined functions. Only then
        # is this set: it writes to the environment, which can break another thread's compilation.
        if launch.ptx_version == _PTX_OF_CUDA_12_0:
            settings = importlib.import_module("triton.knobs").compilation
            changes.enter_context(settings.scope())
            settings.disable_line_info = True
        return lower(ctx, operands, launch, options)


def _result_types(*_: Any, launch: Launch) -> list[Any]:
    return [jax.core.ShapedArray(output.shape, output.dtype) for output in launch.outputs]


triton_call_p = define_primitive("jax_topk_triton_call", _result_types, _lower)
