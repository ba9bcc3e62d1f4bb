"""dispatch of an MXArray, as bytes. Zero bytes decode to zero, so unused rows need no more."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._moe.dispatch.primitive import dispatch_tokens
from jax_topk._moe.dispatch.reference import Dispatch, Options, take_tokens
from jax_topk.mx._array import MXArray, from_bytes, to_bytes


def _can_pack(x: MXArray) -> bool:
    """XLA cannot give a symbolic shape its size through a bitcast from two e2m1 to a byte."""
    return not jax.export.is_symbolic_dim(x.data.size)


@jax.custom_jvp
def _bytes_of(x: MXArray) -> tuple[jax.Array, jax.Array]:
    data = to_bytes(x.data) if _can_pack(x) else to_bits(x.data).astype(jnp.uint8)
    return data, to_bytes(x.scales)


@_bytes_of.defjvp
def _refuse_derivative(*_: Any) -> Any:
    """Through bytes, it would silently be zero."""
    raise TypeError(
        "dispatch's x is an MXArray, which has no gradient; put jax.lax.stop_gradient on it"
    )


def dispatch_quantised(x: MXArray, experts: jax.Array, options: Options) -> Dispatch:
    data, scales = _bytes_of(x)
    sent = dispatch_tokens(data, experts, options)
    scales = take_tokens(scales, sent.row_sources, experts.shape[1])
    rows = (from_bytes if _can_pack(x) else from_bits)(sent.rows, x.data.dtype)
    return dataclasses.replace(sent, rows=MXArray(rows, scales))
