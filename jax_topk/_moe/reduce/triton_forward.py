"""reduce_grouped as one Triton kernel. A program makes one tile of the result."""

import dataclasses
import math
from typing import Any

import jax
import triton
import triton.language as tl

from jax_topk._core import triton as runtime
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.stacked import stack_size
from jax_topk._moe.reduce.flexpoint import FlexFormat
from jax_topk._moe.reduce.problem import Operands, Options
from jax_topk._moe.reduce.triton_rows import (
    Function,
    Source,
    activate,
    apply,
    function_of,
    load_scale,
    load_weights,
    source_of,
    stride_of,
    sum_splits,
    zero_past,
)
from jax_topk._moe.reduce.tuning import LANE_TERMS, MAX_LANES, MAX_ORDERED_TERMS, tuning
from jax_topk.mx._codec import (
    encode_keeping_infinity,
    load_elements,
    magnitude_bits,
    store_codes,
    store_tile,
)
from jax_topk.mx._storage import (
    Storage,
    buffer_shapes,
    from_buffers,
    storage,
    storage_of,
    to_buffers,
)


@dataclasses.dataclass(frozen=True)
class _Spec:
    source: Source
    slot_unroll: int
    residual: Storage | None
    residual_stride: int
    epilogue: Function | None
    out: Storage
    flex: FlexFormat | None
    out_scale_stride: int
    height: int
    width: int  # In columns of x.
    goes_by_strips: bool
    lane_bits: int  # If not 0, the tile's rows are lanes: partial sums of one row of the result.


