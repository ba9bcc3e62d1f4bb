"""route, as an operation on logits and a bias: None, `[E]`, or shaped like the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.choice import inner_implementation, native_kernel, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Rules
from jax_topk._core.placement import align_rows, vary_together, with_spec
from jax_topk._core.primitive import mapped_first
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import has_rows_up_to
from jax_topk._moe.route.reference import SCORES, Router, route_reference, weights_of
from jax_topk._moe.tuning import tuning
from jax_topk._select.keys import as_native_floats

MAX_EXPERTS = 1024
MAX_K = 128

_call = partitionable_call("jax_topk_route")

Operands = tuple[jax.Array, jax.Array | None]


class Options(NamedTuple):
    router: Router
    implementation: str | None


def _in_xla(operands: Operands, options: Options, _: Any) -> list[jax.Array]:
    return route_reference(*operands, options.router, inner_implementation(options.implementation))


def _result_types(types: Any, options: Options) -> list[Any]:
    return [rows_like(types[0], options.router.k, dtype) for dtype in (jnp.float32, jnp.int32)]


def _placed(bind: Any, operands: Operands, options: Options) -> list[jax.Array]:
    logits, bias = operands
    if bias is None:
        return bind((*align_rows(logits), None), options)
    if bias.ndim == logits.ndim:
        return bind(tuple(align_rows(logits, bias, rows=2)), options)
    return bind(tuple(vary_together(*align_rows(logits), with_spec(bias, (None,)))), options)


def _batch(bind: Any, operands: Operands, axes: Sequence[int | None], options: Options) -> Any:
    (logits, *moved), bias = mapped_first(jax.tree.leaves(operands), axes), operands[1]
    if bias is not None and (bias.ndim > 1 or axes[1] is not None):
        inner = tuple(range(1, 1 + logits.ndim - moved[0].ndim))
        bias = jnp.broadcast_to(jnp.expand_dims(moved[0], inner), logits.shape)
    return _placed(bind, (logits, bias), options), 0


def _jvp(bind: Any, operands: Operands, tangents: Any, options: Options) -> Any:
    results, moved = bind(operands, options), None
    if tangents[0] is not None:
        _, moved = jax.jvp(
            lambda logits: weights_of(logits, results[1], options.router),
            operands[:1],
            tangents[:1],
        )
    return results, [moved, None]


def _why_unsuitable(operands: Operands, options: Options) -> str | None:
    experts, k = operands[0].shape[-1], options.router.k
    if experts > MAX_EXPERTS or k > MAX_K:
        return f"it takes E <= {MAX_EXPERTS} and k <= {MAX_K}, got E={experts} and k={k}"
    return why_too_wide(operands, options)


def _beats_xla(operands: Operands, _: Options) -> bool:
    logits = operands[0]
    return logits.shape[-1] > 2 or has_rows_up_to(logits, tuning().max_tokens_for_two_experts)


def _attributes(router: Router) -> dict[str, Any]:
    return {
        "score": np.int32(SCORES.index(router.score)),
        "groups": np.int32(router.groups),
        "top_groups": np.int32(router.top_groups),
        "sums_top_two": router.sums_top_two,
        "normalize": router.normalize,
        "scale": np.float32(router.scale),
    }


def _in_cuda(operands: Operands, options: Options) -> list[jax.Array]:
    logits, *bias = jax.tree.leaves(operands)
    return _call(
        [as_native_floats(logits), *(array for array in bias if array.ndim == logits.ndim)],
        _result_types([jax.typeof(logits)], options),
        logits.ndim - 1,
        shared=[array for array in bias if array.ndim < logits.ndim],
        **_attributes(options.router),
    )


route_p = Operation(
    "jax_topk_route",
    Rules(_in_xla, _result_types, _placed, _batch, _jvp),
    native_kernel("cuda", _in_cuda, _why_unsuitable, _beats_xla),
)
