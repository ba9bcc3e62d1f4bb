"""The route primitive. A second operand is the bias: `[E]`, or shaped like the logits."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from jax_topk._core.choice import inner_implementation, use_cuda, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import (
    align_rows,
    mapped_first,
    new_primitive,
    rows_like,
    vary_together,
    with_spec,
)
from jax_topk._moe.route.reference import SCORES, Router, route_reference, weights_of
from jax_topk._select.keys import as_native_floats

MOST_EXPERTS = 1024
MOST_K = 128

_call = partitionable_call("jax_topk_route")


def bind(logits: jax.Array, *bias: jax.Array, **params: Any) -> list[jax.Array]:
    if bias and bias[0].ndim == logits.ndim:
        return route_p.bind(*align_rows(logits, *bias, rows=2), **params)
    whole = [with_spec(array, (None,)) for array in bias]
    return route_p.bind(*vary_together(*align_rows(logits), *whole), **params)


def _abstract_eval(logits: Any, *_: Any, router: Router, **__: Any) -> list[Any]:
    return [rows_like(logits, router.k, dtype) for dtype in (jnp.float32, jnp.int32)]


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    logits, *bias = mapped_first(operands, axes)
    if bias and operands[1].ndim == 1 and axes[1] is None:
        bias = [operands[1]]
    elif bias:
        inner = tuple(range(1, 1 + logits.ndim - bias[0].ndim))
        bias = [jnp.broadcast_to(jnp.expand_dims(bias[0], inner), logits.shape)]
    return bind(logits, *bias, **params), [0, 0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    results = route_p.bind(*primals, **params)
    moved = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not isinstance(tangents[0], ad.Zero):
        _, moved[0] = jax.jvp(
            lambda logits: weights_of(logits, results[1], params["router"]),
            (primals[0],),
            (tangents[0],),
        )
    return results, moved


def _why_unsuitable(logits: jax.Array, k: int) -> str | None:
    if logits.shape[-1] > MOST_EXPERTS or k > MOST_K:
        return f"it takes E <= {MOST_EXPERTS} and k <= {MOST_K}, got E={logits.shape[-1]} and k={k}"
    return why_too_wide(logits.dtype)


def _attributes(router: Router) -> dict[str, Any]:
    return {
        "score": np.int32(SCORES.index(router.score)),
        "groups": np.int32(router.groups),
        "top_groups": np.int32(router.top_groups),
        "sums_top_two": router.sums_top_two,
        "normalize": router.normalize,
        "scale": np.float32(router.scale),
    }


def _lower(
    logits: jax.Array,
    *bias: jax.Array,
    router: Router,
    implementation: str | None,
    platform: str | None,
) -> list[jax.Array]:
    if not use_cuda(implementation, platform, _why_unsuitable(logits, router.k)):
        return route_reference(
            logits, bias[0] if bias else None, router, inner_implementation(implementation)
        )
    return _call(
        [as_native_floats(logits), *(array for array in bias if array.ndim == logits.ndim)],
        _abstract_eval(jax.typeof(logits), router=router),
        logits.ndim - 1,
        shared=[array for array in bias if array.ndim < logits.ndim],
        **_attributes(router),
    )


route_p = new_primitive("jax_topk_route", _abstract_eval)
batching.primitive_batchers[route_p] = _batch
ad.primitive_jvps[route_p] = _jvp
lower_by_platform(route_p, _lower)
