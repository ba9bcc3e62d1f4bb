"""`axis_name`: a mesh axis, inside shard_map."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.placement import spec_of, vary_together, varying_axes


def device_count(axis_name: Any) -> int:
    try:
        return int(lax.axis_size(axis_name))
    except (NameError, TypeError) as error:
        raise ValueError(
            f"axis_name={axis_name!r} is not a mesh axis here; call inside jax.shard_map over it"
        ) from error


def _all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    x, device = vary_together(x, lax.axis_index(axis_name))
    # Where shard_map does not track what varies, its gradients expect the plain collective.
    to = "invarying" if varying_axes(device) else "varying"
    if any(spec_of(x)):  # JAX's own new axis would take the sharding of the next.
        return lax.all_gather(x[None], axis_name, tiled=True, to=to)
    return lax.all_gather(x, axis_name, to=to)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def gather_exactly(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Every device's `x`, bit for bit, on a new first axis. The result is the same on each."""
    return from_bits(_all_gather(to_bits(x), axis_name), x.dtype)


@gather_exactly.defjvp
def _gather_exactly_jvp(
    axis_name: Hashable, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, Any]:
    gathered = gather_exactly(*primals, axis_name)
    if not jnp.issubdtype(gathered.dtype, jnp.floating):
        return gathered, np.zeros(gathered.shape, jax.dtypes.float0)
    return gathered, _all_gather(*tangents, axis_name)


def side_by_side(part: jax.Array, axis_name: Hashable) -> jax.Array:
    """Every device's `part`, joined along the last axis."""
    parts = jnp.moveaxis(gather_exactly(part, axis_name), 0, -2)
    return parts.reshape(*part.shape[:-1], parts.shape[-2] * part.shape[-1])
