"""Keeps tokens where they are, on a mesh with explicit axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_topk._core.placement import spec_of, vary_together, varying_axes, with_spec


def axes_in(spec: Iterable[Any]) -> tuple[Any, ...]:
    """The mesh axes that a PartitionSpec's entries name."""
    groups = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return tuple(name for group in groups for name in group if name is not None)


def shard_count(mesh: Any, entry: Any) -> int:
    """How many parts one entry of a PartitionSpec makes of an axis."""
    return math.prod(mesh.shape[name] for name in axes_in([entry]))


def mesh_of(operands: Any) -> AbstractMesh:
    """The current mesh, or else the operands'. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def is_mapped_over(mesh: AbstractMesh, entry: Any) -> bool:
    """Whether an enclosing vmap is spread over a mesh axis that a PartitionSpec's entry names."""
    others: list[Any] = []

    def note_others() -> None:  # By default, shard_map takes all axes but those.
        others.extend(jax.sharding.get_abstract_mesh().manual_axes)

    if names := axes_in([entry]):
        jax.eval_shape(jax.shard_map(note_others, mesh=mesh, in_specs=(), out_specs=None))
    return not set(names) <= set(others)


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
    per_token, whole = jax.tree.unflatten(tree, vary_together(*arrays))
    mesh, tokens, devices = mesh_of(arrays), PartitionSpec(*spec), PartitionSpec(names)

    # This moves nothing, but has the devices' gradients summed outside shard_map. Inside one that
    # leaves some mesh axes alone, a bfloat16 sum aborts XLA's CPU compiler before jax 0.12.
    def one_for_each_device(x: jax.Array) -> jax.Array:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
        shape = (shard_count(mesh, names), *x.shape)
        return jnp.broadcast_to(x, shape, out_sharding=NamedSharding(mesh, devices))

    operands = (
        jax.sharding.reshard(per_token, NamedSharding(mesh, tokens)),
        jax.tree.map(one_for_each_device, whole),
    )

    # An empty operand of shard_map crashes the compiler of jax 0.11.2, so it is made inside.
    def own_part(x: jax.Array, part: jax.Array | None) -> jax.Array:
        if part is not None:
            return part
        entries = zip(x.shape, spec_of(x), strict=True)
        empty = jnp.zeros([size // shard_count(mesh, entry) for size, entry in entries], x.dtype)
        return jax.lax.pcast(empty, (*names, *sorted(varying_axes(x), key=str)), to="varying")

    def on_one_device(*parts: Any) -> Any:
        own, copies = jax.tree.map(own_part, operands, parts)
        return function(own, jax.tree.map(lambda x: x.squeeze(0), copies))

    # JAX cannot lower what a shard_map saves for the backward pass, if that varies over an
    # outer one's axes, or is empty. Under a checkpoint it saves only its operands, which is safe.
    recomputes = any(varying_axes(x) or x.size == 0 for x in arrays)
    mapped = jax.shard_map(
        jax.checkpoint(on_one_device) if recomputes else on_one_device,
        mesh=mesh,
        in_specs=(tokens, devices),
        out_specs=tokens,
        axis_names=frozenset(names),  # Not the others, which vmap may be using.
    )
    return mapped(*jax.tree.map(lambda x: None if x.size == 0 else x, operands))
