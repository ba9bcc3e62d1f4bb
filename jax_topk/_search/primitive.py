"""top_k_dot of at least one query, key and winner, as an operation."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core import capability
from jax_topk._core.operation import Operation
from jax_topk._core.placement import spec_of
from jax_topk._core.primitive import Rule, mapped_first
from jax_topk._core.stacked import stack_size, stacked
from jax_topk._core.triton import triton_kernel
from jax_topk._moe.matmul.primitive import why_no_tensor_cores
from jax_topk._moe.matmul.problem import uses_tensor_cores
from jax_topk._search import cpu, hopper
from jax_topk._search.problem import Options, Search, Selection
from jax_topk._search.reference import search_in_xla
from jax_topk._search.tuning import tuning

MAX_KERNEL_HEADS = 128


def _shapes(search: Search, options: Options) -> Selection:
    shape = search.queries.vectors.shape[0], options.k
    return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)


def _in_triton(search: Search, options: Options) -> Selection:
    from jax_topk._search.triton_launch import search_in_triton

    if not hopper.can_score(search, options):
        options = options._replace(implementation="triton")
    return search_in_triton(search, options)


def _why_not_triton(search: Search, options: Options) -> str | None:
    if (heads := search.queries.vectors.shape[2]) > MAX_KERNEL_HEADS:
        return f"it takes up to {MAX_KERNEL_HEADS} heads, got {heads}"
    return why_no_tensor_cores(search, options)


def _has_few_long_sums(search: Search, takes_pieces: bool) -> bool:
    tuned, stack, n = tuning(), stack_size(search), search.keys.vectors.shape[1]
    rows, size = math.prod(search.queries.vectors.shape[1:3]), search.keys.bytes_each()
    least = tuned.min_bytes_to_split_for_one if rows == 1 else tuned.min_bytes_to_split
    return (
        isinstance(products := stack * rows * n, int)
        and products < size * tuned.max_products_per_byte_to_split
        and stack * max(rows, n) <= tuned.max_vectors_to_split
        and size >= (tuned.min_bytes_to_split_pieces if takes_pieces else least)
    )


def _beats_xla(search: Search, options: Options) -> bool:
    """Pieces need bfloat16 to be far quicker than float32. A sum of one term needs no tiles."""
    takes_pieces = not uses_tensor_cores(search.product_type(), options.precision)
    is_lone = math.prod(search.queries.vectors.shape[1:3]) == 1
    is_slight = is_lone and search.keys.bytes_each() <= tuning().max_lone_bytes_without_pieces
    n, depth = search.keys.vectors.shape[1:]
    may_skip = search.queries.begin is not None and n > tuning().max_windowed_keys_for_xla
    is_tiny = depth <= tuning().max_lone_depth_for_xla and not may_skip
    return (
        depth > 1
        and not (is_lone and is_tiny)
        and (not takes_pieces or (capability.is_hopper() and not is_slight))
        and not _has_few_long_sums(search, takes_pieces)
    )


_STACKED = stacked(_shapes, lowered=search_in_xla)


def _batch(bind: Rule, search: Search, axes: Sequence[int | None], options: Options) -> Any:
    """More queries for the same keys join those that there are, so no key is copied."""
    arrays, tree = jax.tree.flatten(search.queries)
    if any(axis is not None for axis in axes[len(arrays) :]) or any(
        any(spec_of(x)) for x in arrays
    ):
        return _STACKED.batch(bind, search, axes, options)
    moved = [jnp.moveaxis(x, 0, 1) for x in mapped_first(arrays, axes[: len(arrays)])]
    size, count = moved[0].shape[1:3]
    queries = jax.tree.unflatten(
        tree, [x.reshape(x.shape[0], size * count, *x.shape[3:]) for x in moved]
    )
    found = bind(search._replace(queries=queries), options)
    return [x.reshape(x.shape[0], size, count, options.k) for x in found], 1


search_p = Operation(
    "jax_topk_search",
    _STACKED._replace(batch=_batch),
    triton_kernel(_in_triton, _why_not_triton, is_default=_beats_xla),
    cpu.KERNEL,
)
