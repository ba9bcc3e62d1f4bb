"""The numbers that tune the grouped products from Python. See cuda/ops/matmul/matmul.h too."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for
from jax_topk._core.stacked import stack_size
from jax_topk._moe.matmul.problem import Factors, Options, OuterFactors
from jax_topk.mx._array import MXArray

# In the reference, fetching a tile's matrix costs about as much as multiplying it by so many rows.
XLA_FETCH_ROWS = 64
# Its tiles' height where the number of rows is symbolic. Higher ones pad small groups more.
XLA_SYMBOLIC_HEIGHT = 128


class Tuning(NamedTuple):
    # Gathering slows Hopper's kernel by a tenth. Where the tensor cores are the limit, and a row
    # meets this many columns, copying the rows first costs less.
    min_group_rows_to_copy: int = 256
    min_columns_to_copy: int = 4096
    # Hopper's kernel takes 3 to 8 microseconds longer to start than Triton's. It makes that up only
    # with more multiplications than this.
    max_small_multiplications: int = 2**31
    # Storing a result takes as long as a sum of so many terms.
    min_counted_depth: int = 512
    # With no more columns than this, half or more of each of its tiles is wasted.
    max_narrow_columns: int = 128
    # No kernel splits a product's sum, as cuBLAS does to fill the chip. That counts with vectors
    # this long, if no more than so many have to move for every row to meet every matrix.
    min_dense_depth: int = 4096
    min_dense_float32_depth: int = 1024
    max_dense_vectors: int = 4096
    # Triton makes a float32 matrix's gradient this thin as fast as it reads the rows.
    max_thin_float32_side: int = 32

    # The rest are the Triton kernels'. Larger tiles read each operand less often, and take more
    # registers and shared memory. The widest needs operands that are not converted.
    max_height: int = 128
    width: int = 128
    roomy_width: int = 256
    # A tile this much higher than the mean group holds most groups whole, and pads little.
    height_over_mean: float = 1.5
    # Under about one for each multiprocessor, tiles shrink, but not below this side.
    min_programs: int = 128
    min_shrunk_side: int = 32
    # Of each row. A low tile is limited by memory, and gains from loads twice as long.
    step_bytes: int = 128
    max_low_height: int = 32
    # More stages hide more latency, and leave room for fewer programs.
    max_stages: int = 4
    # One that turns its operands waits for each product, so a second program must fit beside it.
    max_turning_stages: int = 3
    # Each of its steps is slow, so up to here a low tile that needs no turning finishes sooner.
    max_unturned_multiplications: int = 2**30
    max_unturned_outer_multiplications: int = 2**28
    # A tile takes eight warps, not four, from this size on; from half of it if it converts.
    entries_for_eight_warps: int = 128 * 256
    # A matrix's gradient has its sum split where whole sums would take no more tiles than this, and
    # groups are long enough to pay for a launch that adds the parts.
    max_tiles_to_split: int = 40
    min_group_rows_to_split: int = 1024
    min_rows_per_split: int = 128
    # Programs find their rows from the sizes sooner than XLA's launches list them, if they search
    # no more than this between them.
    max_sizes_to_search: int = 2**20
    max_groups_to_search: int = 512
    # Tiles that run at once share their operands in the L2 cache, most if they make a square.
    band_tiles: int = 8
    # For the activation's derivative. A larger tile has more loads in flight, in fewer programs.
    activation_entries: int = 1024
    activation_warps: int = 4


_TABLE = {90: Tuning()}  # Measured on an H100 and an H200.


def tuning() -> Tuning:
    return tuning_for(_TABLE)


def is_small(rows: int, depth: int, columns: int) -> bool:
    """Whether Triton's kernels are done sooner than Hopper's, with matrices of that shape."""
    tuned = tuning()
    multiplications = rows * max(depth, tuned.min_counted_depth) * columns
    return columns <= tuned.max_narrow_columns or multiplications <= tuned.max_small_multiplications


def has_few_long_sums(factors: Factors, options: Options) -> bool:
    """Whether every row can meet every matrix sooner than one tile gets through its sum."""
    depth, weights, tuned = factors.rows[0].shape[-1], factors.weights[0], tuning()
    groups = stack_size(factors) * factors.sizes.shape[1]
    vectors = groups * (2 * factors.row_count() + options.columns(weights))
    if isinstance(weights, MXArray) or not isinstance(vectors * depth, int):
        return False
    is_wide = factors.product_type().itemsize > 2
    least = tuned.min_dense_float32_depth if is_wide else tuned.min_dense_depth
    return depth >= least and 0 < vectors <= tuned.max_dense_vectors


def is_one_float32_matrix(factors: Factors | OuterFactors) -> bool:
    """Then `lax.ragged_dot` wastes nothing, and cuBLAS turns float32 sooner than Triton."""
    return factors.sizes.shape[1] == 1 and factors.product_type() == "float32"


def suits_cublas(factors: Factors, options: Options) -> bool:
    """XLA may clear the spare rows in a pass of its own, which loses if the result is wide."""
    depth, columns = factors.rows[0].shape[-1], options.columns(factors.weights[0])
    multiplications = factors.row_count() * depth * columns
    is_deep = isinstance(depth - columns, int) and depth >= columns
    is_large = (
        isinstance(multiplications, int) and multiplications > tuning().max_unturned_multiplications
    )
    takes_no_pass = not (options.activation or options.clears_spare_rows)
    is_quicker = (is_deep and not options.transposed) or (is_large and takes_no_pass)
    return is_quicker and is_one_float32_matrix(factors)


def outer_splits(factors: OuterFactors) -> int:
    """Into how many parts the Triton kernel cuts each group's sum."""
    (_, rows, height), width, tuned = factors.left.shape, factors.right.shape[2], tuning()
    groups = factors.sizes.shape[1]
    tiles = stack_size(factors) * groups * -(-height // tuned.max_height) * -(-width // tuned.width)
    if not isinstance(tiles * rows, int) or not 0 < tiles <= tuned.max_tiles_to_split:
        return 1
    if rows < tuned.min_group_rows_to_split * groups:
        return 1
    return min(2 * tuned.min_programs // tiles, rows // groups // tuned.min_rows_per_split)
