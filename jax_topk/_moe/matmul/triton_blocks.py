"""What Triton's products share: a program's tile, and loading and multiplying its blocks."""

import dataclasses

import triton
import triton.language as tl

from jax_topk.mx._codec import apply_scales, load_elements
from jax_topk.mx._storage import Storage


@dataclasses.dataclass(frozen=True)
class Matrix:
    """One operand. `rows` counts those of an entry of the stack, over all groups."""

    storage: Storage
    rows: int
    stride: int  # `stride_of` the operand.


@dataclasses.dataclass(frozen=True)
class Tiling:
    height: int
    width: int
    depth: int
    down: int  # Tiles for each entry of the stack; in an outer product, for each group.
    across: int
    band: int  # Tiles one above the other that run at once, and share columns in the L2 cache.
    dtype: str
    precision: str
    turns: bool  # See `load_step`.


@triton.constexpr_function
def type_named(name: str) -> tl.dtype:
    return getattr(tl, name)


@triton.jit
def place(tiling: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which result this program's tile is of, and how far down and across it lies."""
    tiles: tl.constexpr = tiling.down * tiling.across
    result, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    top = tile // (tiling.band * tiling.across) * tiling.band
    height = tl.minimum(tiling.down - top, tiling.band)
    tile -= top * tiling.across
    return result.to(tl.int64), top + tile % height, tile // height


@triton.jit
def load(
    elements: tl.tensor,
    scales: tl.tensor,
    stack: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    matrix: tl.constexpr,
) -> tl.tensor:
    """What is not read is zero."""
    stored: tl.constexpr = matrix.storage
    rows = (stack * (matrix.stride * matrix.rows) + rows)[:, None]
    if stored.has_scales:
        values = load_elements(elements, rows, live[:, None], first, width, stored)
        values = apply_scales(values, scales, rows, live[:, None], first, stored)
    else:  # Not through float32, which would keep the loop from loading ahead.
        columns = tl.multiple_of(first, width) + tl.arange(0, width)[None, :]
        mask = live[:, None] & ((columns < stored.columns) | (stored.columns % width == 0))
        values = tl.load(elements + rows * stored.columns + columns, mask, other=0)
    return values


@triton.jit
def load_step(
    elements: tl.tensor,
    scales: tl.tensor,
    stack: tl.tensor,
    top: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    matrix: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    """`[depth, width]` of a matrix whose rows are summed over, and has `count` from `top` on.

    Hopper needs float32 the other way round, and Triton would turn it an entry at a time. With
    `tiling.turns`, each thread loads four rows, and so holds whole vectors either way.
    """
    if tiling.turns:
        parts = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(4):
            rows = 4 * tl.arange(0, tiling.depth // 4) + i
            parts += (
                load(elements, scales, stack, top + rows, rows < count, first, width, matrix),
            )
        fours = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
        values = tl.reshape(tl.permute(fours, (1, 0, 2, 3)), (width, tiling.depth)).T
    else:
        rows = tl.arange(0, tiling.depth)
        values = load(elements, scales, stack, top + rows, rows < count, first, width, matrix)
    return values


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    dtype: tl.constexpr = type_named(tiling.dtype)
    return tl.dot(left.to(dtype), right.to(dtype), sums, input_precision=tiling.precision)
