"""Scores a chunk on the CUDA kernel for Hopper. The operands are stacked.

It takes no windows, and a chunk of keys needs none. A key from the chunk before may lift the first
group's maximum, but then it beats every key that it keeps out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core import capability
from jax_topk._core.capability import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from jax_topk._core.custom_call import whole_call
from jax_topk._core.native import LIBRARIES
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.problem import uses_tensor_cores
from jax_topk._search.chunks import Chunk
from jax_topk._search.problem import Options, Search
from jax_topk._search.tuning import tuning

_TILE_QUERIES = TILE_KEYS = 128  # It takes more queries where that is quicker.
LINE_SCORES = LINE_BYTES // 4  # Rows of stored scores are whole cache lines.

_call = whole_call("jax_topk_scores")


def can_score(search: Search, options: Options) -> bool:
    """Of the whole search, before its chunks get windows."""
    queries, keys = search
    return (
        capability.is_hopper()
        and not LIBRARIES["cuda"].problem
        and queries.head_weights is None
        and queries.begin is None
        and queries.vectors.dtype == keys.vectors.dtype
        and uses_tensor_cores(keys.vectors.dtype, options.precision)
    )


def has_long_skewed_keys(search: Search) -> bool:
    """Vectors that start in the middle of a sector are slow to load, and most so in Triton."""
    size = search.keys.bytes_each()
    return size % SECTOR_BYTES != 0 and size >= tuning().min_skewed_hopper_bytes


def _tiles(stack: int, chunk: Chunk) -> int:
    return stack * -(-chunk.queries // _TILE_QUERIES) * -(-chunk.keys // TILE_KEYS)


def rivals_xla(search: Search, stack: int, chunk: Chunk) -> bool:
    size, tuned = search.keys.bytes_each(), tuning()
    return (
        size % LINE_BYTES == 0
        and size <= tuned.max_bytes_to_rival_xla
        and min(chunk.queries, chunk.keys) >= tuned.min_side_to_rival_xla
        and _tiles(stack, chunk) >= tuned.min_tiles_to_rival_xla
    )


def beats_triton(search: Search, stack: int, chunk: Chunk) -> bool:
    """It multiplies better, but starts later, and has only large tiles."""
    size, tiles, tuned = search.keys.bytes_each(), _tiles(stack, chunk), tuning()
    use = stack * chunk.queries * chunk.keys / (tiles * _TILE_QUERIES * TILE_KEYS)
    is_past_a_tile = chunk.queries > _TILE_QUERIES and chunk.keys > TILE_KEYS
    work = tiles * (size + tuned.tile_end_bytes)
    is_large = tiles > tuned.multiprocessors and work >= tuned.min_hopper_work
    is_skewed = has_long_skewed_keys(search) and tiles * use >= tuned.min_skewed_hopper_tiles
    return (
        size % VECTOR_BYTES == 0
        and size >= tuned.min_hopper_bytes
        and use >= (tuned.min_hopper_use_past_a_tile if is_past_a_tile else tuned.min_hopper_use)
        and (is_large or is_skewed)
    )


def score_keys(search: Search, chunk: Chunk, group: int, stores_scores: bool) -> list[Any]:
    """The scores and their groups' maxima, or None for either. Spare columns are -inf."""
    (queries, keys), absent = search, jnp.zeros(0, jnp.float32)
    firsts = [x if x is None else x.astype(jnp.int32)[None] for x in chunk[2:]]
    operands = [queries.vectors[:, :, 0], *keys, *firsts]
    widths = [
        stores_scores * -(-chunk.keys // LINE_SCORES) * LINE_SCORES,
        group and -(-chunk.keys // TILE_KEYS) * TILE_KEYS // group,
    ]
    shapes = [(stack_size(search), chunk.queries, width) for width in widths]
    results = _call(
        [absent if x is None else x for x in operands],
        [jax.core.ShapedArray(shape, jnp.float32) for shape in shapes],
        chunk_keys=np.int32(chunk.keys),
        group=np.int32(group),
    )
    return [x if x.size else None for x in results]
