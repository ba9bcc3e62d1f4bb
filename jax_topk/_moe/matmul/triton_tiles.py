"""How a Triton program finds its rows: in a list from tiles.py, or else from the groups' sizes."""

import dataclasses

import triton
import triton.language as tl


@dataclasses.dataclass(frozen=True)
class Listing:
    groups: int
    rows: int
    lanes: int  # A power of two above `groups` if the operand is the sizes, and 0 if it is a list.
    stride: int  # In elements, along the stack.


@triton.jit
def _load_sizes(sizes: tl.tensor, listing: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """With each group's number. The one after the last has the rows that are left."""
    numbers = tl.arange(0, listing.lanes)
    own = tl.load(sizes + numbers, numbers < listing.groups, other=listing.rows)
    return numbers, tl.maximum(own, 0).to(tl.int64)


@triton.jit
def find_tile(
    operand: tl.tensor,
    stack: tl.tensor,
    down: tl.tensor,
    height: tl.constexpr,
    listing: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An entry of `list_tiles`."""
    operand += stack * listing.stride
    if listing.lanes == 0:
        tile = operand + 3 * down.to(tl.int64)
        group, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    else:
        numbers, sizes = _load_sizes(operand, listing)
        firsts = tl.minimum(tl.cumsum(sizes, 0) - sizes, listing.rows)
        rows = tl.minimum(sizes, listing.rows - firsts)
        tiles = (rows + (height - 1)) // height
        above = (down - (tl.cumsum(tiles, 0) - tiles)) * height
        is_own = (above >= 0) & (above < rows)
        group = tl.sum(tl.where(is_own, numbers, 0))
        first = tl.sum(tl.where(is_own, firsts + above, 0).to(tl.int32))
        count = tl.sum(tl.where(is_own, tl.minimum(rows - above, height), 0).to(tl.int32))
    return group.to(tl.int64), first, count


@triton.jit
def find_group(
    operand: tl.tensor, stack: tl.tensor, group: tl.tensor, listing: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its first row and how many it has, as in `group_bounds`."""
    operand += stack * listing.stride
    if listing.lanes == 0:
        first, end = tl.load(operand + group), tl.load(operand + group + 1)
    else:
        numbers, sizes = _load_sizes(operand, listing)
        first = tl.minimum(tl.sum(tl.where(numbers < group, sizes, 0)), listing.rows).to(tl.int32)
        end = tl.minimum(tl.sum(tl.where(numbers <= group, sizes, 0)), listing.rows).to(tl.int32)
    return first, end - first
