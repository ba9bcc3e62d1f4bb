"""Launches the kernels of reduce_grouped's backward pass."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_topk._core import triton as runtime
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._moe.reduce import reference
from jax_topk._moe.reduce.fused import is_swiglu
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk._moe.reduce.triton_backward_kernels import (
    Spec,
    jax_topk_reduce_grouped_backward,
    jax_topk_sum_chunks,
)
from jax_topk._moe.reduce.triton_rows import Source, source_of, stride_of
from jax_topk._moe.reduce.tuning import tuning
from jax_topk._moe.slots import filled_or_last, first_slots, group_slots
from jax_topk.mx._storage import buffer_shapes, from_buffers, storage, storage_of, to_buffers


def choose_tile(source: Source) -> runtime.Tile:
    """By the row's length alone, since the tile decides the order of a weight's sum."""
    usual, is_light = tuning().backward_width, source.x.bits == 16 and source.activation is None
    widest = tuning().widest_backward_width if is_light else usual
    widths = [width for width in runtime.widths_up_to(widest) if width >= source.reduction]
    if not source.x.has_scales:
        widths[0] = min(widths[0], ceil_power_of_two(source.x.columns))
    width = runtime.fit_tile(1, source.x.columns, entries=widest, warps=1, widths=widths).columns
    return runtime.Tile(min(max(usual // 2 // width, 1), 32), width, 1)


def _make_spec(source: Source, dy: jax.Array, wanted: Gradients, tile: runtime.Tile) -> Spec:
    slots, tuned = source.output_rows * source.slots, tuning()
    has_chunks = source.has_indices and slots >= tuned.min_slots_for_chunks
    least = max(tuned.min_rows_per_slot_to_skip * slots, tuned.min_rows_to_skip)
    skips_rows = source.has_indices and source.rows >= least
    groups = slots if skips_rows else source.rows
    is_small = tile.programs(groups, source.x.columns) <= tuned.max_programs_to_walk_ahead
    are_few = groups <= tuned.max_programs_to_walk_ahead
    crowd = max(tuned.min_slots_abreast, 0 if are_few else tile.rows)
    abreast = tile.rows if slots >= crowd * groups else 1
    walk_steps = tuned.walk_steps if is_small or slots > 2 * source.rows else 1
    searched = ceil_power_of_two(slots)
    searches = (
        source.has_indices
        and not (has_chunks or skips_rows)
        and tile.rows == 1  # Triton 3.6 fails to compile some searches for several.
        and searched * tile.programs(groups, source.x.columns) <= tuned.max_searched
    )
    has_inverse = source.has_indices and not (searches or skips_rows)
    is_widest = tile.columns == tuned.widest_backward_width
    follows_slots = has_inverse and is_widest and slots <= source.rows
    return Spec(
        source=source,
        dy=storage_of(dy),
        dy_stride=stride_of(dy),
        sums=storage(dy.shape[-1], jnp.float32),
        groups=groups,
        skips_rows=skips_rows,
        follows_slots=follows_slots,
        searched_slots=searched if searches else 0,
        walk_steps=walk_steps,
        chunk_steps=tuned.walk_steps if tile.rows > 1 else walk_steps,
        abreast=abreast,
        chunk=tuned.chunk,
        chunk_step=min(tuned.chunk_step_entries // tile.columns, tuned.chunk),
        chunks=slots // tuned.chunk if has_chunks else 0,
        wants_x=wanted.x,
        wants_weights=wanted.weights,
        wants_scale=wanted.scale,
        reads_x=wanted.weights or wanted.scale or source.activation is not None,
        height=tile.rows // abreast,
        width=tile.columns,
        column_tiles=tile.programs(1, source.x.columns),
    )


def _weight_gradients(dots: jax.Array, operands: Operands, spec: Spec) -> jax.Array:
    """Adds up the column tiles' shares. The kernels write none for an empty slot."""
    assert operands.indices is not None
    assert operands.weights is not None
    is_filled = filled_or_last(operands.indices, spec.source.rows) < spec.source.rows
    # Tile by tile: XLA would choose the order of a reduction by the size of the batch.
    total = sum(dots[:, tile] for tile in range(1, spec.column_tiles)) + dots[:, 0]
    total = total.reshape(len(dots), *operands.indices.shape[1:])
    return jnp.where(is_filled, total, 0).astype(operands.weights.dtype)


def _run_kernels(
    operands: Operands, dy: jax.Array, options: Options, wanted: Gradients
) -> Gradients:
    source, stack = source_of(operands, options), stack_size((operands, dy))
    tile, slots = choose_tile(source), source.output_rows * source.slots
    spec = _make_spec(source, dy, wanted, tile)
    x, weights, scale = to_buffers(operands.x), operands.weights, operands.scale
    inverse: tuple[jax.Array | None, ...] = (None, None)
    groups = None
    if operands.indices is not None and not spec.searched_slots:
        groups = operands.indices.reshape(-1, slots)
        if spec.skips_rows:
            groups = jax.vmap(lambda own: first_slots(own, source.rows))(groups)
        inverse = group_slots(groups, spec.groups, on_gpu=True)
    dots_shape = _floats(stack, spec.column_tiles, slots) if wanted.weights else None
    sums = dots = None
    if spec.chunks:
        sums, dots = runtime.launch(
            jax_topk_sum_chunks,
            [*x, operands.indices, weights, scale, dy, groups, *inverse],
            [_floats(stack, spec.chunks, dy.shape[-1]), dots_shape],
            programs=stack * spec.column_tiles * spec.chunks,
            warps=tile.warps,
            registers=tuning().backward_registers,
            spec=spec,
        )
    programs = -(-spec.groups // spec.height) * spec.column_tiles
    dots, dx, dscale = runtime.launch(
        jax_topk_reduce_grouped_backward,
        [*x, operands.indices, weights, scale, dy, *inverse, sums, dots],
        [
            dots_shape,
            buffer_shapes((stack, source.splits, source.rows), source.x)[0] if wanted.x else None,
            _floats(stack, programs) if wanted.scale else None,
        ],
        programs=stack * programs,
        warps=tile.warps,
        spec=spec,
        registers=tuning().backward_registers if spec.walk_steps > 1 else None,
        zeroed=[1] if spec.skips_rows and wanted.x else [],
        in_place=int(dots is not None),  # The walk fills in the other dots.
    )
    return Gradients(
        from_buffers(dx, None, source.x) if wanted.x else None,
        _weight_gradients(dots, operands, spec) if wanted.weights else None,
        dscale.sum(1) if wanted.scale else None,
    )


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def backward(operands: Operands, dy: jax.Array, options: Options, wanted: Gradients) -> Gradients:
    if options.activation is None or is_swiglu(options.activation):
        return _run_kernels(operands, dy, options, wanted)

    # A user's activation has a derivative only through its reference, so XLA takes that step.
    def activate_rows(one: Operands) -> jax.Array:
        return reference.activate(reference.sum_splits(one.x), one.scale, options)[None]

    activated = over_stack(activate_rows, Operands(operands.x, scale=operands.scale))
    linear = _run_kernels(
        operands._replace(x=activated, scale=None),
        dy,
        dataclasses.replace(options, activation=None),
        Gradients(True, wanted.weights, False),
    )
    dx, dscale = over_stack(
        lambda one: reference.pull_back_rows(one[0], options, wanted, one[1][0]),
        (operands, linear.x),
    )
    return Gradients(dx, linear.weights, dscale)
