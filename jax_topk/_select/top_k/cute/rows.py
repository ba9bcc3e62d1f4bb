"""How a group of lanes reads its row and writes its result.

Values are held at the top of a 32-bit word, so that 16-bit types share the others' code.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_topk._select.keys import worst_value
from jax_topk._select.top_k.cute.plan import VECTOR_BYTES, Plan
from jax_topk._select.top_k.cute.warp import Span, Tiling, Value, Values, Warp

ONES = 2**32 - 1
_SIGN = 2**31


class Buffers(NamedTuple):
    """Addresses. Only ragged rows have the last two, which lie within `[0, n]` and in order."""

    operand: Value
    values: Value
    indices: Value
    begins: Value = None
    ends: Value = None


class Row:
    """One lane's view of a row. Indices count from the window's beginning until they are stored."""

    def __init__(self, warp: Warp, plan: Plan, buffers: Buffers, rows: Value) -> None:
        self.warp, self.plan, self._buffers = warp, plan, buffers
        self._size = plan.dtype.itemsize
        self.member = warp.thread & (plan.row_lanes - 1)
        self.first_place = (warp.thread & (plan.list_lanes - 1)) * plan.registers
        row_in_block = warp.thread >> (plan.row_lanes.bit_length() - 1)
        number = warp.resize(warp.block, 8) * plan.block_rows + warp.resize(row_in_block, 8)
        self._is_writer = (number < rows) & (self.member < plan.list_lanes)
        # Lanes past the last row repeat it, since shuffles need the whole warp.
        self._number = warp.min(number, rows - 1)
        self._begin, self.length = warp.constant(0), warp.constant(plan.n)
        if plan.is_ragged:
            self._begin, end = map(self._read_own, (buffers.begins, buffers.ends))
            self.length = end - self._begin

    def _span(self, buffer: Value, width: int, itemsize: int, begin: Value = None) -> Span:
        begin = self.warp.constant(0) if begin is None else begin
        return Span(buffer, width, itemsize, self._number, begin)

    def _read_own(self, buffer: Value) -> Value:
        return self.warp.load(self._span(buffer, 1, 4), Tiling(), [None])[0]

    def is_inside(self, index: Value, bound: int) -> Value | None:
        """None if it is known to be, given that `index < bound`."""
        return index < self.length if self.plan.is_ragged or bound > self.plan.n else None

    def is_filled(self, register: int) -> Value | None:
        """Whether the row has an entry for that place in the best list."""
        return self.is_inside(self.first_place + register, self.plan.capacity)

    def or_else(self, condition: Value | None, value: Value, number: int = -1) -> Value:
        if condition is None:
            return value
        other = self.warp.constant(number % 256**value.itemsize, value.itemsize)
        return self.warp.select(condition, value, other)

    def load_tile(self, first: Value, tiling: Tiling, wanted: Sequence[Value | None]) -> Values:
        span = self._span(self._buffers.operand, self.plan.n, self._size, self._begin + first)
        return self.warp.load(span, tiling, wanted)

    def load(self, index: Value, wanted: Value | None) -> Value:
        return self.load_tile(index, Tiling(), [wanted])[0]

    def to_key(self, bits: Value) -> Value:
        """The twin of `KeyCodec::key`."""
        return bits ^ self._mask(bits)

    def from_key(self, key: Value) -> Value:
        return key ^ self._mask(key ^ self._flip)

    @property
    def _flip(self) -> int:
        return (0 if self.plan.dtype.kind == "u" else _SIGN) ^ (ONES if self.plan.largest else 0)

    def _mask(self, bits: Value) -> Value:
        if not jnp.issubdtype(self.plan.dtype, jnp.floating):
            return self._flip
        negative_step = ((self._flip ^ (_SIGN - 1)) - self._flip) & ONES
        return (bits >> 31) * negative_step + self._flip

    def write(self, values: Values, indices: Values) -> None:
        """Stores the first k places of a list, and pads those that the row does not fill."""
        indices = [index + self._begin for index in indices]
        if self.plan.is_ragged:
            worst = worst_value(self.plan.dtype, self.plan.largest).view(f"u{self._size}")
            padding = int(worst) << (32 - 8 * self._size)
            filled = [*map(self.is_filled, range(len(values)))]
            values = [self.or_else(*pair, padding) for pair in zip(filled, values, strict=True)]
            indices = [*map(self.or_else, filled, indices)]
        self._store(self._buffers.values, self._size, values)
        self._store(self._buffers.indices, 4, indices)

    def _store(self, buffer: Value, size: int, entries: Values) -> None:
        vector = math.gcd(self.plan.k, len(entries), VECTOR_BYTES // size)
        tiling = Tiling(self.plan.list_lanes, len(entries), 1, vector)
        places = self.warp.columns(tiling)[::vector]
        wanted = [self._is_writer & (place < self.plan.k) for place in places]
        self.warp.store(self._span(buffer, self.plan.k, size), tiling, entries, wanted)
