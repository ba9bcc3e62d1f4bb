"""dispatch as an operation, and its gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_topk._core.bits import bit_width
from jax_topk._core.choice import inner_implementation, native_kernel
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation
from jax_topk._core.pullback import tangent
from jax_topk._core.stacked import stack_size, stacked
from jax_topk._moe.dispatch.expert_capacity import spread_out
from jax_topk._moe.dispatch.reference import Dispatch, Options, dispatch_reference, take_or_zero
from jax_topk._moe.reduce.api import reduce_grouped
from jax_topk._moe.slots import is_quicker_to_sort

_call = partitionable_call("jax_topk_dispatch")


def max_chunks(experts: int) -> int:
    """The twin of `max_dispatch_chunks`. It sizes the workspace, so saved programs hold it."""
    return 64 if experts <= 2048 else 0


def _why_unsuitable(operands: tuple[jax.Array, jax.Array], _: Options) -> str | None:
    return f"no kernel takes {operands[0].dtype}" if bit_width(operands[0].dtype) < 8 else None


def _beats_a_sort(operands: tuple[jax.Array, jax.Array], options: Options) -> bool:
    _, tokens, choices = operands[1].shape
    is_chunked = max_chunks(options.experts) > 0
    return is_chunked or not is_quicker_to_sort(tokens * choices, options.experts)


def _in_kernel(operands: tuple[jax.Array, jax.Array], options: Options) -> Dispatch:
    _, tokens, choices = operands[1].shape
    batches, count, chunks = stack_size(operands), tokens * choices, max_chunks(options.experts)
    x, experts = (jnp.broadcast_to(array, (batches, *array.shape[1:])) for array in operands)
    capacity = count if options.capacity is None else options.capacity
    shapes = (
        (options.experts,),
        (tokens, choices),
        (capacity,),
        (capacity,),
        ((options.experts + 1) * (1 + chunks) + count,),
    )
    types = [
        jax.typeof(x).update(shape=(batches, capacity, x.shape[-1]), weak_type=False),
        *(jax.core.ShapedArray((batches, *shape), jnp.int32) for shape in shapes),
    ]
    return Dispatch(*_call([x, experts], types, 1)[:-1])


dispatch_p = Operation(
    "jax_topk_dispatch",
    stacked(dispatch_reference),
    native_kernel("cuda", _in_kernel, _why_unsuitable, _beats_a_sort),
    native_kernel(None, _in_kernel, _why_unsuitable, platform="cpu", is_exported=False),
)


def _send(x: jax.Array, experts: jax.Array, options: Options) -> Dispatch:
    if options.expert_capacity is None:
        return dispatch_p((x, experts), options)
    # Tokens of no width cost nothing to copy, and give the placement alone.
    packed = dispatch_p((experts[:, :0], experts), options._replace(expert_capacity=None))
    return spread_out(x, experts, packed, options.expert_capacity)


def _sum_back(slots: jax.Array, rows: jax.Array, options: Options) -> jax.Array:
    if bit_width(rows.dtype) > 32:  # reduce_grouped sums in float32.
        return take_or_zero(rows, slots).sum(1)
    implementation = inner_implementation(options.implementation)
    return reduce_grouped(rows, slots, out_type=rows.dtype, implementation=implementation)


def _jvp(options: Options, primals: Any, tangents: Any) -> tuple[Dispatch, Dispatch]:
    sent = dispatch_tokens(*primals, options)
    moved = jax.tree.map(lambda y: SymbolicZero(jax.typeof(y).to_tangent_aval()), sent)
    if isinstance(tangents[0], SymbolicZero) or not jnp.issubdtype(sent.rows.dtype, jnp.floating):
        return sent, moved
    choices = jax.core.max_dim(primals[1].shape[1], 1)
    rows = tangent(
        sent.rows,
        [sent.row_sources, sent.slots],
        [tangents[0]],
        push=lambda places, x: take_or_zero(x[0], places[0] // choices),
        pull=lambda places, rows: [_sum_back(places[1], rows, options)],
    )
    return sent, dataclasses.replace(moved, rows=rows)


dispatch_tokens = jax.custom_jvp(_send, nondiff_argnums=(2,))
dispatch_tokens.defjvp(_jvp, symbolic_zeros=True)
