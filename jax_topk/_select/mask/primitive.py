"""The top_k_mask primitive, over the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.choice import inner_implementation, use_cuda, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import full_type, over_shared_axes, rows_like, rowwise_primitive
from jax_topk._select.keys import NATIVE_TYPES, to_keys
from jax_topk._select.mask.reference import top_k_mask_reference
from jax_topk._select.tiers import in_least_tier, tiers_for

_call = partitionable_call("jax_topk_top_k_mask")


def _abstract_eval(rows: Any, **_: Any) -> list[Any]:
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
    is_split: bool,
) -> list[jax.Array]:
    if not use_cuda(implementation, platform, why_too_wide(rows.dtype)):
        window = bounds[0] if has_starts else None, bounds[-1] if has_lengths else None
        options: Any = {"largest": largest, "implementation": inner_implementation(implementation)}

        def mask(most: int) -> jax.Array:
            reference = functools.partial(top_k_mask_reference, most=most, **options)
            return over_shared_axes(reference, rows, k, *window)

        is_unbounded = most == rows.shape[-1] and implementation is None
        return [in_least_tier(k, tiers_for(most, is_split) if is_unbounded else [most], mask)]
    is_native = rows.dtype in NATIVE_TYPES
    return _call(
        [rows if is_native else to_keys(rows, largest), k, *bounds],
        _abstract_eval(full_type(rows, k, *bounds)),
        rows.ndim - 1,
        largest=largest and is_native,
        has_starts=has_starts,
        has_lengths=has_lengths,
    )


top_k_mask_p = rowwise_primitive("jax_topk_top_k_mask", _abstract_eval)
lower_by_platform(top_k_mask_p, _lower, tells_split=True)
