"""The numbers that tune reduce_grouped."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for

# Slots in one fused pass of the reference. More would mean fewer passes, but longer to compile.
XLA_UNROLL = 8


class Tuning(NamedTuple):
    # Loads that are unrolled, and so in flight together. More of them take more registers.
    unroll: int = 8
    # A thread takes several vectors until it has this many loads. More hide more latency.
    min_thread_loads: int = 4
    # With fewer programs than this, smaller tiles fill the chip better.
    min_programs: int = 1024
    warps: int = 4
    small_warps: int = 2
    max_width: int = 1024
    # Where rows are read again and again. A wider strip of x would not stay in the L2 cache.
    min_repeats_for_strips: int = 2
    strip_width: int = 256

    # A warp's tile of the backward pass. A wider one reads the slots less often, but takes more
    # registers.
    backward_width: int = 512
    # Longer chunks mean a shorter walk over them, but a longer one over the slots at a row's ends.
    chunk: int = 64
    chunk_warps: int = 4
    # With fewer slots than this, the longest walk costs less than one more launch usually does.
    min_slots_for_chunks: int = 1024


_TABLE = {90: Tuning()}  # Measured on an H100.


def tuning() -> Tuning:
    return tuning_for(_TABLE)
