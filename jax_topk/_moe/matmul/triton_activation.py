"""The derivative of `swiglu_interleaved`, in one pass. A program takes whole rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_topk._core import triton as runtime
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.tuning import tuning
from jax_topk._moe.reduce.triton_rows import stride_of, zero_past
from jax_topk._moe.reduce.triton_swiglu import split_pairs, swiglu, swiglu_backward
from jax_topk.mx._codec import encode, load_elements, store_codes
from jax_topk.mx._storage import Storage, storage, storage_of


@dataclasses.dataclass(frozen=True)
class _Spec:
    sums: Storage
    dy: Storage
    dsums: Storage
    result: Storage
    is_paired: bool
    has_weights: bool
    rows: int
    sums_stride: int
    dy_stride: int
    weights_stride: int
    settings: tuple[float, ...]
    height: int
    width: int  # In columns of dy.


@triton.jit
def jax_topk_swiglu_backward(
    sums: tl.tensor,
    linear_sums: tl.tensor,
    dy: tl.tensor,
    weights: tl.tensor,
    dsums: tl.tensor,
    linear_dsums: tl.tensor,
    dweights: tl.tensor,
    result: tl.tensor,
    spec: tl.constexpr,
) -> None:
    down: tl.constexpr = (spec.rows + spec.height - 1) // spec.height
    rows = tl.program_id(0) % down * spec.height + tl.arange(0, spec.height)[:, None]
    live = rows < spec.rows
    top = (tl.program_id(0) // down).to(tl.int64) * spec.rows
    sums_rows, dy_rows, out_rows = (
        top * spec.sums_stride + rows,
        top * spec.dy_stride + rows,
        top + rows,
    )
    if spec.has_weights:
        weight = tl.load(weights + top * spec.weights_stride + rows, live)
    dots = tl.zeros((spec.height, spec.width), tl.float32)
    for first in range(0, spec.dy.columns, spec.width):
        upstream = load_elements(dy, dy_rows, live, first, spec.width, spec.dy)
        if spec.is_paired:
            block = tl.interleave(
                load_elements(sums, sums_rows, live, first, spec.width, spec.sums),
                load_elements(linear_sums, sums_rows, live, first, spec.width, spec.sums),
            )
        else:
            block = load_elements(sums, sums_rows, live, 2 * first, 2 * spec.width, spec.sums)
        if spec.has_weights:
            activated = swiglu(block, *spec.settings)
            dots += zero_past(upstream * activated, first, spec.dy.columns)
            store_codes(
                result, out_rows, live, first, encode(weight * activated, spec.result), spec.result
            )
            upstream *= weight
        codes = encode(swiglu_backward(block, upstream, *spec.settings), spec.dsums)
        if spec.is_paired:
            gate, linear = split_pairs(codes)
            store_codes(dsums, out_rows, live, first, gate, spec.dsums)
            store_codes(linear_dsums, out_rows, live, first, linear, spec.dsums)
        else:
            store_codes(dsums, out_rows, live, 2 * first, codes, spec.dsums)
    if spec.has_weights:
        tl.store(dweights + out_rows, tl.sum(dots, 1, keep_dims=True), live)


def pull_back(
    sums: tuple[jax.Array, ...], dy: jax.Array, weights: jax.Array | None, settings: Any, dtype: Any
) -> tuple[Any, Any, Any]:
    """The operands are stacked, and the results are those of `activation.PulledBack`."""
    stack, (_, rows, columns) = stack_size((sums, dy, weights)), dy.shape
    # By the row's length alone, since the tile decides the order of a weight's sum.
    entries, warps = tuning().activation_entries, tuning().activation_warps
    tile = runtime.fit_tile(
        entries, columns, entries=entries, warps=warps, widths=runtime.widths_up_to(entries)
    )
    spec = _Spec(
        sums=storage_of(sums[0]),
        dy=storage_of(dy),
        dsums=storage(sums[0].shape[2], dtype),
        result=storage(columns, dtype),
        is_paired=len(sums) == 2,
        has_weights=weights is not None,
        rows=rows,
        sums_stride=stride_of(sums),
        dy_stride=stride_of(dy),
        weights_stride=stride_of(weights),
        settings=settings,
        height=tile.rows,
        width=tile.columns,
    )
    like_sums = jax.ShapeDtypeStruct((stack, *sums[0].shape[1:]), dtype)
    *dsums, dweights, result = runtime.launch(
        jax_topk_swiglu_backward,
        [sums[0], sums[-1], dy, weights],
        [
            like_sums,
            like_sums if spec.is_paired else None,
            jax.ShapeDtypeStruct((stack, rows), jnp.float32) if spec.has_weights else None,
            jax.ShapeDtypeStruct((stack, rows, columns), dtype) if spec.has_weights else None,
        ],
        programs=stack * -(-rows // tile.rows),
        warps=tile.warps,
        spec=spec,
    )
    return tuple(dsums[: len(sums)]), dweights, result
