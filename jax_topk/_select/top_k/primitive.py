"""top_k over the last axis, as an operation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import bit_width
from jax_topk._core.operation import Operation, Target
from jax_topk._core.placement import align_rows
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import over_shared_axes, rowwise, unshared
from jax_topk._select.gather import pad_to, take_or
from jax_topk._select.top_k import wide
from jax_topk._select.top_k.kernels import KERNELS, Operands, Options
from jax_topk._select.top_k.reference import top_k_reference

IMPLEMENTATIONS = (None, "xla", *(kernel.name for kernel in KERNELS if kernel.name))


def _in_xla(operands: Operands, options: Options, target: Target) -> tuple[jax.Array, jax.Array]:
    k, largest, is_sorted, implementation = options
    rows, is_plain = operands.rows, largest and len(jax.tree.leaves(operands)) == 1
    is_wide = bit_width(rows.dtype) == 64 and target == Target("cuda", is_split=False)
    if is_plain and is_wide and implementation is None and (is_sorted or wide.are_few(rows, k)):
        values, indices = lax.top_k(rows, k)  # It spares the passes to keys and back.
        return (values, indices) if is_sorted else wide.ordered_by_counting(values, indices)
    select = functools.partial(
        top_k_reference, k=k, largest=largest, is_sorted=is_sorted, on_gpu=target.platform == "cuda"
    )
    return over_shared_axes(select, *operands)


def result_types(rows: Any, options: Options) -> tuple[Any, Any]:
    values = rows_like(rows, options.k, rows.dtype).update(weak_type=rows.weak_type)
    return values, rows_like(rows, options.k, jnp.int32)


def _jvp(bind: Any, operands: Operands, tangents: Any, options: Options) -> Any:
    values, indices = bind(operands, options)
    if tangents.rows is None:
        return (values, indices), (None, None)
    moved = unshared(tangents.rows, *jax.tree.leaves(operands[1:]))[0]
    return (values, indices), (take_or(moved, indices, np.zeros((), values.dtype)), None)


top_k_p = Operation("jax_topk_top_k", rowwise(_in_xla, result_types, _jvp), *KERNELS)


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
    if (filled := min(k, rows.shape[-1])) == 0:
        empty = align_rows(*jax.tree.leaves((rows, starts, lengths)))[0][..., :0]
        return pad_to(empty, jnp.zeros_like(empty, jnp.int32), k, largest)
    options = Options(filled, largest, is_sorted, implementation)
    values, indices = top_k_p(Operands(rows, starts, lengths), options)
    return pad_to(values, indices, k, largest)
