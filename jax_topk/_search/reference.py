"""top_k_dot in plain XLA: a chunk's scores, and then top_k."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.operation import Target
from jax_topk._core.rows import columns_of
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._search import chunks
from jax_topk._search.groups import best_groups, best_members, select_best
from jax_topk._search.problem import Options, Queries, Search, Selection, window_of
from jax_topk._search.ranking import best_scores, with_one_zero_and_one_nan
from jax_topk._search.tuning import CPU_DEPTH_PER_PRODUCT, tuning
from jax_topk._select.gather import take_or
from jax_topk._select.keys import to_keys


def scores_from(products: jax.Array, head_weights: Any, bias: Any, counts: Any = True) -> jax.Array:
    """`[Q, n]` from `[Q, H, n]`. A head's NaN or infinity is 0 where `counts` is false."""
    if head_weights is None:
        scores = products[:, 0]
    else:
        # Not a maximum, which on a CPU can lose a NaN.
        is_active = ~(products <= 0) & (counts | jnp.isfinite(products))
        scores = (jnp.where(is_active, products, 0) * head_weights[..., None]).sum(1)
    return scores if bias is None else scores + bias[None]


def scores_of(search: Search, precision: Any, counts: Any = True) -> jax.Array:
    """Of unstacked operands."""
    (queries, head_weights, *_), (keys, bias) = search
    dtype = search.product_type()
    products = jnp.einsum(
        "qhd,nd->qhn",
        queries.astype(dtype),
        keys.astype(dtype),
        precision=precision,
        preferred_element_type=jnp.float32,
    )
    return scores_from(products, head_weights, bias, counts)


def _goes_by_terms(search: Search, options: Options, target: Target) -> bool:
    """XLA would make a lone short query's sums in a product, and then mend them in a pass."""
    shapes = [(1, 1, 1 + i) for i in range(tuning().max_lone_depth_for_xla)]
    is_plain = target.platform == "cuda" and isinstance(options.precision, lax.Precision)
    return is_plain and search.queries.vectors.shape[1:] in shapes


def _scores_by_terms(search: Search) -> jax.Array:
    """Of unstacked operands. It fuses with what follows, and copies no key."""
    (queries, head_weights, *_), (keys, bias) = search
    columns = (jnp.unstack(x.astype(jnp.float32), axis=-1) for x in (queries, keys))
    terms = (query[..., None] * key[None, None] for query, key in zip(*columns, strict=True))
    return scores_from(functools.reduce(jnp.add, terms), head_weights, bias)


