"""The top_k primitive, over the last axis: shapes, derivatives and the choice of kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_topk._core.choice import use_kernel, why_not_here
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import (
    align_rows,
    over_shared_axes,
    rows_like,
    rowwise_primitive,
    unshared,
)
from jax_topk._select.gather import pad_to, take_or
from jax_topk._select.top_k.kernels import (
    PLATFORMS,
    is_better_in_xla,
    top_k_kernel,
    why_missing,
    why_unsuitable,
)
from jax_topk._select.top_k.reference import top_k_reference

IMPLEMENTATIONS = (None, "xla", *PLATFORMS)


def _abstract_eval(rows: Any, *, k: int, **__: Any) -> list[Any]:
    values = rows_like(rows, k, rows.dtype).update(weak_type=rows.weak_type)
    return [values, rows_like(rows, k, jnp.int32)]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    values, indices = top_k_p.bind(*primals, **params)
    no_tangent = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in (values, indices)]
    if isinstance(tangents[0], ad.Zero):
        return [values, indices], no_tangent
    tangent = take_or(unshared(tangents[0], *primals[1:])[0], indices, np.zeros((), values.dtype))
    return [values, indices], [tangent, no_tangent[1]]


def _lower(
    rows: jax.Array,
    *bounds: jax.Array,
    has_starts: bool,
    has_lengths: bool,
    implementation: str | None,
    platform: str | None,
    **selection: Any,
) -> tuple[jax.Array, jax.Array]:
    operands = rows, bounds[0] if has_starts else None, bounds[-1] if has_lengths else None
    unsuitable = why_unsuitable(implementation, rows.dtype, rows.shape[-1], selection["k"])
    needed = PLATFORMS.get(implementation or "", platform or "cpu")
    unsuitable = why_not_here(needed, platform) or unsuitable
    is_free = implementation is None and platform == "cuda" and not bounds
    if is_free and is_better_in_xla(rows, selection["k"], selection["is_sorted"]):
        implementation = "xla"
    missing = why_missing(implementation, platform) if platform and not unsuitable else None
    if use_kernel(implementation, unsuitable=unsuitable, missing=missing):
        return top_k_kernel(*operands, implementation=implementation, **selection)
    return over_shared_axes(functools.partial(top_k_reference, **selection), *operands)


top_k_p = rowwise_primitive("jax_topk_top_k", _abstract_eval)
ad.primitive_jvps[top_k_p] = _jvp
lower_by_platform(top_k_p, _lower)


def select_rows(
    rows: jax.Array,
    k: int,
    *,
    largest: bool,
    is_sorted: bool = True,
    starts: jax.Array | None = None,
    lengths: jax.Array | None = None,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    """top_k of checked arguments. Slots past the row's length are padded."""
    rows, *bounds = align_rows(rows, *(bound for bound in (starts, lengths) if bound is not None))
    filled = min(k, rows.shape[-1])
    if filled == 0:
        return pad_to(rows[..., :0], jnp.zeros_like(rows[..., :0], jnp.int32), k, largest)
    values, indices = top_k_p.bind(
        rows,
        *bounds,
        k=filled,
        largest=largest,
        is_sorted=is_sorted,
        has_starts=starts is not None,
        has_lengths=lengths is not None,
        implementation=implementation,
    )
    return pad_to(values, indices, k, largest)
