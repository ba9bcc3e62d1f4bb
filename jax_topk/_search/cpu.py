"""A search of a few queries or a few keys on a CPU. The operands are stacked.

XLA's product would read the other side at half the memory's speed, and only from a chunk's copy.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.choice import native_kernel
from jax_topk._core.custom_call import whole_call
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._search import chunks, tuning
from jax_topk._search.groups import select_best
from jax_topk._search.problem import Options, Search, Selection, window_of
from jax_topk._search.ranking import with_one_zero_and_one_nan
from jax_topk._search.reference import scores_from

_MIN_DEPTH = 32  # As in cpu/products.h.

_call = whole_call("jax_topk_products")


def _sides(search: Search) -> tuple[int, int]:
    """The queries times their heads, and the keys."""
    shared = stack_size(search) if stack_size(search.keys) == 1 else 1
    return shared * math.prod(search.queries.vectors.shape[1:3]), search.keys.vectors.shape[1]


def _products(many: jax.Array, keys_are_few: bool, own: Search, chunk: chunks.Chunk) -> jax.Array:
    """`[stack, Q, H, n]` for a chunk, whose `own` search has its own queries and keys."""
    stack, _, heads, depth = own.queries.vectors.shape
    if keys_are_few:
        few = own.keys.vectors
        first = 0 if chunk.first_query is None else chunk.first_query * heads
    else:
        few = lax.collapse(own.queries.vectors, 1, 3)
        first = 0 if chunk.first_key is None else chunk.first_key
    few = jnp.broadcast_to(few.astype(jnp.float32), (stack, few.shape[1], depth))
    shape = stack, chunk.queries * heads, chunk.keys
    (products,) = _call(
        [few, many, jnp.int32(first)],
        [jax.core.ShapedArray(shape, jnp.float32)],
        many_go_down=keys_are_few,
    )
    return products.reshape(stack, chunk.queries, heads, chunk.keys)


def _search_in_chunks(search: Search, options: Options) -> Selection:
    (heads, depth), has_windows = search.queries.vectors.shape[2:], search.queries.begin is not None
    rows, n = _sides(search)
    # Ahead of the loop, where an axis of one head could make XLA copy them to another layout.
    many = lax.collapse(search.queries.vectors, 1, 3) if n < rows else search.keys.vectors

    def size(stack: int, chunk: chunks.Chunk) -> int:
        # With windows the keys count too, since only whole chunks of them are skipped.
        vectors = chunk.keys if has_windows else min(chunk.queries * heads, chunk.keys)
        return 4 * stack * (3 * chunk.queries * heads * chunk.keys + depth * vectors)

    def select(own: Search, chunk: chunks.Chunk, options: Options) -> Selection:
        own = chunks.with_own_keys(own, chunk)
        parts = _products(many, n < rows, own, chunk), own.queries.head_weights, own.keys.bias
        scores = over_stack(lambda one: scores_from(*one), parts)
        if any(part is not None for part in parts[1:]):
            scores = with_one_zero_and_one_nan(scores)
        return select_best(scores, options, **window_of(own.queries))

    chunk = chunks.choose_chunk(search, options.k, size, is_cpu=True)
    return chunks.in_chunks(search, options, chunk, select, skips=True)


def _search(search: Search, options: Options) -> Selection:
    return chunks.with_shared_keys_pooled(lambda own: _search_in_chunks(own, options), search)


def _why_unsuitable(search: Search, options: Options) -> str | None:
    rows = stack_size(search) * _sides(search)[0]
    if not isinstance(rows, int) or rows >= 2**31 or search.keys.vectors.shape[2] < _MIN_DEPTH:
        return f"it takes a fixed number of queries, of {_MIN_DEPTH} entries or more"
    return None if isinstance(options.precision, lax.Precision) else "it takes no algorithm"


def _beats_xla(search: Search, _: Options) -> bool:
    most = tuning.CPU_PRODUCTS_PER_BYTE * search.product_type().itemsize
    return min(_sides(search)) <= most


KERNEL = native_kernel(
    None, _search, _why_unsuitable, _beats_xla, platform="cpu", takes_empty=False, is_exported=False
)
