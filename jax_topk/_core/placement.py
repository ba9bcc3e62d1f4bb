"""Where arrays lie: their sharding over explicit mesh axes, and the axes they vary over."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec


def varying_axes(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """Inside shard_map, makes each array vary over every mesh axis that any of them does."""
    axes = frozenset().union(*map(varying_axes, arrays))
    lacking = [tuple(sorted(axes - varying_axes(array), key=str)) for array in arrays]
    return [
        lax.pcast(array, names, to="varying") if names else array
        for array, names in zip(arrays, lacking, strict=True)
    ]


def with_spec(array: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """Reshards over explicit mesh axes, if the array's type says otherwise."""
    sharding = jax.typeof(array).sharding
    if tuple(sharding.spec) == tuple(spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec)))


def spec_of(array: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def align_rows(*arrays: jax.Array, rows: int = 1) -> list[jax.Array]:
    """Places the first `rows` arrays alike, each row on one device. The others hold a value for
    each row: they are broadcast, and placed likewise."""
    batch = arrays[0].shape[:-1]
    spread = [*arrays[:rows], *(jnp.broadcast_to(array, batch) for array in arrays[rows:])]
    leader = next((array for array in spread if any(spec_of(array)[: len(batch)])), None)
    if leader is None:
        return vary_together(*(with_spec(array, (None,) * array.ndim) for array in spread))
    sharding = jax.typeof(leader).sharding.update(
        spec=PartitionSpec(*spec_of(leader)[: len(batch)])
    )
    return vary_together(*(jax.sharding.reshard(array, sharding) for array in spread))


def whole_on_each_device(operands: Any) -> Any:
    """Gathers over explicit mesh axes, and inside shard_map makes all operands vary alike."""
    arrays, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(
        tree, vary_together(*(with_spec(x, (None,) * x.ndim) for x in arrays))
    )