@triton.jit
def _add_lanes(sums: tl.tensor, lane_bits: tl.constexpr) -> tl.tensor:
    """In pairs, since the order of a longer `tl.sum` would depend on the tile's layout."""
    for _ in tl.static_range(lane_bits):
        sums = tl.sum(tl.reshape(sums, (2, sums.shape[0] // 2, sums.shape[1])), 0)
    return sums


@triton.jit
def _sum_slots(
    x: tl.tensor,
    x_scales: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    stack: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    source: tl.constexpr = spec.source
    indices += stack * (source.indices_stride * source.output_rows * source.slots)
    lanes: tl.constexpr = 1 << spec.lane_bits
    y = tl.zeros((spec.height * lanes, spec.width // source.reduction), tl.float32)
    for slot in tl.range(0, source.slots, lanes, loop_unroll_factor=spec.slot_unroll):
        slots, live = tokens * source.slots + slot, tokens < source.output_rows
        if lanes > 1:
            lane = tl.arange(0, lanes)[:, None]
            slots, live = slots + lane, slot + lane < source.slots
        rows = tl.load(indices + slots, live, other=-1)
        is_filled = (rows >= 0) & (rows < source.rows)
        total = sum_splits(x, x_scales, stack, rows, is_filled, first, spec.width, source)
        term = activate(total, scale, source)
        if source.has_scale or source.activation is not None:
            term = tl.where(is_filled, term, 0.0)
        weight = load_weights(weights, stack, slots, is_filled, source)
        y = tl.fma(tl.broadcast_to(weight, term.shape), term, y)
    return _add_lanes(y, spec.lane_bits)


@triton.jit
def _store_flexpoint(
    out: tl.tensor,
    summary: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """The summary's atomics are on integers, so their order does not matter."""
    stays_infinite = (tl.abs(y) == float("inf")) & (not spec.flex.saturate_inf)
    codes = encode_keeping_infinity(y * tl.div_rn(1.0, scale), stays_infinite, spec.out)
    store_codes(out, rows, live, first, codes, spec.out)
    is_stored = live & (first + tl.arange(0, y.shape[1])[None, :] < spec.out.columns)
    tl.atomic_max(summary, tl.max(tl.where(is_stored, magnitude_bits(y), 0)), sem="relaxed")
    if spec.flex.checksum:
        tl.atomic_add(
            summary + 1, tl.sum(tl.where(is_stored, codes.to(tl.int32), 0)), sem="relaxed"
        )


@triton.jit
def jax_topk_reduce_grouped(
    x: tl.tensor,
    x_scales: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    out_scale: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    summary: tl.tensor,
    spec: tl.constexpr,
) -> None:
    source: tl.constexpr = spec.source
    out_width: tl.constexpr = spec.width // source.reduction
    column_tiles: tl.constexpr = (source.x.columns + spec.width - 1) // spec.width
    row_tiles: tl.constexpr = (source.output_rows + spec.height - 1) // spec.height
    column_tile, row_tile = tl.program_id(0) % column_tiles, tl.program_id(0) // column_tiles
    stack = (row_tile // row_tiles).to(tl.int64)
    if spec.goes_by_strips:
        column_tile, row_tile = tl.program_id(0) // row_tiles % column_tiles, tl.program_id(0)
    tokens = row_tile % row_tiles * spec.height + tl.arange(0, spec.height)[:, None]
    live = tokens < source.output_rows
    first, out_first = column_tile * spec.width, column_tile * out_width

    factor = load_scale(scale, stack, source)
    if source.has_indices:
        y = _sum_slots(x, x_scales, indices, weights, factor, stack, tokens, first, spec)
    else:
        total = sum_splits(x, x_scales, stack, tokens, live, first, spec.width, source)
        y = activate(total, factor, source)
    if spec.residual is not None:
        rows = stack * (spec.residual_stride * source.output_rows) + tokens
        y += load_elements(residual, rows, live, out_first, out_width, spec.residual)
    y = apply(spec.epilogue, y)

    out_rows = stack * source.output_rows + tokens
    if spec.flex is not None:
        divisor = tl.load(out_scale + stack * spec.out_scale_stride)
        _store_flexpoint(out, summary + 2 * stack, divisor, out_rows, live, out_first, y, spec)
    else:
        if spec.out.has_scales:
            y = zero_past(y, out_first, spec.out.columns)
        store_tile(out, out_scales, out_rows, live, out_first, y, spec.out)


def _repeats_rows(source: Source) -> bool:
    """As when tokens are copied to their experts. Programs then run through all rows before the
    next columns, so that the strip of x in use stays in the L2 cache."""
    return source.slots == 1 and source.output_rows >= tuning().min_repeats_for_strips * source.rows


def _lanes(source: Source) -> int:
    if source.slots <= MAX_ORDERED_TERMS:
        return 1
    return min(ceil_power_of_two(-(-source.slots // LANE_TERMS)), MAX_LANES)


def _entries(source: Source, stack: int) -> int:
    return stack * source.output_rows * _lanes(source) * source.x.columns


def _full_warp_entries(source: Source) -> int:
    """A thread reads 16 bytes of each row."""
    vectors = max(1, tuning().min_thread_loads // (source.slots * source.splits))
    return 32 * 128 // source.x.bits * vectors


def _warp_entries(source: Source, stack: int, out: Storage) -> int:
    full = _full_warp_entries(source)
    if source.x.has_scales or out.has_scales:  # A block's threads would have to exchange values.
        return full
    columns, vector, tuned = source.x.columns, 128 // source.x.bits, tuning()
    if source.has_indices and columns <= tuned.max_columns_for_one_load and columns % vector:
        each = max(math.gcd(columns, vector), tuned.min_narrow_entries, source.reduction)
        full = min(full, 32 * each)
    spread = ceil_power_of_two(max(_entries(source, stack) // tuned.min_warps, 1))
    return min(full, max(spread, 32 * source.reduction))


def _is_small(source: Source, stack: int) -> bool:
    tuned = tuning()
    return _entries(source, stack) < tuned.min_programs * tuned.warps * _full_warp_entries(source)


def choose_tile(source: Source, stack: int, out: Storage) -> runtime.Tile:
    """Small problems take small tiles, to fill the chip."""
    tuned, lanes, per_warp = tuning(), _lanes(source), _warp_entries(source, stack, out)
    warps = tuned.small_warps if _is_small(source, stack) else tuned.warps
    widths = [width * source.reduction for width in runtime.widths_up_to(tuned.max_width)]
    if not (source.x.has_scales or out.has_scales):
        widths[0] = min(widths[0], ceil_power_of_two(source.x.columns))
    most = tuned.strip_width if _repeats_rows(source) else warps * per_warp // lanes
    widths = [width for width in widths if width <= most] or widths[:1]
    rows = source.output_rows if lanes == 1 else lanes
    tile = runtime.fit_tile(
        rows, source.x.columns, entries=warps * per_warp, warps=warps, widths=widths
    )
    if lanes == 1:
        return tile
    return runtime.Tile(1, tile.columns, min(max(lanes * tile.columns // per_warp, 1), 16))


def reduce(operands: Operands, options: Options) -> Any:
    source, stack = source_of(operands, options), stack_size(operands)
    flex = options.out_type if isinstance(options.out_type, FlexFormat) else None
    out = storage(source.x.columns // source.reduction, flex.dtype if flex else options.out_type)
    tile, lanes, tuned = choose_tile(source, stack, out), _lanes(source), tuning()
    is_small = _is_small(source, stack)
    # Triton takes tens of seconds to compile that many loads of MX splits.
    has_mx_splits = source.x.has_scales and source.splits > 1
    unrolls_more = is_small and tile.warps <= 8 and not has_mx_splits
    unroll = tuned.small_unroll if unrolls_more else tuned.unroll
    if source.has_indices:
        unroll = min(-(-source.slots // lanes), max(1, 2 * unroll // source.splits), unroll)
    else:
        source = dataclasses.replace(source, split_unroll=min(source.splits, unroll))
    spec = _Spec(
        source=source,
        slot_unroll=unroll,
        residual=None if operands.residual is None else storage_of(operands.residual),
        residual_stride=stride_of(operands.residual),
        epilogue=function_of(options.epilogue),
        out=out,
        flex=flex,
        out_scale_stride=stride_of(operands.out_scale),
        height=tile.rows,
        width=tile.columns,
        goes_by_strips=_repeats_rows(source),
        lane_bits=lanes.bit_length() - 1,
    )
    elements, scales, summary = runtime.launch(
        jax_topk_reduce_grouped,
        [*to_buffers(operands.x), *operands[1:]],
        [
            *buffer_shapes((stack, source.output_rows), out),
            jax.ShapeDtypeStruct((stack, 2), "int32") if flex else None,
        ],
        programs=stack * tile.programs(source.output_rows, source.x.columns),
        warps=tile.warps,
        spec=spec,
        registers=tuned.small_registers if is_small else None,
        zeroed=[2] if flex else [],
    )
    result = from_buffers(elements, scales, out)
    return (result, summary) if flex else result
