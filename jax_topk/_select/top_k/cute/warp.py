"""The instructions that the kernel is written in. dsl.py compiles them; tests run them in NumPy."""

from collections.abc import Callable
from typing import Any, Protocol

# One value for each thread: a condition, or an unsigned integer of `itemsize` 4 or 8. Operators
# wrap round, and take a Python integer on the right.
Value = Any
Values = list[Value]

WARP_LANES = 32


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

    def load(self, address: Value, size: int, wanted: Value | None) -> Values:
        """`size` aligned bytes as 32-bit words; zeros, and no access, where not `wanted`."""

    def store(self, address: Value, size: int, words: Values, wanted: Value) -> None: ...

    def repeat(
        self, count: Value, body: Callable[[Value, Values], Values], state: Values
    ) -> Values:
        """A run-time loop. `count` must be the same throughout a warp."""

    def if_any(self, condition: Value, body: Callable[[], Values], otherwise: Values) -> Values:
        """Runs `body` in the whole of each warp that has a lane where `condition` holds."""
