"""The numbers that tune top_k from Python. The C++ kernels' are in cuda/ops/top_k/top_k.h."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for


class Tuning(NamedTuple):
    # For the best of so few, a kernel's fixed work for each row outweighs reading it.
    max_n_times_k_for_xla: int = 4
    # Past this k, ordering the winners costs so much that XLA's radix sort of the row may win.
    min_k_for_xla: int = 4097
    # It does with fewer entries than this for each winner. Its sort fills the chip with one row or
    # with many, but not with a few.
    one_row_entries_per_winner: float = 2.25
    large_k: int = 2**15
    one_row_entries_per_winner_at_large_k: float = 3
    many_rows: int = 64
    many_rows_entries_per_winner: float = 2
    many_rows_entries_per_16_bit_winner: float = 2.75
    many_rows_min_n: int = 8192
    # XLA sorts shorter rows with a network, and so it does twice as many entries in all.
    min_radix_row_per_key_byte: int = 2048

    # Two selections of a 64-bit type end in a sort of 2 k entries, and take seven launches. Sorting
    # the rows is quicker if k is a large part of them, or if they are both few and short. An
    # unsorted result takes three selections and no sort.
    wide_entries_per_winner: int = 6
    wide_min_sorting_work: int = 2**19
    # Of winners in all rows, that XLA compares to put them by index.
    wide_max_pairs: int = 2**21

    # The rest are the CuTe kernel's. A longer share of a row spares merges between lanes, but
    # leaves fewer warps to hide latency.
    lane_bytes: int = 256
    # Rows are spread over more lanes than they need until there are this many threads, or each has
    # so few entries that the merges would outweigh its reading.
    threads_to_fill_a_gpu: int = 2**17
    min_lane_entries: int = 4
    # More would spare shuffles, at a cost in occupancy and compile time.
    max_registers: int = 16
    # The share of rows where truncated keys leave the winners in doubt grows with n * k.
    max_n_times_k_to_truncate: int = 2**16
    # Unrolled steps overlap their loads, but each adds to the compile time.
    max_unrolled_steps: int = 4


_TABLE = {90: Tuning()}  # Measured on an H100 and an H200.


def tuning() -> Tuning:
    return tuning_for(_TABLE)
