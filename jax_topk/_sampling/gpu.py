"""Calls the CUDA kernels of filter_logits and sample, and tells where they are quickest."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.bits import to_bits
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.primitive import Rule
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import full_type, has_rows_up_to
from jax_topk._sampling.noise import NoiseSource
from jax_topk._sampling.problem import Options, filtered_type, token_type
from jax_topk._sampling.reference import Request, draw, without_nans
from jax_topk._select import tuning
from jax_topk._select.keys import as_native_floats

GRID_WORKSPACE_BYTES = 400 << 10  # As in cuda/ops/logits/logits.h.

_call_filter = partitionable_call("jax_topk_filter")
_call_grid_filter = partitionable_call("jax_topk_grid_filter")
_call_divide = partitionable_call("jax_topk_divide")
_call_draw = partitionable_call("jax_topk_draw")


def filters_on_grid(operands: Any, options: Options) -> bool:
    """Otherwise a row has one cluster."""
    rows = min(operands[0].shape[-1] // tuning.MIN_GRID_FILTER_ROW, tuning.MAX_FEW_ROWS)
    are_many = (options.max_k or 0) > tuning.MAX_LISTED_SURVIVORS
    return are_many and has_rows_up_to(operands, rows)


def _loads_a_gpu_unevenly(operands: Any) -> bool:
    """With no filter, a draw from flat logits takes as long as the busiest multiprocessor does."""
    *batch, n = full_type(*jax.tree.leaves(operands)).shape
    rows, row_blocks = math.prod(batch), -(-n // tuning.DRAWN_ENTRIES_PER_BLOCK)
    if not isinstance(rows, int) or rows * n > tuning.MAX_UNEVEN_ENTRIES_FOR_XLA:
        return False
    waves = rows * row_blocks / tuning.MULTIPROCESSORS
    return row_blocks > tuning.MAX_EVEN_CLUSTER or waves < tuning.MIN_EVEN_LOAD * math.ceil(waves)


def draw_beats_xla(operands: Any, options: Options) -> bool:
    if options.max_k is not None:
        return options.max_k != 1
    n = operands[0].shape[-1]
    if options.has_min_p:
        is_small = has_rows_up_to(operands, tuning.MAX_MIN_P_ENTRIES_FOR_XLA // n)
        is_long = n >= tuning.MIN_UNFILTERED_ROW_FOR_KERNEL
        is_giant = n >= tuning.MIN_GIANT_UNRANKED_ROW
        are_few = has_rows_up_to(operands, tuning.MAX_FEW_ROWS)
        return is_long and not is_small and not (is_giant and are_few)
    few = max(tuning.MAX_FEW_ROWS, tuning.MAX_UNFILTERED_ENTRIES_FOR_XLA // n)
    is_small = n < tuning.MIN_UNFILTERED_ROW_FOR_KERNEL or has_rows_up_to(operands, few)
    return not (is_small or _loads_a_gpu_unevenly(operands))


def _words(*settings: jax.Array) -> list[jax.Array]:
    return [to_bits(setting).astype(jnp.uint32)[..., None] for setting in settings]


def _launch(
    call: Rule, logits: jax.Array, words: list[jax.Array], *types: Any, **attributes: Any
) -> jax.Array:
    operands = [as_native_floats(logits), *words]
    return call(operands, types, logits.ndim - 1, in_words=True, **attributes)[0]


def filter_in_cuda(operands: tuple[jax.Array, Request], options: Options) -> jax.Array:
    logits, request = operands
    filtered, words = filtered_type(full_type(logits, *request), options), _words(*request)
    if filters_on_grid(operands, options):
        types = filtered, rows_like(filtered, GRID_WORKSPACE_BYTES, jnp.uint8)
        return _launch(
            _call_grid_filter, logits, words, *types, has_both_cuts=options.has_both_cuts
        )
    if options.max_k is not None:
        return _launch(_call_filter, logits, words, filtered)
    if options.has_min_p and logits.shape[-1] > tuning.MAX_WHOLE_ROW_TO_DIVIDE:
        words += _words(without_nans(logits).max(-1).astype(jnp.float32))
    elif options.has_min_p:
        words += _words(jnp.full((1,) * (logits.ndim - 1), jnp.nan, jnp.float32))
    return _launch(_call_divide, logits, words, filtered)


def draw_in_cuda(operands: tuple[jax.Array, Request, NoiseSource], options: Options) -> jax.Array:
    logits, request, noise = operands
    if filters_on_grid(operands, options):
        return draw(filter_in_cuda((logits, request), options), noise, stores_scores=False)
    source = jax.tree.leaves(noise)
    key = jnp.concatenate(_words(*source[:2]), -1)  # XLA sees that this is the key as it came.
    words = [*_words(*request), key, *_words(*source[2:])]
    tokens = token_type(full_type(logits, *request, *source), options)
    return _launch(_call_draw, logits, words, tokens)
