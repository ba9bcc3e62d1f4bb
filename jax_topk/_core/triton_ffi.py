"""Moves a call of jax-triton 0.3.1 to jaxlib's FFI target, which command buffers can capture.

Both targets take the same description of the kernel. Later jax-tritons use the FFI one themselves,
from jax 0.11 on, so the same line is drawn here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk._core.rowwise import new_primitive

PLAIN_TARGET, FFI_TARGET = "triton_kernel_call", "triton_kernel_call_ffi"


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Any, aliases: Any, **_: Any) -> Any:
    results = mlir.lower_fun(call, multiple_results=True)(ctx, *operands)
    plain_call = results[0].owner
    if jax.__version_info__ < (0, 11) or "backend_config" not in plain_call.attributes:
        return results
    description = ir.StringAttr(plain_call.attributes["backend_config"]).value_bytes
    plain_call.erase()
    rule = jax.ffi.ffi_lowering(FFI_TARGET, operand_output_aliases=dict(aliases))
    return rule(ctx, *operands, opaque=description)


_capturable_p = new_primitive("jax_topk_triton_call", lambda *_, types, **__: types)
mlir.register_lowering(_capturable_p, _lower)


def capturable(
    call: Callable[..., Any],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> list[jax.Array]:
    """`call(*operands)`, where that is one `triton_call` and nothing else."""
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return _capturable_p.bind(*operands, call=call, types=types, aliases=tuple(aliases.items()))
