"""The instructions that the kernel is written in. dsl.py compiles them; tests run them in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

# One value for each thread: a condition, or an unsigned integer of `itemsize` 4 or 8. Operators
# wrap round, and take a Python integer on the right.
Value = Any
Values = list[Value]

WARP_LANES = 32


class Tiling(NamedTuple):
    """How neighbouring lanes share a tile of a row: each takes a run in turn, `repeats` times."""

    lanes: int = 1
    run: int = 1
    repeats: int = 1
    vector: int = 1  # Entries in one access. It divides `run`, and the tile is aligned to it.

    @property
    def size(self) -> int:
        return self.lanes * self.run * self.repeats


class Span(NamedTuple):
    """A row of a matrix in memory, from column `begin` on."""

    address: Value
    width: int
    itemsize: int
    row: Value
    begin: Value


class Warp(Protocol):
    thread: Value  # Within its block.
    block: Value

    def constant(self, number: int, itemsize: int = 4) -> Value: ...

    def resize(self, value: Value, itemsize: int) -> Value: ...

    def min(self, a: Value, b: Value) -> Value: ...

    def max(self, a: Value, b: Value) -> Value: ...

    def select(self, condition: Value, a: Value, b: Value) -> Value: ...

    def shuffle_xor(self, value: Value, lane_mask: int) -> Value: ...

    def from_next_lane(self, value: Value) -> Value:
        """The last lane gets its own."""

    def columns(self, tiling: Tiling) -> Values:
        """Where in the tile this lane's entries lie."""

    def load(self, span: Span, tiling: Tiling, wanted: Sequence[Value | None]) -> Values:
        """This lane's entries, each at the top of a 32-bit word, over arbitrary bits.

        `wanted` has a condition for each access, or None for always. The others give zeros.
        """

    def store(self, span: Span, tiling: Tiling, entries: Values, wanted: Values) -> None: ...

    def repeat(
        self, count: Value, body: Callable[[Value, Values], Values], state: Values
    ) -> Values:
        """A run-time loop. `count` must be the same throughout a warp."""

    def if_any(self, condition: Value, body: Callable[[], Values], otherwise: Values) -> Values:
        """Runs `body` in the whole of each warp that has a lane where `condition` holds."""
