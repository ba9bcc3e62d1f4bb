"""The numbers that tune reduce_grouped."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for

# Slots in one fused pass of the reference. More would mean fewer passes, but longer to compile.
XLA_UNROLL = 8
# From this many rows for each slot, the reference sums a 16-bit gradient only where it is named.
XLA_ROWS_PER_SLOT_TO_SKIP = 4
# On a GPU it compares every slot with every entry of x, for so few entries or so few pairs.
XLA_MAX_COMPARED_ENTRIES = 16
XLA_MAX_COMPARED_PAIRS = 2**23
# A sum of up to this many slots or splits is promised to be made in order.
MAX_ORDERED_TERMS = 64
# A kernel deals more slots out to lanes, and adds those in pairs. These numbers decide how it
# rounds, so they hold on every device. Still longer sums are XLA's, which splits them over blocks.
LANE_TERMS = 32
MAX_LANES = 128
MAX_KERNEL_TERMS = 4096


class Tuning(NamedTuple):
    # Loads that are unrolled, and so in flight together. More of them take more registers.
    unroll: int = 8
    # With too few programs to fill the chip, the time goes in waiting for loads.
    small_unroll: int = 32
    small_registers: int = 128
    # A thread takes several vectors until it has this many loads. More hide more latency.
    min_thread_loads: int = 4
    # Where it gathers rows this narrow that are not whole vectors, each load needs an index and a
    # weight of its own. So it takes what one load brings, or so many entries.
    max_columns_for_one_load: int = 31
    min_narrow_entries: int = 2
    # With fewer warps than this, it goes in one thread's instructions. So threads take less.
    min_warps: int = 2048
    # With fewer programs than this, smaller tiles fill the chip better.
    min_programs: int = 1024
    warps: int = 4
    small_warps: int = 2
    max_width: int = 1024
    # Where rows are read again and again. A wider strip of x would not stay in the L2 cache.
    min_repeats_for_strips: int = 2
    strip_width: int = 256

    # The backward pass of rows up to this long is CUDA's. Large problems pay for that with a
    # second read of x, since the weights' gradient must come the same way at every size.
    max_narrow_columns: int = 511
    # It leaves the gradient of x to the sort if rows have more slots than this on average,
    max_unsorted_slots_per_row: int = 4096
    # or if there are so many terms past so many columns, which cost what sorting would. The second
    # pair is for slots that outgrow the L2 cache.
    max_unsorted_terms: tuple[tuple[int, int], ...] = (2**20, 24), (2**23, 6)

    # From so many slots for each row, a walk takes longer than the reference's comparing.
    min_slots_per_row_to_compare: int = 16

    # A warp's tile of the backward pass. A wider one reads the slots less often, but takes more
    # registers.
    backward_width: int = 512
    # For 16 bits with no activation. Only such a tile gains from following the slots.
    widest_backward_width: int = 1024
    # With this many rows for each slot, clearing the gradient beats visiting every row, if there
    # are enough to pay for four more launches.
    min_rows_per_slot_to_skip: int = 4
    min_rows_to_skip: int = 2**14
    # Comparing so many pairs of a slot and a row takes less than the launch that would invert them.
    max_searched: int = 2**22
    # Longer chunks mean a shorter walk over them, but a longer one over the slots at a row's ends.
    chunk: int = 64
    # Slots of a row whose loads are in flight together, where rows have that many on average,
    # or where programs are so few that registers are spare.
    walk_steps: int = 4
    max_programs_to_walk_ahead: int = 2048
    # Narrow rows share a tile, unless each has this many slots on average. Then its slots do, if
    # they fill it or the rows are few.
    min_slots_abreast: int = 4
    # Of a chunk, whose loads are in flight together.
    chunk_step_entries: int = 2048
    # For a kernel that has several slots in flight.
    backward_registers: int = 128
    # With fewer slots than this, the longest walk costs less than one more launch usually does.
    min_slots_for_chunks: int = 1024


_TABLE = {90: Tuning()}  # Measured on an H100 and an H200.


def tuning() -> Tuning:
    return tuning_for(_TABLE)
