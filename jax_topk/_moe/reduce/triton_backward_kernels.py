"""The backward pass of reduce_grouped. It walks the inverse of the indices, so that each row of x
is read once, each gradient is written once, and no sum needs an atomic.

A row that very many slots name would keep one program busy for long. So a first kernel sums every
aligned chunk of the inverse that lies within one row, and the walk takes such a chunk in one step.

The inverse lists each **group**'s slots. A group is a row of x, unless few rows are named: then it
is numbered by its first slot, and the other rows' gradients are cleared beforehand. Where slots
are very few there is no inverse, and a program that has one row finds its own among them all.

With wide rows and no more slots than rows, a program **follows** a slot: it takes that slot's row,
unless an earlier slot names it. It also clears the row with its own number, if no slot names that.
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
    groups: int
    skips_rows: bool
    follows_slots: bool
    searched_slots: int  # A power of two that holds them all, or 0 if there is an inverse.
    chunk: int
    chunk_step: int
    chunks: int  # 0 if the first kernel does not run.
    walk_steps: int
    chunk_steps: int
    abreast: int  # Slots of one row that a step takes. If there are several, `height` is 1.
    wants_x: bool
    wants_weights: bool
    wants_scale: bool
    reads_x: bool
    height: int
    width: int  # In columns of x.
    column_tiles: int


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0 if len(flags.shape) > 0 else flags


@triton.jit
def _slot_at(order: tl.tensor, place: tl.tensor, live: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """With no inverse, `order` is how many slots up to each one name the row."""
    if spec.searched_slots:
        slot = tl.sum((order <= place).to(tl.int32))
    else:
        slot = tl.load(order + place, live, other=0)
    return slot


@triton.jit
def _load_slots(
    weights: tl.tensor,
    dy: tl.tensor,
    stack: tl.tensor,
    column_tile: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    spec: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Their numbers, which of them exist, their weights and their tiles of dy."""
    source: tl.constexpr = spec.source
    width: tl.constexpr = spec.width // source.reduction
    tokens = stack * (spec.dy_stride * source.output_rows) + slots // source.slots
    eviction: tl.constexpr = "" if spec.follows_slots else "evict_last"
    upstream = load_elements(dy, tokens, live, column_tile * width, width, spec.dy, eviction)
    return slots, live, load_weights(weights, stack, slots, live, source), upstream


