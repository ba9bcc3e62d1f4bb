"""The max_over_ranks primitive. It takes any axis, since moving one would cost a second pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jax_topk._core.choice import use_cuda
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import new_primitive, spec_of, with_spec
from jax_topk._select.keys import NATIVE_TYPES
from jax_topk._select.ranks.reference import max_over_ranks_reference, take_rank

_call = partitionable_call("jax_topk_max_over_ranks")


def _abstract_eval(x: Any, *, axis: int, stacked: bool, **_: Any) -> list[Any]:
    def without_axis(sizes: Sequence[Any]) -> tuple[Any, ...]:
        return (*sizes[:axis], *sizes[axis + 1 :])

    sharding = x.sharding.update(spec=PartitionSpec(*without_axis(tuple(x.sharding.spec))))
    values = x.update(shape=without_axis(x.shape), sharding=sharding)
    if stacked:
        return [values.update(shape=(*values.shape, 2), dtype=np.dtype("f4"), weak_type=False)]
    return [values, values.update(dtype=np.dtype("i4"), weak_type=False)]


def bind(x: jax.Array, *, axis: int, **params: Any) -> list[jax.Array]:
    whole_ranks = [None if i == axis else name for i, name in enumerate(spec_of(x))]
    return max_over_ranks_p.bind(with_spec(x, whole_ranks), axis=axis, **params)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int], *, axis: int, **params: Any) -> Any:
    mapped = axes[0]
    results = bind(operands[0], axis=axis + (mapped <= axis), **params)
    return results, [mapped - (mapped > axis)] * len(results)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    results = max_over_ranks_p.bind(*primals, **params)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if isinstance(tangents[0], ad.Zero):
        return results, zeros
    if not params["stacked"]:
        return results, [take_rank(tangents[0], results[1], params["axis"]), zeros[1]]
    tangent = take_rank(tangents[0], results[0][..., 1].astype(jnp.int32), params["axis"])
    return results, [jnp.where(np.array([True, False]), tangent.astype(jnp.float32)[..., None], 0)]


def _lower(
    x: jax.Array, *, axis: int, stacked: bool, implementation: str | None, platform: str | None
) -> list[jax.Array]:
    unsuitable = None if x.dtype in NATIVE_TYPES else f"no kernel takes {x.dtype}"
    if not use_cuda(implementation, platform, unsuitable):
        return max_over_ranks_reference(x, axis, stacked)
    results = _abstract_eval(jax.typeof(x), axis=axis, stacked=stacked)
    return _call([x], results, axis, axis=np.int32(axis))


max_over_ranks_p = new_primitive("jax_topk_max_over_ranks", _abstract_eval)
batching.primitive_batchers[max_over_ranks_p] = _batch
ad.primitive_jvps[max_over_ranks_p] = _jvp
lower_by_platform(max_over_ranks_p, _lower)
