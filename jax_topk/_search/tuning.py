"""The numbers that tune top_k_dot."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for

# For one chunk. The rest of the promised GiB is for top_k's workspace and what XLA keeps beside it.
ROOM_BYTES = 640 << 20
# XLA's product cannot take a chunk in place, so the unfused way may fill nearly all of it.
UNFUSED_ROOM_BYTES = 940 << 20
# On a CPU, larger chunks take up to twice as long, and smaller ones gain little.
CPU_ROOM_BYTES = 64 << 20
# With this many queries in a chunk, reading the keys again for the next one costs little.
QUERIES_TO_SHARE_KEYS = 1024
# Likewise for copying them again.
QUERIES_TO_SHARE_A_COPY = 4096
# To read all the keys costs less than to copy chunks of them, if it is done only so many times, or
# each time for so many queries that the arithmetic takes longer.
READS_FOR_A_COPY = 2
QUERIES_TO_HIDE_A_READ = 128
# On a CPU, only if a key or a query is this many times as long as its products are many.
CPU_DEPTH_PER_PRODUCT = 8
# With more for each byte that it reads, the CPU's kernel is slower than XLA's product.
CPU_PRODUCTS_PER_BYTE = 2
# With fewer, its selection would spend more on mending zeros and NaNs than XLA's pass does.
CPU_KEYS_PER_WINNER_TO_SPARE_A_PASS = 256
# Shorter chunks of keys would spend their time in merging.
MIN_KEYS_PER_WINNER = 16
# What a symbolic number of queries is cut to, and a symbolic batch of keys is taken to be.
SYMBOLIC_QUERIES = 256
SYMBOLIC_STACK = 16

# What the steps of a backward pass cost, in multiplications on tensor cores. On a CPU, too, they
# choose well between gathering the winners' keys and products with all the keys.
GATHERED_ENTRY = 64
GATHERED_ENTRY_FOR_HEADS = 384  # It is stored, and so is its gradient.
STORED_PRODUCT = 400
SLOW_MULTIPLICATION = 8  # Of float32 at the highest precision.


class Tile(NamedTuple):
    queries: int  # Times their heads.
    keys: int
    warps: int
    stages: int


class ThinTile(NamedTuple):
    """For a few vectors on one side."""

    side: int  # The other.
    step_bytes: int
    warps: int
    stages: int


class Tuning(NamedTuple):
    # With vectors this short, a program holds its queries while keys pass through.
    max_held_bytes: int = 256
    held: Tile = Tile(queries=128, keys=128, warps=4, stages=2)
    held_heads: Tile = Tile(queries=256, keys=64, warps=4, stages=3)
    # With this few keys a program is one product, which only other programs can overlap.
    max_keys_for_one_product: int = 16
    few_keys_heads: Tile = Tile(queries=32, keys=16, warps=1, stages=1)
    # With fewer rows of queries than this, the limit is reading the keys.
    min_busy_rows: int = 128
    held_few: Tile = Tile(queries=64, keys=128, warps=4, stages=3)
    # With fewer products, it is the time that one large tile takes.
    min_busy_products: int = 2**23
    small: Tile = Tile(queries=64, keys=64, warps=4, stages=3)
    # Where every score is stored, the limit is writing them. More of these fit at once.
    storing: Tile = Tile(queries=64, keys=128, warps=4, stages=1)
    min_keys_for_storing: int = 17  # With fewer, its programs are too small.
    # With a few very short vectors on one side, a tile has this many of the other.
    stretched_side: int = 256
    max_bytes_to_stretch: int = 64
    min_scores_to_stretch: int = 2**19
    # Vectors that are not whole words load an entry at a time, which takes many registers.
    thin_halves: ThinTile = ThinTile(side=64, step_bytes=256, warps=4, stages=3)
    # Long ones that load a word at a time hold an address for each, so their steps are short.
    thin_words: ThinTile = ThinTile(side=64, step_bytes=128, warps=4, stages=2)
    idle_words: ThinTile = ThinTile(side=32, step_bytes=256, warps=4, stages=4)
    wide_words: ThinTile = ThinTile(side=128, step_bytes=64, warps=4, stages=3)
    # A few long keys. The limit is reading the queries.
    thin_long_keys: ThinTile = ThinTile(side=64, step_bytes=256, warps=4, stages=4)
    max_bytes_for_half_steps: int = 384  # Its second whole step would be mostly empty.
    # Rows of this many scores are padded to whole vectors. Shorter ones would slow top_k.
    min_keys_to_pad: int = 9
    # And from so many, to whole cache lines, which are written sooner.
    min_keys_for_whole_lines: int = 2048
    # For float32 at the highest precision, which goes in steps of `max_held_bytes`.
    pieces: Tile = Tile(queries=64, keys=128, warps=4, stages=2)
    # Long vectors take the grouped products' tiles. With fewer stages, two of this size fit on a
    # multiprocessor, and one multiplies while the other stores its scores.
    paired_side: int = 128
    paired_stages: int = 3
    # Where they all run at once, each has a multiprocessor's shared memory to itself.
    multiprocessors: int = 132
    lone_stages: int = 6
    # A program takes so many tiles of keys that there are about this many, up to `max_span`.
    programs: int = 2048
    max_span: int = 32
    # Of the queries that run at once, and so share keys in the L2 cache.
    band_bytes: int = 8 << 20

    # Hopper's CUDA kernel takes vectors this long, if this part of its tiles is in use,
    min_hopper_bytes: int = 272
    min_hopper_use: float = 0.6
    min_hopper_use_past_a_tile: float = 0.5  # On both sides, where Triton would read more again.
    # and if it has this much work: for each tile, a key's bytes and so many for the epilogue.
    min_hopper_work: int = 580_000
    tile_end_bytes: int = 1024
    # Less will do if a key's bytes are an odd multiple of 16.
    min_skewed_hopper_tiles: int = 80
    min_skewed_hopper_bytes: int = 1024
    # For each score, it saves the time of moving one byte for every so many of a key's.
    key_bytes_per_byte_saved: int = 1000
    # On those skewed keys both lose so much to XLA's product, and Triton a byte more for so many.
    bytes_lost_to_skew: int = 8 << 20
    skewed_key_bytes_per_byte_lost: int = 670

    # It is as quick as XLA's product if vectors are whole cache lines, within these limits.
    max_bytes_to_rival_xla: int = 3584
    min_side_to_rival_xla: int = 400
    min_tiles_to_rival_xla: int = 600

    # XLA's product takes the others, with so many on each side, and so many bytes multiplied.
    min_unfused_side: int = 128
    min_skewed_unfused_side: int = 65
    min_unfused_work: int = 2**32
    min_skewed_unfused_work: int = 2**30  # Triton is slower if a key is not whole cache lines.
    # One program may have to read a whole row of its scores. So that row must be short, or a small
    # part of the work. Others are mended before top_k.
    max_keys_to_mend_winners: int = 2**16
    max_keys_per_query_to_mend_winners: int = 1024
    mending_bytes_per_score: int = 18
    # It saves this much, but to mend a query's winners takes as long as moving so many bytes.
    key_bytes_per_byte_saved_unfused: int = 670
    mending_bytes_per_query: int = 128
    mending_bytes_per_winner: int = 4
    # Its tiles also fit any number of queries. A spare one in ours takes a byte's time for so many.
    key_bytes_multiplied_per_byte: int = 190
    # With a few on one side, it also takes so many bytes of vectors that are not multiples of 16.
    # XLA tries many tiles for those, and saves the time of reading about this part of them.
    min_unaligned_unfused_bytes: int = 32 << 20
    unaligned_bytes_per_byte_saved: int = 3
    max_unaligned_unfused_size: int = 4096  # Of a vector. XLA pads longer ones.
    max_size_for_few_queries: int = 512  # With longer ones, Triton's tiles are as good.
    # A program's tile, and the most steps that it takes through a row, if it can be that wide.
    mended_entries: int = 1024
    mending_steps: int = 16
    # To read only the ends of so few sorted winners would spare no traffic.
    max_winners_at_a_glance: int = 8
    glanced_winners: int = 4096  # Whose loads are in flight together.

    # Groups pay only if the best ones hold at most this part of the keys.
    min_keys_per_member: int = 4
    min_group: int = 8
    # Their two selections and the fetch between them take as long as moving this much.
    group_bytes: int = 48 << 20
    group_bytes_per_query: int = 2048
    group_bytes_per_winner: int = 320
    # In the reference they also save a pass, from so many scores on. XLA reduces short ones slowly.
    min_scores_for_xla_groups: int = 2**22
    min_xla_group: int = 32
    max_xla_group: int = 256
    members: int = 64  # That a program scores again.
    member_stages: int = 3
    # For k = 1 a kernel selects, which takes one more launch unless a tile has all the keys. It
    # compares so many scores in the time of moving one byte.
    min_scores_for_best: int = 2**21
    scores_compared_per_byte: int = 2
    # It compares a whole tile's, so it is slower than storing those of so few very short queries.
    max_queries_to_store: int = 4
    # Peaks take four more launches, in which this much could have been read.
    peaks_bytes: int = 32 << 20

    # A vector that is not a multiple of 16 bytes is loaded in small parts. That costs little if it
    # is held, or if the parts are whole words and it is no longer than this.
    max_unaligned_bytes: int = 1024
    # Others are padded, a chunk at a time, if there is more than one tile each way.
    min_vectors_to_pad: int = 129
    # A sum is never split, as cuBLAS does to fill the chip. That counts with vectors this long, and
    # fewer products than this for each of their bytes, unless one side alone makes enough tiles.
    min_bytes_to_split: int = 4096
    min_bytes_to_split_for_one: int = 2560  # A lone query.
    min_bytes_to_split_pieces: int = 1024
    max_products_per_byte_to_split: int = 128
    max_vectors_to_split: int = 8192
    # XLA sums so few terms for a lone query sooner than a tile does, but it skips no keys.
    max_lone_depth_for_xla: int = 4
    max_windowed_keys_for_xla: int = 3 << 20
    # For a lone query this short, cutting the keys into pieces takes longer than reading them.
    max_lone_bytes_without_pieces: int = 64


_TABLE = {90: Tuning()}  # Measured on an H100 and an H200.


def tuning() -> Tuning:
    return tuning_for(_TABLE)


def mends_winners(rows: int, n: int) -> bool:
    """Of the unfused way."""
    tuned = tuning()
    return n <= max(tuned.max_keys_to_mend_winners, rows * tuned.max_keys_per_query_to_mend_winners)