def _select_by_groups(
    scores: jax.Array, queries: Queries, size: int, options: Options
) -> Selection:
    """It reads the scores once. To rank them all, XLA would first read and write them again."""
    n, last = scores.shape[-1], np.uint32(2**32 - 1)
    # As keys, since a maximum of floats can lose a NaN. The smaller is the better.
    keys = to_keys(with_one_zero_and_one_nan(scores), True)
    if queries.begin is not None and queries.end is not None:
        columns = columns_of(keys)
        is_inside = (columns >= queries.begin[..., None]) & (columns < queries.end[..., None])
        keys = jnp.where(is_inside, keys, last)
    keys = jnp.pad(keys, [(0, 0), (0, 0), (0, -n % size)], constant_values=last)
    best = keys.reshape(*keys.shape[:2], -(-n // size), size).min(-1)
    groups = best_groups(~best, queries, size, options)
    members = groups[..., None] * size + lax.broadcasted_iota(jnp.int32, (1, 1, 1, size), 3)
    members = members.reshape(*groups.shape[:2], options.k * size)
    own = with_one_zero_and_one_nan(take_or(scores, members, 0))
    own = from_bits(jnp.where(members < n, to_bits(own), last), jnp.float32)
    return best_members(own, groups, queries, size, options)


def _group_size(
    search: Search, stack: Any, chunk: chunks.Chunk, options: Options, target: Target
) -> int:
    """0 where groups would not pay. XLA mends zeros and NaNs for free as it sums heads or terms."""
    tuned, queries = tuning(), search.queries
    is_static = isinstance(stack_size(search) * queries.vectors.shape[1], int)
    mends_for_free = queries.head_weights is not None or _goes_by_terms(search, options, target)
    if target.platform != "cuda" or mends_for_free or not is_static:
        return 0
    count = stack * chunk.queries * chunk.keys
    most = min(chunk.keys // (options.k * tuned.min_keys_per_member), tuned.max_xla_group)
    pays = count >= tuned.min_scores_for_xla_groups and most >= tuned.min_xla_group
    return 1 << (most.bit_length() - 1) if pays else 0


def _select_on_a_cpu(search: Search, options: Options) -> Selection:
    """Of unstacked operands: if the scores were reshaped, XLA would not mend them in place."""
    queries = search.queries
    count, heads = queries.vectors.shape[:2]
    # For a lone query XLA first widens the keys, which takes longer than a second query.
    if count * heads == 1 and search.product_type() == jnp.bfloat16:
        search = search._replace(queries=jax.tree.map(lambda x: jnp.repeat(x, 2, 0), queries))
    scores = scores_of(search, options.precision)[:count]
    # Heads or a bias take a pass anyway, which the mending joins.
    if queries.head_weights is None and search.keys.bias is None:
        return best_scores(scores, options, **window_of(queries))
    return select_best(with_one_zero_and_one_nan(scores), options, **window_of(queries))


def _select_chunk(
    target: Target, search: Search, chunk: chunks.Chunk, options: Options
) -> Selection:
    search = chunks.with_own_keys(search, chunk)
    if target.platform == "cpu":
        return over_stack(lambda one: _select_on_a_cpu(one, options), search)
    if _goes_by_terms(search, options, target):
        scores = over_stack(_scores_by_terms, search)
    else:
        scores = over_stack(lambda one: scores_of(one, options.precision), search)
    if size := _group_size(search, scores.shape[0], chunk, options, target):
        return _select_by_groups(scores, search.queries, size, options)
    return select_best(with_one_zero_and_one_nan(scores), options, **window_of(search.queries))


def _is_read_in_place(search: Search, options: Options, target: Target) -> bool:
    """XLA may pad or widen 16-bit keys, and splits float32 ones if an algorithm is named."""
    is_cpu = target.platform == "cpu"
    if is_cpu and search.queries.begin is not None:
        return False  # In chunks, it skips the keys that no window reaches.
    if _goes_by_terms(search, options, target):
        return True
    is_plain = isinstance(options.precision, lax.Precision) and target.platform is not None
    is_usually_native = is_cpu and search.product_type() == jnp.bfloat16
    return is_plain and (search.keys.vectors.dtype == jnp.float32 or is_usually_native)


def _scratch_bytes(
    search: Search, options: Options, target: Target, stack: int, chunk: chunks.Chunk
) -> int:
    queries, keys = search.queries.vectors, search.keys.vectors
    (heads, depth), ranked = queries.shape[2:], chunk.keys
    if group := _group_size(search, stack, chunk, options, target):
        ranked = chunk.keys // group + options.k * group
    # A product is stored as it is made, and again to be ranked.
    words = heads * (chunk.keys + ranked)
    if options.implementation == "xla" or target.platform is None:
        words += 6 * ranked  # Sorting takes keys and indices, twice.
    # Sliced, and converted. The bound must hold on a CPU that has no bfloat16 product, too.
    query_copies, key_copies = 2 * heads, 2
    if _is_read_in_place(search, options, target):
        is_widened = keys.dtype != jnp.float32 and not _goes_by_terms(search, options, target)
        key_copies = (chunk.keys < keys.shape[1]) + is_widened
        # Ahead of any loop, XLA may copy the queries to another layout.
        if queries.shape[:3] == (stack, chunk.queries, 1) and chunk.keys == keys.shape[1]:
            query_copies = int(queries.dtype != jnp.float32)
    vectors = query_copies * chunk.queries + key_copies * chunk.keys
    return 4 * stack * (words * chunk.queries + depth * vectors)


def _choose_chunk(search: Search, options: Options, target: Target) -> chunks.Chunk:
    (count, heads, depth), n = search.queries.vectors.shape[1:], search.keys.vectors.shape[1]
    size = functools.partial(_scratch_bytes, search, options, target)
    is_cpu, is_in_place = target.platform == "cpu", _is_read_in_place(search, options, target)
    if is_in_place and (chunk := chunks.chunk_of_all_keys(search, size)):
        # On a CPU, small chunks are quicker unless copying their vectors is most of the work.
        few = depth // CPU_DEPTH_PER_PRODUCT
        if not is_cpu or count * heads <= few or (n <= few and chunk.queries == count):
            return chunk
    return chunks.choose_chunk(search, options.k, size, is_cpu=is_cpu)


def search_in_xla(search: Search, options: Options, target: Target) -> Selection:
    """Of stacked operands."""

    def run(search: Search) -> Selection:
        chunk = _choose_chunk(search, options, target)
        select = functools.partial(_select_chunk, target)
        return chunks.in_chunks(search, options, chunk, select, skips=target.platform == "cpu")

    return chunks.with_shared_keys_pooled(run, search)
