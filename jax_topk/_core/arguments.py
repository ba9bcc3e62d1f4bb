"""Checks of public arguments. Every error names the argument and what it got."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_topk._core.tokens import axes_in, mesh_of, shard_count

AXIS_LIMIT = 2**31
WIDE_TYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))


def static_int(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    hint = "; under jit, make it a static argument" if isinstance(value, jax.core.Tracer) else ""
    raise TypeError(f"{name} must be a static integer, got {value!r}{hint}")


def static_size(name: str, value: Any) -> Any:
    """A static integer or, under jax.export, a symbolic one."""
    if jax.export.is_symbolic_dim(value):
        return value
    size = static_int(name, value)
    if not 0 <= size < AXIS_LIMIT - 1:
        raise ValueError(f"{name} must be from 0 to 2**31 - 2, got {size}")
    return size


def static_k(k: Any) -> int:
    k = static_int("k", k)
    if not 0 <= k < AXIS_LIMIT:
        raise ValueError(f"k must be from 0 to 2**31 - 1, got {k}")
    return k


def static_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def from_host(settings: Any, dtype: Any = None) -> Any:
    """Numbers that JAX's own functions would take as static must not trip `jax.transfer_guard`."""
    with jax.transfer_guard_host_to_device("allow"):
        return None if settings is None else jnp.asarray(settings, dtype)


def has_bits(dtype: Any) -> bool:
    """Whether XLA has integers of the same width."""
    return not dtype.name.startswith("float6_")


def real_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | bool | int | float):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    dtype = value.dtype if hasattr(value, "dtype") else np.result_type(value)
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must have a real type, got {dtype}")
    if not has_bits(dtype):
        raise TypeError(f"{name} has type {dtype}, which is not supported; convert it to float8")
    return jnp.asarray(value) if isinstance(value, jax.Array | np.ndarray) else from_host(value)


def float_array(name: str, value: Any) -> jax.Array:
    array = real_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floats, got {array.dtype}")
    return array


def shaped_floats(name: str, value: Any, shape: tuple[int, ...], like: str) -> jax.Array | None:
    """In a type that the kernels read, or None for None."""
    if value is None:
        return None
    array = float_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must be shaped like {like}, {shape}, got {array.shape}")
    return array if array.dtype in WIDE_TYPES else array.astype(jnp.float32)


def float_type(name: str, value: Any, alternatives: str = "") -> np.dtype:
    try:
        dtype = None if value is None else jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).min > 0:
        raise TypeError(f"{name} must be a signed float dtype{alternatives}, got {value!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


def float32_scalar(name: str, value: Any) -> jax.Array:
    array = real_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}")
    return array.astype(jnp.float32)


def integers(name: str, value: Any) -> jax.Array | np.ndarray:
    """Host values stay NumPy arrays, since JAX would cut 64-bit ones short without a word."""
    try:
        is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of integers, got {value!r}") from error
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array


def counts(name: str, value: Any) -> jax.Array | np.ndarray:
    """Integers that stand for "all" once they are large, so Python's own may have any size."""

    def clipped(leaf: Any) -> Any:
        return max(0, min(leaf, AXIS_LIMIT - 1)) if type(leaf) is int else leaf

    return integers(name, jax.tree.map(clipped, value))


def axis_of(name: str, array: jax.Array, axis: Any) -> int:
    """`axis` as a non-negative number, for an axis short enough to index with int32."""
    axis = static_int("axis", axis)
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis={axis} is out of range for {name} of shape {array.shape}")
    length = array.shape[axis]
    if not isinstance(length, int):
        raise ValueError(f"axis {axis} of {name} must have a fixed length, got {length}")
    if length >= AXIS_LIMIT:
        raise ValueError(f"axis {axis} of {name} has {length} entries; the limit is 2**31 - 1")
    return axis % array.ndim


def check_axis_lengths(name: str, shape: tuple[int, ...]) -> None:
    if any(isinstance(size, int) and size >= AXIS_LIMIT for size in shape):
        raise ValueError(f"{name} has shape {shape}; the limit for an axis is 2**31 - 1")


def check_broadcasts(name: str, shape: tuple[int, ...], rows: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(rows), strict=False)
    if len(shape) > len(rows) or any(size != 1 and size != wanted for size, wanted in pairs):
        index = ", ".join([":"] * len(shape) + ["None"] * (len(rows) - len(shape)))
        hint = f"; for the leading axes, pass {name}[{index}]" * (shape == rows[: len(shape)])
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the rows' {rows}{hint}"
        )


def out_sharding(value: Any, shape: tuple[int, ...], operands: Any) -> NamedSharding | None:
    """With an entry for each axis of a result of `shape`, or None if there is nothing to place."""
    if value is None:
        return None
    if not isinstance(value, NamedSharding | PartitionSpec):
        raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, got {value!r}")
    current = mesh_of(operands)
    mesh, spec = (value.mesh, value.spec) if isinstance(value, NamedSharding) else (current, value)
    if not (mesh.empty or current.empty or mesh.abstract_mesh == current):
        raise ValueError(f"out_sharding is on {mesh.abstract_mesh}, but the call is on {current}")
    if spec.unreduced or spec.reduced:
        raise ValueError(f"out_sharding cannot have reduced or unreduced axes, got {spec}")
    if len(spec) > len(shape):
        raise ValueError(f"out_sharding={spec} has more axes than the result, of shape {shape}")
    names = axes_in(spec)
    if len(set(names)) < len(names) or not set(names) <= set(mesh.explicit_axes):
        hint = "; use jax.set_mesh, or pass a NamedSharding" if mesh.empty else ""
        raise ValueError(
            f"out_sharding={spec} may name only the mesh's explicit axes, {mesh.explicit_axes}, "
            f"once each{hint}"
        )
    entries = (*spec, *[None] * (len(shape) - len(spec)))
    for axis, (size, entry) in enumerate(zip(shape, entries, strict=True)):
        if size % (parts := shard_count(mesh, entry)) != 0:
            raise ValueError(
                f"out_sharding={spec} splits axis {axis} of the result, of shape {shape}, into "
                f"{parts} parts, which does not divide it"
            )
    return None if mesh.empty else NamedSharding(mesh, PartitionSpec(*entries))
