"""max_over_ranks, as an operation. It takes any axis, since moving one would cost a second pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_topk._core.capability import VECTOR_BYTES
from jax_topk._core.choice import native_kernel
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Rules, Target
from jax_topk._core.placement import spec_of, with_spec
from jax_topk._core.primitive import has_fixed_shapes
from jax_topk._select import tuning
from jax_topk._select.keys import NATIVE_TYPES
from jax_topk._select.ranks.reference import max_over_ranks_reference, stack, take_rank

_call = partitionable_call("jax_topk_max_over_ranks")


class Options(NamedTuple):
    axis: int
    stacked: bool
    implementation: str | None


def _in_xla(x: jax.Array, options: Options, target: Target) -> list[jax.Array]:
    return max_over_ranks_reference(x, options.axis, options.stacked, target)


def _result_types(x: Any, options: Options) -> list[Any]:
    def without_axis(sizes: Sequence[Any]) -> tuple[Any, ...]:
        return (*sizes[: options.axis], *sizes[options.axis + 1 :])

    sharding = x.sharding.update(spec=PartitionSpec(*without_axis(tuple(x.sharding.spec))))
    values = x.update(shape=without_axis(x.shape), sharding=sharding)
    if options.stacked:
        return [values.update(shape=(*values.shape, 2), dtype=np.dtype("f4"), weak_type=False)]
    return [values, values.update(dtype=np.dtype("i4"), weak_type=False)]


def _with_whole_ranks(bind: Any, x: jax.Array, options: Options) -> list[jax.Array]:
    spec = [None if i == options.axis else name for i, name in enumerate(spec_of(x))]
    return bind(with_spec(x, spec), options)


def _batch(bind: Any, x: jax.Array, axes: Sequence[int], options: Options) -> Any:
    (mapped,), axis = axes, options.axis
    results = _with_whole_ranks(bind, x, options._replace(axis=axis + (mapped <= axis)))
    return results, mapped - (mapped > axis)


def _jvp(bind: Any, x: jax.Array, moved: jax.Array | None, options: Options) -> Any:
    results = bind(x, options)
    if moved is None:
        return results, [None] * len(results)
    if not options.stacked:
        return results, [take_rank(moved, results[1], options.axis), None]
    tangent = take_rank(moved, results[0][..., 1].astype(jnp.int32), options.axis)
    return results, [jnp.where(np.array([True, False]), tangent.astype(jnp.float32)[..., None], 0)]


def _in_a_kernel(x: jax.Array, options: Options) -> list[jax.Array]:
    types = _result_types(jax.typeof(x), options)
    return _call([x], types, options.axis, axis=np.int32(options.axis))


def _on_a_cpu(x: jax.Array, options: Options) -> list[jax.Array]:
    results = _in_a_kernel(x, options._replace(stacked=False))
    return [stack(*results)] if options.stacked else results


def _why_unsuitable(x: jax.Array, _: Options) -> str | None:
    return None if x.dtype in NATIVE_TYPES else f"no kernel takes {x.dtype}"


def _beats_xla(x: jax.Array, options: Options) -> bool:
    """The kernel gives threads vectors of columns, and splits no column over blocks."""
    ranks, inner = x.shape[options.axis], math.prod(x.shape[options.axis + 1 :])
    are_few = ranks <= tuning.MAX_FEW_RANKS
    if not has_fixed_shapes(x):
        return True
    is_thin = 1 < inner <= tuning.MAX_THIN_COLUMNS and ranks <= tuning.MAX_THIN_RANKS
    if (are_few or is_thin) and x.size <= tuning.MAX_ENTRIES_FOR_ANY_COLUMNS:
        return True
    if inner > 1 and ranks in tuning.SERIAL_RANKS:
        return True
    has_vectors = inner >= tuning.MIN_ADJACENT_COLUMNS and inner * x.itemsize % VECTOR_BYTES == 0
    return has_vectors and (are_few or x.size >= tuning.MIN_COLUMNS_PER_RANK * ranks**2)


max_over_ranks_p = Operation(
    "jax_topk_max_over_ranks",
    Rules(_in_xla, _result_types, _with_whole_ranks, _batch, _jvp),
    native_kernel("cuda", _in_a_kernel, _why_unsuitable, _beats_xla),
    native_kernel(None, _on_a_cpu, _why_unsuitable, platform="cpu", is_exported=False),
)