@triton.jit
def _visit_slots(
    loaded: tl.tuple,
    dots: tl.tensor,
    stack: tl.tensor,
    column_tile: tl.tensor,
    activated: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Writes the slots' shares of their weights' gradients, and returns their weighted dy."""
    source: tl.constexpr = spec.source
    slots, live, weight, upstream = loaded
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
    slot_groups: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    dots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    source: tl.constexpr = spec.source
    width: tl.constexpr = spec.width // source.reduction
    chunk, outer = tl.program_id(0) % spec.chunks, tl.program_id(0) // spec.chunks
    tile, stack = outer % spec.column_tiles, (outer // spec.column_tiles).to(tl.int64)
    list_start = stack * (source.indices_stride * source.output_rows * source.slots)
    starts += stack * (source.indices_stride * (spec.groups + 1))
    order += list_start
    place = chunk * spec.chunk
    if place + spec.chunk > tl.load(starts + spec.groups):
        return
    first_slot = list_start + tl.load(order + place)
    row = tl.load(indices + first_slot)
    starts += tl.load(slot_groups + first_slot)
    # The walk always takes a row's first slot itself.
    is_inside = (place > tl.load(starts)) & (place + spec.chunk <= tl.load(starts + 1))
    if is_inside:
        factor = load_scale(scale, stack, source)
        _, activated = _read_row(x, x_scales, factor, stack, row, is_inside, tile, spec)
        total = tl.zeros((1, width), tl.float32)
        for step in range(0, spec.chunk, spec.chunk_step):
            slots = tl.load(order + place + step + tl.arange(0, spec.chunk_step)[:, None])
            loaded = _load_slots(weights, dy, stack, tile, slots, slots >= 0, spec)
            terms = _visit_slots(loaded, dots, stack, tile, activated, spec)
            total += tl.sum(terms, 0, keep_dims=True)
        store_codes(sums, stack * spec.chunks + chunk, is_inside, tile * width, total, spec.sums)


@triton.jit
def jax_topk_reduce_grouped_backward(
    x: tl.tensor,
    x_scales: tl.tensor,
    indices: tl.tensor,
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
    row_tiles: tl.constexpr = (spec.groups + spec.height - 1) // spec.height
    row, outer = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    tile, stack = outer % spec.column_tiles, (outer // spec.column_tiles).to(tl.int64)
    if spec.follows_slots:  # A token's slots then run together, and whole rows are read in order.
        tile, outer = tl.program_id(0) % spec.column_tiles, tl.program_id(0) // spec.column_tiles
        row, stack = outer % row_tiles, (outer // row_tiles).to(tl.int64)
    is_written = row >= 0
    if spec.height > 1:
        row = row * spec.height + tl.arange(0, spec.height)[:, None]
        is_written = row < spec.groups
    place, end, slot = row, row + is_written.to(tl.int32), row
    list_start = stack * (source.indices_stride * source.output_rows * source.slots)
    if spec.searched_slots:
        every = tl.arange(0, spec.searched_slots)
        named = tl.load(indices + list_start + every, every < source.output_rows * source.slots, -1)
        order = tl.cumsum((named == row).to(tl.int32), 0)
        place, end = row * 0, tl.max(order)
        slot = _slot_at(order, place, is_written, spec)
    elif source.has_indices:
        starts += stack * (source.indices_stride * (spec.groups + 1))
        order += list_start
        if spec.follows_slots:
            spare_row, is_spare = row, tl.load(starts + row) == tl.load(starts + row + 1)
            row = tl.load(indices + list_start + slot, slot < source.output_rows * source.slots, -1)
            is_written = (row >= 0) & (row < source.rows)
        place = tl.load(starts + row, is_written, other=0)
        end = tl.load(starts + row + 1, is_written, other=0)
        if spec.skips_rows:
            is_written = place < end
            row = tl.load(indices + list_start + row, is_written, other=0)
        elif spec.height > 1:
            slot = tl.load(order + place, place < end)
        elif not spec.follows_slots:
            # After a dispatch, row m has place m. Guessing so saves waiting for one load.
            slot = tl.load(order + row, row < source.output_rows * source.slots)
            if place != row:
                slot = tl.load(order + place, place < end)
    is_named = is_written if spec.follows_slots else place < end
    factor = load_scale(scale, stack, source)
    total, activated = _read_row(x, x_scales, factor, stack, row, is_named, tile, spec)

    lanes = 0
    is_first = is_named
    if spec.abreast > 1:
        lanes = tl.arange(0, spec.abreast)[:, None]
        slot, is_first = slot + 0 * lanes, is_named & (lanes == 0)
    stride: tl.constexpr = spec.abreast
    loaded = _load_slots(weights, dy, stack, tile, slot, is_first, spec)
    if spec.follows_slots:  # Only now, so that the loads need not wait for it.
        is_written &= tl.load(order + place, end - place > 1, other=slot) == slot
        is_named, end = is_written, tl.where(is_written, end, 0)
        loaded = loaded[0], is_written, loaded[2], loaded[3]
    gradient = _visit_slots(loaded, dots, stack, tile, activated, spec)
    if source.has_indices:
        place += is_named.to(tl.int32)
        while _any(place < end):
            # Up to the next whole chunk, a few slots at a time. No load could pass a store.
            stop = end
            if spec.chunks > 0:
                edge = (place + spec.chunk - 1) // spec.chunk * spec.chunk
                stop = tl.where(end - edge >= spec.chunk, edge, end)
            while _any(place < stop):
                steps = ()  # type: tuple[tuple[tl.tensor, ...], ...]
                for step in tl.static_range(spec.walk_steps):
                    own = place + step * stride + lanes
                    live = own < stop
                    slot = _slot_at(order, own, live, spec)
                    steps += (_load_slots(weights, dy, stack, tile, slot, live, spec),)
                for step in tl.static_range(spec.walk_steps):
                    gradient += _visit_slots(steps[step], dots, stack, tile, activated, spec)
                place = tl.minimum(place + spec.walk_steps * stride, stop)
            if spec.chunks > 0:
                while _any(end - place >= spec.chunk):
                    left = (end - place) // spec.chunk
                    first = stack * spec.chunks + place // spec.chunk
                    for step in tl.static_range(spec.chunk_steps):
                        chunk = step * stride + lanes
                        gradient += load_elements(
                            sums, first + chunk, chunk < left, tile * width, width, spec.sums
                        )
                    place += tl.minimum(left, spec.chunk_steps * stride) * spec.chunk
    if spec.abreast > 1:
        gradient = tl.sum(gradient, 0, keep_dims=True)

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
            top, left = (stack * source.splits + split) * source.rows, tile * spec.width
            store_codes(dx, top + row, is_written, left, codes, source.x, "evict_first")
            if spec.follows_slots:
                zeros = tl.zeros_like(codes)
                store_codes(dx, top + spare_row, is_spare, left, zeros, source.x, "evict_first")
