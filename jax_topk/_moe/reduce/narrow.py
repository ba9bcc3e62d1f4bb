"""The backward pass of a plain sum of narrow rows, in CUDA. The operands are stacked.

Sorting the slots would be most of the work, so it sums in integers, whose order does not matter.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.arguments import WIDE_TYPES
from jax_topk._core.custom_call import whole_call
from jax_topk._core.stacked import stack_size
from jax_topk._moe.reduce.problem import Gradients, Operands, Options
from jax_topk._moe.reduce.tuning import tuning
from jax_topk.mx._array import MXArray

# As in cuda/ops/reduce.
_MAX_SUMMED_SLOTS, _MAX_SUMMED_ROWS = 2**22, 2**26
_TILE_SLOTS, _SLOT_BYTES, _BLOCK_COLUMNS = 1024, 20, 4
_MAX_COUNT = 2**31 - 1

_call = whole_call("jax_topk_reduce_gradients")


def workspace_bytes(slots: int) -> int:
    return -(-slots // _TILE_SLOTS) * _TILE_SLOTS * _SLOT_BYTES


def why_unsuitable(operands: Operands, dy: jax.Array, options: Options) -> str | None:
    x, indices, weights = operands[:3]
    if isinstance(x, MXArray) or indices is None or operands.scale is not None:
        return "it needs indices, and takes no scale"
    if options.activation or x.shape[1] != 1:
        return "it takes no activation and no splits"
    if any(array.dtype not in WIDE_TYPES for array in (x, weights, dy) if array is not None):
        return "it takes float32, bfloat16 and float16"
    slots = stack_size((operands, dy)) * math.prod(indices.shape[1:])
    if not isinstance(slots * x.size, int) or slots > _MAX_COUNT:
        return f"it takes fixed shapes, and up to {_MAX_COUNT} slots in all"
    return None


def is_narrow(operands: Operands) -> bool:
    """By the row's length alone, since the kernel decides the order of a weight's sum."""
    return operands.x.shape[-1] <= tuning().max_narrow_columns


def sums_rows_sooner(operands: Operands, dy: jax.Array) -> bool:
    """One block takes all the slots of a row, and the sort does not mind how they crowd."""
    (rows, columns), tuned = operands.x.shape[-2:], tuning()
    slots = operands.output_rows() * operands.slots_per_row()
    most_blocks = stack_size((operands, dy)) * (slots + rows) * -(-columns // _BLOCK_COLUMNS)
    return (
        slots <= min(_MAX_SUMMED_SLOTS, tuned.max_unsorted_slots_per_row * rows)
        and all(slots * (columns - free) <= most for most, free in tuned.max_unsorted_terms)
        and rows <= _MAX_SUMMED_ROWS
        and 2 * most_blocks <= _MAX_COUNT
    )


def backward(operands: Operands, dy: jax.Array, wanted: Gradients) -> Gradients:
    x, indices, weights = operands[:3]
    assert indices is not None
    stack = stack_size((operands, dy))
    weights = jnp.zeros(0, jnp.float32) if weights is None else weights

    def result(like: Any, shape: tuple[int, ...], is_wanted: bool) -> Any:
        return jax.core.ShapedArray((stack if is_wanted else 0, *shape), like.dtype)

    dx, dweights, _ = _call(
        [x[:, 0] if wanted.weights else x[:0, 0], indices, weights, dy],
        [
            result(x, x.shape[1:], wanted.x),
            result(weights, indices.shape[1:], wanted.weights),
            jax.core.ShapedArray(
                (stack, wanted.x * workspace_bytes(math.prod(indices.shape[1:]))), jnp.uint8
            ),
        ],
    )
    return Gradients(dx if wanted.x else None, dweights if wanted.weights else None, None)
