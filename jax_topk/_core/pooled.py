"""Turns vmap's axis into one more axis of tokens, for a function that treats each token alone.

Otherwise every example would read the shared operands again, and have a gradient of its own for
them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

from jax_topk._core.placement import spec_of, vary_together
from jax_topk._core.primitive import Rule, define_primitive, jvp_in, mapped_first


def _call(*arrays: jax.Array, function: Any, tree: Any, options: Any, **_: Any) -> list[jax.Array]:
    return jax.tree.leaves(function(*tree.unflatten(arrays), options))


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    count = params["tree"].children()[0].num_leaves
    if any(axis is not None for axis in axes[count:]):
        results = jax.vmap(functools.partial(_call, **params), tuple(axes))(*arrays)
        return results, [0] * len(results)
    per_token = mapped_first(arrays[:count], axes[:count])
    # vmap expects its axis to be sharded as it was.
    like = next(x for x, axis in zip(per_token, axes, strict=False) if axis is not None)
    sharding = jax.typeof(like).sharding.update(
        spec=PartitionSpec(spec_of(like)[0], *spec_of(per_token[0])[1:])
    )
    if any(sharding.spec):
        per_token[0] = jax.sharding.reshard(per_token[0], sharding)
    results = _pooled_p.bind(*per_token, *arrays[count:], **params)
    return results, [0] * len(results)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    results, pushed = jvp_in(functools.partial(_call, **params), primals, moved)
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in pushed]


_pooled_p = define_primitive(
    "jax_topk_pooled",
    lambda x, *_, result_types, options, **__: result_types(x, options),
    mlir.lower_fun(_call, multiple_results=True),
    batch=_batch,
    jvp=_jvp,
)


def _like_first(first: Any, _: Any) -> list[Any]:
    return [first.update(weak_type=False)]


def pooled(
    function: Rule, per_token: Any, whole: Any, options: Any, result_types: Rule = _like_first
) -> Any:
    """The arrays of `function(per_token, whole, options)`, as a list.

    `result_types` lists their types, from that of `per_token`'s first array and the options.
    """
    arrays, tree = jax.tree.flatten((per_token, whole))
    params = {"function": function, "tree": tree, "options": options, "result_types": result_types}
    return _pooled_p.bind(*vary_together(*arrays), **params)
