"""Everything that the kernel is specialised to, and how it is chosen from a shape."""

import dataclasses
import math

import numpy as np

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._select.top_k.cute.warp import WARP_LANES

BLOCK_THREADS = 128
VECTOR_BYTES = 16

# A longer share of a row spares merges between lanes, but leaves fewer warps to hide latency.
_LANE_BYTES = 256
# Rows are spread over more lanes than they need until there are this many threads.
_THREADS_TO_FILL_A_GPU = 2**17
# A row's lanes read at least one whole sector at a time.
_SECTOR_BYTES = 32
# More would spare shuffles, at a cost in occupancy and compile time.
_MOST_REGISTERS = 16
# The share of rows where truncated keys leave the winners in doubt grows with n * k.
_MOST_N_TIMES_K_TO_TRUNCATE = 2**16


@dataclasses.dataclass(frozen=True)
class Plan:
    dtype: np.dtype
    n: int
    k: int
    largest: bool
    is_sorted: bool
    is_ragged: bool
    row_lanes: int  # The neighbouring lanes that share a row.
    list_lanes: int  # Those of them that share one sorted list.
    batch: int  # Entries that a lane sorts at a time.
    step: int  # Entries that a lane loads at a time: whole batches, and whole vectors.
    vector: int  # Entries in one load. It divides n, so that every row is aligned.
    truncates: bool  # Whether 32-bit keys first try to share one word with their index.

    @property
    def registers(self) -> int:
        """A lane's share of the best list."""
        return min(self.k, self.batch)

    @property
    def capacity(self) -> int:
        return self.registers * self.list_lanes

    @property
    def block_rows(self) -> int:
        return BLOCK_THREADS // self.row_lanes


def choose_plan(
    dtype: np.dtype,
    rows: int | None,
    n: int,
    k: int,
    *,
    largest: bool,
    is_sorted: bool,
    is_ragged: bool,
) -> Plan:
    """`rows` only affects speed. None stands for many."""
    vector = 1 if is_ragged else math.gcd(n, VECTOR_BYTES // dtype.itemsize)
    places = ceil_power_of_two(k)
    wanted = max(
        -(-n * dtype.itemsize // _LANE_BYTES),
        _SECTOR_BYTES // (vector * dtype.itemsize),
        _THREADS_TO_FILL_A_GPU // rows if rows else 1,
    )
    useful = -(-n // max(vector, 4))
    lanes = ceil_power_of_two(max(min(wanted, useful, WARP_LANES), places // _MOST_REGISTERS))
    step = max(vector, min(ceil_power_of_two(-(-n // lanes)), _MOST_REGISTERS))
    batch = min(places, step)
    return Plan(
        dtype=dtype,
        n=n,
        k=k,
        largest=largest,
        is_sorted=is_sorted,
        is_ragged=is_ragged,
        row_lanes=lanes,
        list_lanes=places // batch,
        batch=batch,
        step=step,
        vector=vector,
        truncates=dtype.itemsize == 4 and n * k <= _MOST_N_TIMES_K_TO_TRUNCATE,
    )
