"""The public top_k_dot."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import inner_implementation
from jax_topk._core.placement import spec_of, vary_together
from jax_topk._core.pooled import pooled
from jax_topk._core.tokens import on_own_tokens
from jax_topk._core.triton import IMPLEMENTATIONS
from jax_topk._moe.matmul import checks
from jax_topk._search.gradients import find_best
from jax_topk._search.problem import Keys, Options, Queries, Search, Selection
from jax_topk._select import windows
from jax_topk._select.gather import pad_to
from jax_topk._select.top_k import split


def top_k_dot(
    queries: ArrayLike,
    keys: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    head_weights: ArrayLike | None = None,
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    index_offset: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`top_k` of each query's scores with every key, which are never all stored.

    Key i scores `query @ keys[i] + bias[i]`. With head weights, the product becomes
    `head_weights @ relu(query @ keys[i])`. A zero score is +0, and NaN scores rank first.

    >>> top_k_dot(jnp.array([1.0, 2.0]), jnp.array([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]), 2)
    (Array([3., 2.], dtype=float32), Array([1, 2], dtype=int32))

    Args:
        queries: `[..., D]`, or with head weights `[..., H, D]`, of bfloat16, float16 or float32.
        keys: `[n, D]` of such a type. `jax.vmap` gives each sequence its own.
        k: How many to take. This and the arguments from `sorted` to `index_offset` are as in
            `top_k`, where a query is a row.
        bias: `[n]`.
        head_weights: `[..., H]`.
        sorted: Best first if true; otherwise the same keys by ascending index.
        lengths: A query meets only the keys in `[start, start + length)`.
        starts: See `lengths`.
        index_offset: Is added to every index but -1.
        axis_name: Inside `shard_map`, the mesh axis that `keys` and `bias` are split over.
        precision: As for `jnp.dot`.
        implementation: "xla" or "triton". None picks the fastest.

    Returns:
        float32 scores and int32 indices, `[..., k]`. Gradients reach `queries`, `keys`, `bias` and
        `head_weights`.
    """
    vectors, keys = checks.wide_floats("queries", queries), checks.wide_floats("keys", keys)
    form, own_axes = ("[..., D]", 1) if head_weights is None else ("[..., H, D]", 2)
    if vectors.ndim < own_axes:
        raise ValueError(f"queries must be {form}, got shape {vectors.shape}")
    if keys.ndim != 2 or keys.shape[1] != vectors.shape[-1]:
        raise ValueError(
            f"keys must be [n, {vectors.shape[-1]}], to match queries of shape {vectors.shape}, "
            f"got shape {keys.shape}; batch them with jax.vmap"
        )
    for axis in range(-own_axes, 0):
        arguments.axis_of("queries", vectors, axis)
    n, rows = keys.shape[arguments.axis_of("keys", keys, 0)], vectors.shape[:-own_axes]
    bias = arguments.shaped_floats("bias", bias, (n,), "[n]")
    weights = arguments.shaped_floats("head_weights", head_weights, vectors.shape[:-1], "[..., H]")
    k = arguments.static_k(k)
    placing = split.checked_placing(k, n, "keys", rows, starts, lengths, index_offset, axis_name)
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    is_sorted = arguments.static_bool("sorted", sorted)
    options = Options(k, is_sorted, checks.checked_precision(precision), implementation)
    return _top_k_dot(vectors, weights, Keys(keys, bias), *placing, options, axis_name)


@functools.partial(jax.jit, static_argnums=(6, 7))
def _top_k_dot(
    vectors: jax.Array,
    head_weights: jax.Array | None,
    keys: Keys,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    index_offset: jax.Array | None,
    options: Options,
    axis_name: Hashable | None,
) -> Selection:
    if head_weights is None:
        vectors = vectors[..., None, :]
    head_weights, bias = jax.tree.map(lambda x: x.astype(jnp.float32), (head_weights, keys.bias))
    n, rows = keys.vectors.shape[0], vectors.shape[:-2]

    def select(k: int, is_sorted: bool, starts: Any, lengths: Any) -> Selection:
        queries = Queries(vectors, head_weights)
        if starts is not None or lengths is not None:
            bounds = jax.tree.map(lambda x: jnp.broadcast_to(x, rows), (starts, lengths))
            queries = Queries(vectors, head_weights, *windows.window_ends(n, *bounds))
        own = options._replace(k=k, is_sorted=is_sorted)
        return pooled(_search, queries, Keys(keys.vectors, bias), own, _result_types)

    if axis_name is None:
        scores, indices = select(options.k, options.is_sorted, starts, lengths)
    else:
        scores, indices = split.select_split(
            select,
            (*rows, n),
            options.k,
            axis_name=axis_name,
            starts=starts,
            lengths=lengths,
            largest=True,
            is_sorted=options.is_sorted,
            implementation=inner_implementation(options.implementation),
        )
    return scores, windows.offset_by(index_offset, indices)


def _result_types(vectors: Any, options: Options) -> list[Any]:
    spec = jax.sharding.PartitionSpec(*vectors.sharding.spec[:-2], None)
    like = vectors.update(
        shape=(*vectors.shape[:-2], options.k),
        sharding=vectors.sharding.update(spec=spec),
        weak_type=False,
    )
    return [like.update(dtype=jnp.dtype(dtype)) for dtype in (jnp.float32, jnp.int32)]


def _search(queries: Queries, keys: Keys, options: Options) -> Selection:
    def on_one_device(queries: Queries, keys: Keys) -> Selection:
        rows, n = queries.vectors.shape[:-2], keys.vectors.shape[0]
        count, filled = math.prod(rows), min(options.k, n)
        listed = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(rows) :]), queries)
        arrays, tree = jax.tree.flatten(Search(listed, keys))
        if count == 0 or filled == 0:
            empty = (jnp.zeros((count, 0), dtype) for dtype in (jnp.float32, jnp.int32))
            found: Any = vary_together(*empty, *arrays)[:2]
        else:
            search = jax.tree.unflatten(tree, vary_together(*arrays))
            found = find_best(search, options._replace(k=filled))
        scores, indices = pad_to(found[0], found[1], options.k, True)
        return scores.reshape(*rows, options.k), indices.reshape(*rows, options.k)

    return on_own_tokens(on_one_device, queries, keys, spec_of(queries.vectors)[:-2])
