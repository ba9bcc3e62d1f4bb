"""Keeps tokens where they are, on a mesh with explicit axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_topk._core.rowwise import vary_together, varying_axes, with_spec


def axes_in(spec: Sequence[Any]) -> tuple[Any, ...]:
    """The mesh axes that a PartitionSpec's entries name."""
    groups = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return tuple(name for group in groups for name in group if name is not None)


def mesh_of(operands: Any) -> AbstractMesh:
    """The current mesh, or else the operands'. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def on_own_tokens(
    function: Callable[[Any, Any], Any], per_token: Any, whole: Any, spec: Sequence[Any]
) -> Any:
    """`function(per_token, whole)`, with each device doing its own tokens. Call it under jit.

    `spec` has a PartitionSpec entry for each token axis. Those axes lead every array of `per_token`
    and of the result, which is sharded by `spec`. `function` sees no array as sharded, and must
    close over none.
    """
    names = axes_in(spec)
    if not names:
        return function(*jax.tree.map(lambda x: with_spec(x, (None,) * x.ndim), (per_token, whole)))
    arrays, tree = jax.tree.flatten((per_token, whole))
    per_token, whole = tree.unflatten(vary_together(*arrays))
    mesh, tokens, devices = mesh_of(arrays), PartitionSpec(*spec), PartitionSpec(names)

    # This moves nothing, but has the devices' gradients summed outside shard_map. Inside one that
    # leaves some mesh axes alone, a bfloat16 sum aborts XLA's CPU compiler before jax 0.12.
    def one_for_each_device(x: jax.Array) -> jax.Array:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
        shape = (math.prod(mesh.shape[name] for name in names), *x.shape)
        return jnp.broadcast_to(x, shape, out_sharding=NamedSharding(mesh, devices))

    def on_one_device(own: Any, copies: Any) -> Any:
        return function(own, jax.tree.map(lambda x: x.squeeze(0), copies))

    # JAX cannot lower what an inner shard_map saves for the backward pass, if that varies over an
    # outer one's axes. Its own operands are the exception.
    is_nested = any(map(varying_axes, arrays))
    mapped = jax.shard_map(
        jax.checkpoint(on_one_device) if is_nested else on_one_device,
        mesh=mesh,
        in_specs=(tokens, devices),
        out_specs=tokens,
        axis_names=frozenset(names),  # Not the others, which vmap may be using.
    )
    return mapped(
        jax.sharding.reshard(per_token, NamedSharding(mesh, tokens)),
        jax.tree.map(one_for_each_device, whole),
    )
