"""The backward pass of reduce_grouped. It walks the inverse of the indices, so that each row of x
is read once, each gradient is written once, and no sum needs an atomic.

A row that very many slots name would keep one program busy for long. So a first kernel sums every
aligned chunk of the inverse that lies within one row, and the walk takes such a chunk in one step.
"""

import dataclasses

import triton
import triton.language as tl

from jax_topk._moe.reduce.triton_rows import (
    Source,
    activate,
    load_scale,
    load_weights,
    sum_splits,
    zero_past,
)
from jax_topk._moe.reduce.triton_swiglu import swiglu_backward
from jax_topk.mx._codec import encode, load_elements, store_codes
from jax_topk.mx._storage import Storage


@dataclasses.dataclass(frozen=True)
class Spec:
    source: Source
    dy: Storage
    dy_stride: int
    sums: Storage
    chunk: int
    chunks: int  # 0 if the first kernel does not run.
    wants_x: bool
    wants_weights: bool
    wants_scale: bool
    reads_x: bool
    width: int  # In columns of x.
    column_tiles: int


@triton.jit
def _visit_slots(
    weights: tl.tensor,
    dy: tl.tensor,
    dots: tl.tensor,
    stack: tl.tensor,
    column_tile: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    activated: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Writes the slots' shares of their weights' gradients, and returns their weighted dy."""
    source: tl.constexpr = spec.source
    width: tl.constexpr = spec.width // source.reduction
    tokens = stack * (spec.dy_stride * source.output_rows) + slots // source.slots
    upstream = load_elements(dy, tokens, live, column_tile * width, width, spec.dy, "evict_last")
    weight = load_weights(weights, stack, slots, live, source)
    if spec.wants_weights:
        first = (stack * spec.column_tiles + column_tile) * (source.output_rows * source.slots)
        products = activated * upstream
        shares = tl.sum(products, 1, keep_dims=True) if len(slots.shape) > 0 else tl.sum(products)
        tl.store(dots + first + slots, shares, live)
    return weight * upstream


@triton.jit
def _read_row(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale: tl.tensor,
    stack: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column_tile: tl.tensor,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the row before its scale and activation, and after."""
    total = tl.zeros((1, spec.width), tl.float32)
    if spec.reads_x:
        first = column_tile * spec.width
        total = sum_splits(x, x_scales, stack, row, live, first, spec.width, spec.source)
    activated = activate(total, scale, spec.source)
    if spec.source.has_scale or spec.source.activation is not None:
        activated = zero_past(activated, column_tile * activated.shape[1], spec.dy.columns)
    return total, activated


@triton.jit
def jax_topk_sum_chunks(
    x: tl.tensor,
    x_scales: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    dy: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    dots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    source: tl.constexpr = spec.source
    width: tl.constexpr = spec.width // source.reduction
    chunk, stack = tl.program_id(0) % spec.chunks, (tl.program_id(0) // spec.chunks).to(tl.int64)
    list_start = stack * (source.indices_stride * source.output_rows * source.slots)
    starts += stack * (source.indices_stride * (source.rows + 1))
    order += list_start
    place = chunk * spec.chunk
    if place + spec.chunk > tl.load(starts + source.rows):
        return
    row = tl.load(indices + list_start + tl.load(order + place))
    # The walk always takes a row's first slot itself.
    is_inside = (place > tl.load(starts + row)) & (place + spec.chunk <= tl.load(starts + row + 1))
    if is_inside:
        factor = load_scale(scale, stack, source)
        for tile in range(spec.column_tiles):
            _, activated = _read_row(x, x_scales, factor, stack, row, is_inside, tile, spec)
            partial = tl.zeros((spec.chunk // 8, width), tl.float32)
            for step in tl.range(0, spec.chunk, spec.chunk // 8, loop_unroll_factor=2):
                slots = tl.load(order + place + step + tl.arange(0, spec.chunk // 8)[:, None])
                partial += _visit_slots(
                    weights, dy, dots, stack, tile, slots, slots >= 0, activated, spec
                )
            total = tl.sum(partial, 0, keep_dims=True)
            store_codes(
                sums, stack * spec.chunks + chunk, is_inside, tile * width, total, spec.sums
            )


@triton.jit
def jax_topk_reduce_grouped_backward(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    dy: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    chunk_dots: tl.tensor,  # It becomes `dots`, and is reached through that.
    dots: tl.tensor,
    dx: tl.tensor,
    dscale: tl.tensor,
    spec: tl.constexpr,
) -> None:
    source: tl.constexpr = spec.source
    width: tl.constexpr = spec.width // source.reduction
    # Rows run fastest. With the eviction hints, that keeps the columns of dy in use cached.
    row, outer = tl.program_id(0) % source.rows, tl.program_id(0) // source.rows
    tile, stack = outer % spec.column_tiles, (outer // spec.column_tiles).to(tl.int64)
    place, end, slot = row, row + 1, row
    if source.has_indices:
        starts += stack * (source.indices_stride * (source.rows + 1))
        order += stack * (source.indices_stride * source.output_rows * source.slots)
        place, end = tl.load(starts + row), tl.load(starts + row + 1)
        # After a dispatch, row m has place m. Guessing so saves waiting for one load.
        slot = tl.load(order + row, row < source.output_rows * source.slots)
        if place != row:
            slot = tl.load(order + place, place < end)
    is_named = place < end
    factor = load_scale(scale, stack, source)
    total, activated = _read_row(x, x_scales, factor, stack, row, is_named, tile, spec)

    gradient = _visit_slots(weights, dy, dots, stack, tile, slot, is_named, activated, spec)
    if source.has_indices:
        place += is_named.to(tl.int32)
        while place < end:
            if spec.chunks > 0 and (place % spec.chunk == 0) & (end - place >= spec.chunk):
                chunk = stack * spec.chunks + place // spec.chunk
                gradient += load_elements(sums, chunk, is_named, tile * width, width, spec.sums)
                place += spec.chunk
            else:
                slot = tl.load(order + place)
                gradient += _visit_slots(
                    weights, dy, dots, stack, tile, slot, is_named, activated, spec
                )
                place += 1

    if source.activation is not None:
        gradient = swiglu_backward(factor * total, gradient, *source.activation.args)
    if spec.wants_scale:
        terms = zero_past(
            tl.where(is_named, gradient * total, 0.0), tile * spec.width, source.x.columns
        )
        tl.store(dscale + tl.program_id(0), tl.sum(terms))
    if spec.wants_x:
        if source.has_scale or source.activation is not None:
            gradient = tl.where(is_named, factor * gradient, 0.0)
        codes = encode(gradient, source.x)
        for split in range(source.splits):
            split_row = (stack * source.splits + split) * source.rows + row
            store_codes(dx, split_row, row >= 0, tile * spec.width, codes, source.x, "evict_first")
