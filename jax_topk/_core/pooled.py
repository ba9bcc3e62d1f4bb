"""Turns vmap's axis into one more axis of tokens, for a function that treats each token alone.

Otherwise every example would read the shared operands again, and have a gradient of its own for
them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

from jax_topk._core.placement import spec_of, vary_together
from jax_topk._core.primitive import define_primitive, jvp_in, mapped_first


def _call(*arrays: jax.Array, function: Any, tree: Any, options: Any) -> list[jax.Array]:
    return [function(*tree.unflatten(arrays), options)]


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    count = params["tree"].children()[0].num_leaves
    if any(axis is not None for axis in axes[count:]):
        return jax.vmap(functools.partial(_call, **params), tuple(axes))(*arrays), [0]
    per_token = mapped_first(arrays[:count], axes[:count])
    # vmap expects its axis to be sharded as it was.
    like = next(x for x, axis in zip(per_token, axes, strict=False) if axis is not None)
    sharding = jax.typeof(like).sharding.update(
        spec=PartitionSpec(spec_of(like)[0], *spec_of(per_token[0])[1:])
    )
    if any(sharding.spec):
        per_token[0] = jax.sharding.reshard(per_token[0], sharding)
    return _pooled_p.bind(*per_token, *arrays[count:], **params), [0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return jvp_in(functools.partial(_call, **params), primals, moved)


_pooled_p = define_primitive(
    "jax_topk_pooled",
    lambda x, *_, **__: [x.update(weak_type=False)],
    mlir.lower_fun(_call, multiple_results=True),
    batch=_batch,
    jvp=_jvp,
)


def pooled(
    function: Callable[..., jax.Array], per_token: Any, whole: Any, options: Any
) -> jax.Array:
    """`function(per_token, whole, options)`, which must be like `per_token`'s first array."""
    arrays, tree = jax.tree.flatten((per_token, whole))
    return _pooled_p.bind(*vary_together(*arrays), function=function, tree=tree, options=options)[0]
