"""The public dispatch."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._core.placement import whole_on_each_device
from jax_topk._moe.dispatch.primitive import dispatch_tokens
from jax_topk._moe.dispatch.quantised import dispatch_quantised
from jax_topk._moe.dispatch.reference import Dispatch, Options
from jax_topk._moe.slots import checked_indices
from jax_topk.mx._array import MXArray


def dispatch(
    x: ArrayLike | MXArray,
    experts: ArrayLike,
    num_experts: int,
    *,
    capacity: int | None = None,
    expert_capacity: int | None = None,
    implementation: str | None = None,
) -> Dispatch:
    """Copies each token once for each of its choices, ordered by expert, then token, then slot.

    >>> sent = dispatch(jnp.array([[1.0], [2.0]]), jnp.array([[2, 0], [0, 1]]), 3)
    >>> sent.rows.ravel().tolist(), sent.group_sizes.tolist(), sent.slots.tolist()
    ([1.0, 2.0, 2.0, 1.0], [2, 1, 1], [[3, 0], [1, 2]])
    >>> sent = dispatch(jnp.array([[1.0], [2.0]]), jnp.array([[0], [0]]), 2, expert_capacity=1)
    >>> sent.rows.ravel().tolist(), sent.group_sizes.tolist(), sent.slots.tolist()
    ([1.0, 0.0], [1, 1], [[0], [-1]])

    Args:
        x: Tokens `[..., D]`, an array or an `mx.MXArray`. The leading axes are pooled.
        experts: Integers `[..., K]`, with the same leading axes. A choice outside
            `[0, num_experts)`, as when another device owns that expert, is dropped.
        num_experts: A static integer.
        capacity: How many rows the result has in all, by default one for each choice. Choices that
            fall past it are dropped, so the last experts lose theirs first.
        expert_capacity: In place of `capacity`, gives every expert this many rows, as `all_to_all`
            or a batched matmul needs. Expert e's begin at `e * expert_capacity`, and the earliest
            tokens win them.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        A `Dispatch`. Gradients of its `rows` reach an array `x`.
    """
    x = MXArray(x.data, x.scales) if isinstance(x, MXArray) else arguments.real_array("x", x)
    num_experts = arguments.static_size(
        "num_experts", arguments.static_int("num_experts", num_experts)
    )
    experts = checked_indices("experts", experts, num_experts)
    if not x.shape or x.shape[:-1] != experts.shape[:-1]:
        raise ValueError(
            f"x must be [..., D] and experts [..., K] with the same leading axes, got {x.shape} "
            f"and {experts.shape}"
        )
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)
    capacity = None if capacity is None else arguments.static_size("capacity", capacity)
    if expert_capacity is not None:
        expert_capacity = _checked_expert_capacity(expert_capacity, capacity, num_experts)
    return _dispatch(x, experts, Options(num_experts, capacity, implementation, expert_capacity))


def _checked_expert_capacity(value: Any, capacity: int | None, num_experts: int) -> int:
    size = arguments.static_size("expert_capacity", value)
    if capacity is not None:
        raise ValueError(
            f"give capacity or expert_capacity, not both; got capacity={capacity} and "
            f"expert_capacity={size}"
        )
    arguments.static_size("num_experts * expert_capacity", num_experts * size)
    return size


@functools.partial(jax.jit, static_argnums=2)
def _dispatch(x: Any, experts: jax.Array, options: Options) -> Dispatch:
    tokens = math.prod(x.shape[:-1])
    x, choices = jax.tree.map(
        lambda array: array.reshape(tokens, array.shape[-1]), whole_on_each_device((x, experts))
    )
    send = dispatch_quantised if isinstance(x, MXArray) else dispatch_tokens
    sent = send(x, choices, options)
    return dataclasses.replace(sent, slots=sent.slots.reshape(experts.shape))
