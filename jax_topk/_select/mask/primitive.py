"""top_k_mask over the last axis, as an operation on rows, k, starts and lengths."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.choice import inner_implementation, native_kernel, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Target
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import full_type, has_rows_up_to, over_shared_axes, rowwise
from jax_topk._select import tuning
from jax_topk._select.keys import NATIVE_TYPES, to_keys
from jax_topk._select.mask.reference import top_k_mask_reference
from jax_topk._select.tiers import in_lowest_tier, tiers_for

_call = partitionable_call("jax_topk_top_k_mask")


class Options(NamedTuple):
    max_k: int  # No k is larger.
    largest: bool
    implementation: str | None


def _result_type(rows: Any, _: Options) -> Any:
    return rows_like(rows, rows.shape[-1], jnp.bool_)


def _in_xla(operands: Any, options: Options, target: Target) -> jax.Array:
    (rows, k, *_), (max_k, largest, implementation) = operands, options
    inner: Any = {"largest": largest, "implementation": inner_implementation(implementation)}

    def mask(max_k: int) -> jax.Array:
        reference = functools.partial(top_k_mask_reference, max_k=max_k, **inner)
        return over_shared_axes(reference, *operands)

    is_unbounded = max_k == rows.shape[-1] and implementation is None
    return in_lowest_tier(k, tiers_for(max_k, target.is_split) if is_unbounded else [max_k], mask)


def _in_kernel(operands: Any, options: Options) -> list[jax.Array]:
    rows, *per_row = jax.tree.leaves(operands)
    is_native, has_only_k = rows.dtype in NATIVE_TYPES, len(per_row) == 1
    types = [_result_type(full_type(rows, *per_row), options)]
    per_row = [per_row[0][..., None]] if has_only_k else per_row
    return _call(
        [rows if is_native else to_keys(rows, options.largest), *per_row],
        types,
        rows.ndim - 1,
        in_words=has_only_k,
        largest=options.largest and is_native,
        has_starts=operands[2] is not None,
        has_lengths=operands[3] is not None,
    )


def _beats_top_k(operands: Any, options: Options) -> bool:
    """The reference ranks with top_k, which spreads a row over the whole GPU, or over threads."""
    n = operands[0].shape[-1]
    is_giant = n >= max(tuning.MIN_GIANT_ROW, tuning.MIN_GIANT_ROW_OVER_K * options.max_k)
    return not (is_giant and has_rows_up_to(operands, tuning.MAX_FEW_ROWS))


top_k_mask_p = Operation(
    "jax_topk_top_k_mask",
    rowwise(_in_xla, _result_type, keeps_scalars=True),
    native_kernel("cuda", _in_kernel, why_too_wide, _beats_top_k),
    native_kernel(None, _in_kernel, why_too_wide, _beats_top_k, platform="cpu", is_exported=False),
)
