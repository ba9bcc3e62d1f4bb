"""The public quantize and dequantize."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_topk._core import arguments
from jax_topk._core.tokens import on_own_tokens, shard_count
from jax_topk._core.triton import IMPLEMENTATIONS
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import BLOCK, Format, check_width, element_type
from jax_topk.mx._primitive import Conversion, convert_p

_E4M3 = Format("e4m3")


def quantize(
    x: ArrayLike,
    format: Format = _E4M3,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = None,
) -> MXArray:
    """Quantises blocks of 32 along the last axis. A last, short block is allowed.

    Elements round to nearest, ties to even. A block with a NaN or an infinity gets a NaN scale and
    zero elements.

    >>> mx.dequantize(mx.quantize(jnp.array([957.0, 1.1])))
    Array([960.   ,   1.125], dtype=float32)

    Args:
        x: Floats `[..., N]`.
        format: The element type, and the rule for the scales.
        out_sharding: Over explicit mesh axes; each device then converts its own rows. By default
            the result is replicated. The scales' last axis is split only between whole blocks.
        implementation: "xla" or "triton". None picks the fastest.
    """
    x = arguments.float_array("x", x)
    arguments.axis_of("x", x, -1)
    if not isinstance(format, Format):
        raise TypeError(f"format must be an mx.Format, got {format!r}")
    check_width("x", x.shape[-1], element_type(format))
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    sharding = arguments.out_sharding(out_sharding, x.shape, x)
    return _convert(with_rows_sharded(x, sharding), Conversion(format, implementation), sharding)


def dequantize(
    a: MXArray,
    dtype: DTypeLike = jnp.float32,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The values of `a`. Those too large for `dtype` become its largest, unless they are infinite.

    >>> mx.dequantize(mx.quantize(jnp.array([1e6])), jnp.float16).tolist()
    [65504.0]

    Args:
        a: An `mx.MXArray`.
        dtype: The result's float type.
        out_sharding: Over explicit mesh axes; each device then converts its own rows. By default
            the result is replicated.
        implementation: "xla" or "triton". None picks the fastest.
    """
    if not isinstance(a, MXArray):
        raise TypeError(f"a must be an mx.MXArray, got {type(a).__name__}")
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    conversion = Conversion(arguments.float_type("dtype", dtype), implementation)
    a = MXArray(a.data, a.scales)
    sharding = arguments.out_sharding(out_sharding, a.shape, a)
    return _convert(with_rows_sharded(a, sharding), conversion, sharding)


def with_rows_sharded(arrays: Any, sharding: NamedSharding | None) -> Any:
    """Reshards every axis but the last, which becomes whole.

    Ahead of jit, this also tells it the devices when there is no current mesh.
    """
    if sharding is None:
        return arrays
    return jax.sharding.reshard(arrays, sharding.update(spec=PartitionSpec(*sharding.spec[:-1])))


def with_sharding(array: jax.Array | MXArray, sharding: NamedSharding) -> Any:
    """Where a device's columns are not whole blocks, it holds all of its rows' scales."""
    columns = BLOCK * shard_count(sharding.mesh, sharding.spec[-1])
    if isinstance(array, MXArray) and array.shape[-1] % columns != 0:
        scales = with_rows_sharded(array.scales, sharding)
        return MXArray(jax.sharding.reshard(array.data, sharding), scales)
    return jax.sharding.reshard(array, sharding)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _convert(x: jax.Array | MXArray, conversion: Conversion, sharding: NamedSharding | None) -> Any:
    if sharding is None:
        return convert_p(x, conversion)
    converted = on_own_tokens(
        lambda own, _: convert_p(own, conversion), x, None, sharding.spec[:-1]
    )
    return with_sharding(converted, sharding)
