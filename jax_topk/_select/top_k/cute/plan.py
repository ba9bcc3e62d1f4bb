"""Everything that the kernel is specialised to, and how it is chosen from a shape."""

import dataclasses
import math

import numpy as np

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._select.top_k.cute.warp import WARP_LANES
from jax_topk._select.top_k.tuning import tuning

BLOCK_THREADS = 128
VECTOR_BYTES = 16
_SECTOR_BYTES = 32  # A row's lanes read at least one whole sector at a time.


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
    tuned = tuning()
    vector = 1 if is_ragged else math.gcd(n, VECTOR_BYTES // dtype.itemsize)
    places = ceil_power_of_two(k)
    wanted = max(
        -(-n * dtype.itemsize // tuned.lane_bytes),
        _SECTOR_BYTES // (vector * dtype.itemsize),
        tuned.threads_to_fill_a_gpu // rows if rows else 1,
    )
    useful = -(-n // max(vector, tuned.min_lane_entries))
    lanes = ceil_power_of_two(max(min(wanted, useful, WARP_LANES), places // tuned.max_registers))
    step = max(vector, min(ceil_power_of_two(-(-n // lanes)), tuned.max_registers))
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
        truncates=dtype.itemsize == 4 and n * k <= tuned.max_n_times_k_to_truncate,
    )
