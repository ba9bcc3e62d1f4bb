"""top_k through the native kernels: what each can do, and the call itself."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.bits import bit_width
from jax_topk._core.choice import Kernel, native_kernel, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import full_type, over_shared_axes
from jax_topk._select.gather import take_exactly
from jax_topk._select.keys import NATIVE_TYPES, to_keys
from jax_topk._select.top_k import wide
from jax_topk._select.top_k.cute import call as cute
from jax_topk._select.top_k.reference import is_best_of_few
from jax_topk._select.top_k.tuning import tuning

BITONIC_KERNELS = ("bitonic", "cute")
BITONIC_MAX_N = 32768
BITONIC_MAX_K = 512

_FAMILIES = {"bitonic": 1, "sampled": 2}
_call = partitionable_call("jax_topk_top_k")


class Operands(NamedTuple):
    rows: jax.Array
    starts: jax.Array | None
    lengths: jax.Array | None


class Options(NamedTuple):
    k: int  # From 1 to the rows' length.
    largest: bool
    is_sorted: bool
    implementation: str | None


def _why_not_bitonic(operands: Operands, options: Options) -> str | None:
    n, k = operands.rows.shape[-1], options.k
    if n > BITONIC_MAX_N or k > BITONIC_MAX_K:
        return (
            f"it takes n <= {BITONIC_MAX_N} and k <= {BITONIC_MAX_K}, got n={n} and k={k}; "
            "use implementation='sampled'"
        )
    return why_too_wide(operands, options)


def _beats_xla(operands: Operands, options: Options) -> bool:
    """On a GPU, XLA wins at a plain copy, at the best of a few, and with very much to sort."""
    (*batch, n), k, tuned = operands.rows.shape, options.k, tuning()
    count = math.prod(batch)
    if operands.starts is not None or operands.lengths is not None:
        return True
    if is_best_of_few(operands.rows, k, options.is_sorted):
        return False
    if not options.is_sorted:
        return k < n
    if k < tuned.min_k_for_xla or not isinstance(count, int):
        return True
    if count != 1:
        least = tuned.many_rows_entries_per_winner
        if bit_width(operands.rows.dtype) <= 16:
            least = tuned.many_rows_entries_per_16_bit_winner
        return count < tuned.many_rows or n < tuned.many_rows_min_n or k * least <= n
    if k > tuned.large_k:
        return k * tuned.one_row_entries_per_winner_at_large_k <= n
    return k * tuned.one_row_entries_per_winner <= n


def workspace_bytes(n: int, k: int) -> int:
    """Scratch for one row, on any device. Saved programs hold this size: kernels fit within it."""
    if k <= 2048 and n <= 65536:
        return 0
    candidates = 8 * (2 * k + n // 256 + 512)
    marks = n // 8 + n // 2048 + 2048 if k > 2048 else 0
    return (candidates + marks + 255) // 128 * 128


def top_k_ffi(
    rows: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    k: int,
    largest: bool,
    is_sorted: bool,
    family: int = 0,
    call: Any = _call,
) -> tuple[jax.Array, jax.Array]:
    operands = jax.tree.leaves((rows, starts, lengths))
    aval = full_type(*operands)
    values, indices, _ = call(
        operands,
        [
            rows_like(aval, k, rows.dtype),
            rows_like(aval, k, jnp.int32),
            rows_like(aval, workspace_bytes(rows.shape[-1], k), jnp.uint8),
        ],
        rows.ndim - 1,
        largest=largest,
        sorted=is_sorted,
        has_starts=starts is not None,
        has_lengths=lengths is not None,
        family=np.int32(family),
    )
    return values, indices


def top_k_kernel(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    rows, (k, largest, is_sorted, implementation) = operands.rows, options
    select: Any = (
        cute.top_k_cute
        if implementation == "cute"
        else functools.partial(top_k_ffi, family=_FAMILIES.get(implementation or "", 0))
    )
    is_native = rows.dtype in NATIVE_TYPES
    operand = rows if is_native else to_keys(rows, largest)
    values, indices = select(
        operand, *operands[1:], k=k, largest=largest and is_native, is_sorted=is_sorted
    )
    if not is_native:
        values = over_shared_axes(functools.partial(take_exactly, largest=largest), rows, indices)
    return values, indices


def _select_words(
    operands: Operands, options: Options, words: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return top_k_ffi(words, *operands[1:], k=options.k, largest=False, is_sorted=options.is_sorted)


def _by_words(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    select = functools.partial(_select_words, operands, options)
    rows = jnp.broadcast_to(operands.rows, full_type(*jax.tree.leaves(operands)).shape)
    return (wide.best_first if options.is_sorted else wide.by_index)(rows, select, options.largest)


def _words_beat_a_sort(operands: Operands, options: Options, min_sorting_work: int = 0) -> bool:
    rows, tuned = operands.rows, tuning()
    n = rows.shape[-1]
    is_large = not isinstance(rows.size, int) or rows.size + n * n // 16 >= min_sorting_work
    pays = options.k * tuned.wide_entries_per_winner <= n if options.is_sorted else options.k < n
    return bit_width(rows.dtype) == 64 and is_large and pays


def _words_beat_a_gpu_sort(operands: Operands, options: Options) -> bool:
    return _words_beat_a_sort(operands, options, tuning().wide_min_sorting_work)


def _by_marks(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    select = functools.partial(_select_words, operands, options)
    return wide.by_index_after_a_sort(operands.rows, options.k, select, options.largest)


def _marks_beat_a_second_sort(operands: Operands, options: Options) -> bool:
    rows, k = operands.rows, options.k
    is_dense = operands.starts is None and operands.lengths is None
    has_many = not options.is_sorted and k < rows.shape[-1] and not wide.are_few(rows, k)
    return bit_width(rows.dtype) == 64 and is_dense and has_many


def _never(*_: Any) -> bool:
    return False


KERNELS = (
    native_kernel(None, top_k_kernel, why_too_wide, _beats_xla),  # Its plan picks the family.
    native_kernel("cpu", top_k_kernel, why_too_wide, platform="cpu"),
    native_kernel(None, _by_words, is_default=_words_beat_a_gpu_sort),
    native_kernel(None, _by_marks, is_default=_marks_beat_a_second_sort),
    native_kernel(None, _by_words, is_default=_words_beat_a_sort, platform="cpu"),
    native_kernel("bitonic", top_k_kernel, _why_not_bitonic, _never),
    native_kernel("sampled", top_k_kernel, why_too_wide, _never),
    Kernel("cute", "cuda", cute.why_missing, top_k_kernel, _why_not_bitonic, _never),
)
