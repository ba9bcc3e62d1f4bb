"""The top_k_mask primitive, over the last axis."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.choice import inner_implementation, use_cuda, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import rows_like, rowwise_primitive
from jax_topk._select.keys import NATIVE_TYPES, to_keys
from jax_topk._select.mask.reference import top_k_mask_reference

_call = partitionable_call("jax_topk_top_k_mask")


def _abstract_eval(rows: Any, *_: Any, **__: Any) -> list[Any]:
    return [rows_like(rows, rows.shape[-1], jnp.bool_)]


def _lower(
    rows: jax.Array,
    k: jax.Array,
    *bounds: jax.Array,
    most: int,
    largest: bool,
    has_starts: bool,
    has_lengths: bool,
    implementation: str | None,
    platform: str | None,
) -> list[jax.Array]:
    if not use_cuda(implementation, platform, why_too_wide(rows.dtype)):
        window = bounds[0] if has_starts else None, bounds[-1] if has_lengths else None
        return [
            top_k_mask_reference(
                rows, k, *window, most, largest, inner_implementation(implementation)
            )
        ]
    is_native = rows.dtype in NATIVE_TYPES
    return _call(
        [rows if is_native else to_keys(rows, largest), k, *bounds],
        _abstract_eval(jax.typeof(rows)),
        rows.ndim - 1,
        largest=largest and is_native,
        has_starts=has_starts,
        has_lengths=has_lengths,
    )


top_k_mask_p = rowwise_primitive("jax_topk_top_k_mask", _abstract_eval)
lower_by_platform(top_k_mask_p, _lower)
