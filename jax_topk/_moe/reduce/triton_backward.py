"""The backward pass of reduce_grouped. It walks the inverse of the indices, so that each row of x
is read once, each gradient is written once, and no sum needs an atomic.

A row that very many slots name would keep one program busy for long. So a first kernel sums every
aligned chunk of the inverse that lies within one row, and the walk takes such a chunk in one step.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_topk._core import triton as runtime
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._moe.reduce import reference
from jax_topk._moe.reduce.fused import is_swiglu
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk._moe.reduce.triton_rows import (
    Source,
    activate,
    load_scale,
    load_weights,
    source_of,
    stride_of,
    sum_splits,
    swiglu_backward,
    zero_past,
)
from jax_topk._moe.slots import filled_or_last, group_slots
from jax_topk.mx._codec import encode, load_elements, store_codes
from jax_topk.mx._storage import (
    Storage,
    buffer_shapes,
    from_buffers,
    storage,
    storage_of,
    to_buffers,
)

# Longer chunks mean a shorter walk over them, but a longer one over the slots at a row's ends.
_CHUNK = 64
# With fewer slots than this, the longest walk costs less than one more launch usually does.
_LEAST_SLOTS_FOR_CHUNKS = 1024


@dataclasses.dataclass(frozen=True)
class _Spec:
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
    chunk_dots: tl.tensor,  # The same buffer as `dots`.
    dx: tl.tensor,
    dots: tl.tensor,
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


def choose_tile(source: Source) -> runtime.Tile:
    """By the row's length alone, since the tile decides the order of a weight's sum."""
    widths = [width for width in (32, 64, 128, 256, 512) if width >= source.reduction]
    return runtime.fit_tile(1, source.x.columns, entries=512, warps=1, widths=widths)


def _run_kernels(
    operands: Operands, dy: jax.Array, options: Options, wanted: Gradients, platform: str | None
) -> Gradients:
    source, stack = source_of(operands, options), stack_size((operands, dy))
    tile, slots = choose_tile(source), source.output_rows * source.slots
    has_chunks = source.has_indices and slots >= _LEAST_SLOTS_FOR_CHUNKS
    spec = _Spec(
        source=source,
        dy=storage_of(dy),
        dy_stride=stride_of(dy),
        sums=storage(dy.shape[-1], jnp.float32),
        chunk=_CHUNK,
        chunks=slots // _CHUNK if has_chunks else 0,
        wants_x=wanted.x,
        wants_weights=wanted.weights,
        wants_scale=wanted.scale,
        reads_x=wanted.weights or wanted.scale or options.activation is not None,
        width=tile.columns,
        column_tiles=tile.programs(1, source.x.columns),
    )
    x, indices, weights, scale = to_buffers(operands.x), *operands[1:4]
    inverse: tuple[jax.Array | None, ...] = (None, None)
    if indices is not None:
        inverse = group_slots(indices.reshape(-1, slots), source.rows, platform)
    dots_shape = _floats(stack, spec.column_tiles, slots) if wanted.weights else None
    sums = dots = None
    if has_chunks:
        sums, dots = runtime.launch(
            jax_topk_sum_chunks,
            [*x, indices, weights, scale, dy, *inverse],
            [_floats(stack, spec.chunks, dy.shape[-1]), dots_shape],
            programs=stack * spec.chunks,
            warps=4,
            spec=spec,
        )
    programs = tile.programs(source.rows, source.x.columns)
    dx, dots, dscale = runtime.launch(
        jax_topk_reduce_grouped_backward,
        [*x, weights, scale, dy, *inverse, sums, dots],
        [
            buffer_shapes((stack, source.splits, source.rows), source.x)[0] if wanted.x else None,
            dots_shape,
            _floats(stack, programs) if wanted.scale else None,
        ],
        programs=stack * programs,
        warps=tile.warps,
        spec=spec,
        in_place={} if dots is None else {8: 1},
    )
    if wanted.weights:
        assert indices is not None
        assert weights is not None
        is_filled = filled_or_last(indices, source.rows) < source.rows
        # Tile by tile: XLA would choose the order of a reduction by the size of the batch.
        total = sum(dots[:, tile] for tile in range(1, spec.column_tiles)) + dots[:, 0]
        dots = jnp.where(is_filled, total.reshape(stack, *indices.shape[1:]), 0).astype(
            weights.dtype
        )
    return Gradients(
        from_buffers(dx, None, source.x) if wanted.x else None,
        dots,
        dscale.sum(1) if wanted.scale else None,
    )


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def backward(
    operands: Operands, dy: jax.Array, options: Options, wanted: Gradients, platform: str | None
) -> Gradients:
    if options.activation is None or is_swiglu(options.activation):
        return _run_kernels(operands, dy, options, wanted, platform)

    # A user's activation has a derivative only through its reference, so XLA takes that step.
    def activate_rows(one: Operands) -> jax.Array:
        return reference.activate(reference.sum_splits(one.x), one.scale, options)[None]

    activated = over_stack(activate_rows, Operands(operands.x, scale=operands.scale))
    linear = _run_kernels(
        operands._replace(x=activated, scale=None),
        dy,
        dataclasses.replace(options, activation=None),
        Gradients(True, wanted.weights, False),
        platform,
    )
    dx, dscale = over_stack(
        lambda one: reference.pull_back_rows(one[0], options, wanted, one[1][0]),
        (operands, linear.x),
    )
    return Gradients(dx, linear.weights, dscale)
