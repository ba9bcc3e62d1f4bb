"""Chooses the Triton kernels' tiles, and the padding of their vectors."""

import math

import jax.numpy as jnp

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.capability import VECTOR_BYTES, shared_bytes
from jax_topk._moe.matmul.problem import uses_tensor_cores
from jax_topk._moe.matmul.triton_launch import MIN_SIDE, Shape, choose_shape
from jax_topk._search import chunks
from jax_topk._search.problem import Options, Search
from jax_topk._search.tuning import Tile, tuning

WORD_BYTES = 4
MIN_COLUMNS = 8  # Of a product on the tensor cores.
_PIECES_BYTES = 6  # Of a float32 entry.


def head_lanes(search: Search) -> int:
    return ceil_power_of_two(search.queries.vectors.shape[2])


def _choose_tile(
    search: Search, stack: int, rows: int, keys: int, takes_pieces: bool, stores_all: bool
) -> Tile:
    tuned, has_heads = tuning(), search.queries.head_weights is not None
    is_small = stack * rows * max(keys, tuned.held.keys) < tuned.min_busy_products
    is_held = search.keys.bytes_each() <= tuned.max_held_bytes
    is_wide = rows >= tuned.min_busy_rows and keys >= tuned.min_keys_for_storing
    if stores_all and is_held and is_wide and not (is_small or has_heads):
        return tuned.storing
    if takes_pieces:
        return tuned.small if is_small or rows < tuned.pieces.queries else tuned.pieces
    if rows < tuned.min_busy_rows:
        return tuned.held_few
    if is_small:
        return tuned.small
    if has_heads and keys <= tuned.max_keys_for_one_product:
        return tuned.few_keys_heads
    return tuned.held_heads if has_heads else tuned.held


