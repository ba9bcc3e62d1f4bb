"""top_k_dot in plain XLA: a chunk's scores, and then top_k."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.choice import inner_implementation
from jax_topk._core.operation import Target
from jax_topk._core.stacked import over_stack
from jax_topk._search import chunks
from jax_topk._search.problem import Options, Search, Selection, window_of
from jax_topk._select.top_k.primitive import select_rows

_NAN_BITS = np.float32("nan").view(np.uint32)


def scores_of(search: Search, precision: Any, counts: Any = True) -> jax.Array:
    """`[Q, n]`, of unstacked operands. A head's NaN or infinity is 0 where `counts` is false."""
    (queries, head_weights, *_), (keys, bias) = search
    dtype = search.product_type()
    products = jnp.einsum(
        "qhd,nd->qhn",
        queries.astype(dtype),
        keys.astype(dtype),
        precision=precision,
        preferred_element_type=jnp.float32,
    )
    if head_weights is None:
        scores = products[:, 0]
    else:
        # Not a maximum, which on a CPU can lose a NaN.
        is_active = ~(products <= 0) & (counts | jnp.isfinite(products))
        scores = (jnp.where(is_active, products, 0) * head_weights[..., None]).sum(1)
    return scores if bias is None else scores + bias[None]


def _with_one_zero_and_one_nan(scores: jax.Array) -> jax.Array:
    bits = jnp.where(scores == 0, np.uint32(0), to_bits(scores))
    return from_bits(jnp.where(jnp.isnan(scores), _NAN_BITS, bits), jnp.float32)


def _select_chunk(
    search: Search, first: jax.Array | None, count: int, options: Options
) -> Selection:
    if first is not None:
        keys = jax.tree.map(lambda x: chunks.slice_chunk(x, first, count), search.keys)
        search = search._replace(keys=keys)
    return select_rows(
        _with_one_zero_and_one_nan(
            over_stack(lambda one: scores_of(one, options.precision), search)
        ),
        options.k,
        largest=True,
        is_sorted=options.is_sorted,
        implementation=inner_implementation(options.implementation),
        **window_of(search.queries),
    )


def search_in_xla(search: Search, options: Options, target: Target) -> Selection:
    """Of stacked operands."""
    heads, depth = search.queries.vectors.shape[2:]
    has_top_k = options.implementation != "xla" and target.platform is not None
    # A product is stored as it is made, and once more. Sorting takes keys and indices, twice.
    words = 2 * heads + (0 if has_top_k else 6)

    def size(stack: int, chunk: chunks.Chunk) -> int:
        vectors = 2 * depth * (chunk.keys + heads * chunk.queries)  # Sliced, and converted.
        return 4 * stack * (words * chunk.queries * chunk.keys + vectors)

    def run(search: Search) -> Selection:
        is_cpu = target.platform == "cpu"
        chunk = chunks.choose_chunk(search, options.k, size, is_cpu=is_cpu)
        return chunks.in_chunks(search, options, chunk, _select_chunk, skips=is_cpu)

    return chunks.with_shared_keys_pooled(run, search)