def _in_one_wave(shape: Shape, stack: int, rows: int, keys: int, itemsize: int) -> Shape:
    """The tile that uses the most multiprocessors, if one lets all the programs run at once."""
    tuned = tuning()
    sides = tuned.paired_side // 2, tuned.paired_side
    programs = {(h, w): stack * -(-rows // h) * -(-keys // w) for h in sides for w in sides}
    fitting = [tile for tile, count in programs.items() if count <= tuned.multiprocessors]
    if not fitting or min(shape.height, shape.width) < sides[0]:
        return shape
    height, width = max(fitting, key=programs.__getitem__)
    stages = min(shared_bytes() // ((height + width) * shape.depth * itemsize), tuned.lone_stages)
    return Shape(height, width, shape.depth, 8 if height == width == sides[1] else 4, stages)


def _shape_for_long_vectors(
    search: Search, stack: int, rows: int, keys: int, options: Options
) -> Shape:
    # Halves of words pass through registers too.
    converts = search.queries.vectors.dtype != search.keys.vectors.dtype
    converts = converts or bool(search.keys.bytes_each() % WORD_BYTES)
    dtype, tuned = search.product_type(), tuning()
    # float32 takes the tiles of 16 bits, with as many bytes in a step.
    shape = choose_shape(
        rows,
        keys,
        stack,
        jnp.bfloat16,
        options.precision,
        converts=converts,
        min_width=MIN_SIDE,
        min_shrunk_side=tuned.paired_side // 2,
    )
    shape = shape._replace(depth=shape.depth * 2 // dtype.itemsize)
    if shape.height == shape.width == tuned.paired_side and not converts:
        shape = shape._replace(stages=min(shape.stages, tuned.paired_stages))
    if not converts and search.queries.head_weights is None:
        shape = _in_one_wave(shape, stack, rows, keys, dtype.itemsize)
    return shape._replace(height=max(shape.height, head_lanes(search)))


def is_very_short(search: Search) -> bool:
    return search.keys.bytes_each() <= tuning().max_bytes_to_stretch


def _stretched(height: int, width: int, scores: int, search: Search) -> tuple[int, int]:
    """A thin tile of very short vectors would have too few loads in flight."""
    tuned = tuning()
    is_thin = min(height, width) <= MIN_SIDE < max(height, width)
    if not (is_thin and is_very_short(search) and scores >= tuned.min_scores_to_stretch):
        return height, width
    return (tuned.stretched_side, width) if height > width else (height, tuned.stretched_side)


def is_in_long_words(search: Search) -> bool:
    size = search.keys.bytes_each()
    return size > tuning().max_held_bytes and size % WORD_BYTES == 0 and size % VECTOR_BYTES != 0


def _special_shape(search: Search, stack: int, rows: int, keys: int) -> Shape | None:
    """The usual tiles are slow for a few vectors on one side, and for ones that load in words."""
    tuned, size, itemsize = tuning(), search.keys.bytes_each(), search.product_type().itemsize
    few = min(max(ceil_power_of_two(min(rows, keys)), MIN_SIDE), tuned.wide_words.side)
    if search.queries.head_weights is not None or is_very_short(search):
        return None
    is_thin = few <= 2 * MIN_SIDE
    tiles = stack * -(-max(rows, keys) // tuned.wide_words.side) * -(-min(rows, keys) // few)
    fills_the_chip = tiles >= tuned.multiprocessors
    if size % WORD_BYTES and is_thin:
        tile = tuned.thin_halves
    elif is_in_long_words(search) and fills_the_chip:
        tile = tuned.thin_words if is_thin else tuned.wide_words
    elif is_in_long_words(search) and is_thin:
        tile = tuned.idle_words
    elif keys <= MIN_SIDE and size > tuned.max_held_bytes:
        tile = tuned.thin_long_keys
        if size <= tuned.max_bytes_for_half_steps:
            tile = tile._replace(step_bytes=tile.step_bytes // 2)
    else:
        return None
    if max(rows, keys) < tile.side:
        return None
    depth = min(tile.step_bytes // itemsize, ceil_power_of_two(search.keys.vectors.shape[2]))
    stages = min(shared_bytes() // ((few + tile.side) * depth * itemsize) - 1, tile.stages)
    sides = (tile.side, few) if keys < rows else (few, tile.side)
    return Shape(*sides, depth, tile.warps, max(stages, 1))


def shape_of_tile(
    search: Search, stack: int, chunk: chunks.Chunk, options: Options, stores_all: bool = False
) -> Shape:
    tuned, dtype, lanes = tuning(), search.product_type(), head_lanes(search)
    depth = max(ceil_power_of_two(search.keys.vectors.shape[2]), MIN_SIDE)
    rows, most_depth = chunk.queries * lanes, tuned.max_held_bytes // dtype.itemsize
    takes_pieces = not uses_tensor_cores(dtype, options.precision)
    if not takes_pieces and (special := _special_shape(search, stack, rows, chunk.keys)):
        return special
    if depth > most_depth and not takes_pieces:
        return _shape_for_long_vectors(search, stack, rows, chunk.keys, options)
    tile = _choose_tile(search, stack, rows, chunk.keys, takes_pieces, stores_all)
    depth = min(depth, most_depth)
    height = max(min(ceil_power_of_two(rows), tile.queries), lanes, MIN_SIDE)
    least = MIN_COLUMNS if search.queries.head_weights is None else MIN_SIDE
    width = max(min(ceil_power_of_two(chunk.keys), tile.keys), least)
    if stores_all and search.queries.head_weights is None:
        height, width = _stretched(height, width, stack * chunk.queries * chunk.keys, search)
    if takes_pieces:
        stages = (shared_bytes() // ((height + width) * depth) - _PIECES_BYTES) // WORD_BYTES
    else:
        stages = (shared_bytes() // (depth * dtype.itemsize) - height) // width - 1
    return Shape(height, width, depth, tile.warps, max(1, min(stages, tile.stages)))


def choose_padding(search: Search) -> int:
    """The zeros that align the vectors, where a copy pays."""
    size, tuned = search.keys.bytes_each(), tuning()
    loads_well = size <= (tuned.max_held_bytes if size % WORD_BYTES else tuned.max_unaligned_bytes)
    counts = math.prod(search.queries.vectors.shape[1:3]), search.keys.vectors.shape[1]
    if loads_well or min(counts) < tuned.min_vectors_to_pad:
        return 0
    return -size % VECTOR_BYTES // search.keys.vectors.dtype.itemsize
