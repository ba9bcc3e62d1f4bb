"""JAX's ragged dot, as the grouped products. Its gradients are the same primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jax_topk._accelerate.takeover import Call
from jax_topk._core import arguments
from jax_topk._core.placement import whole_on_each_device, with_spec
from jax_topk._moe.matmul import checks
from jax_topk._moe.matmul.primitive import outer_p, product_p
from jax_topk._moe.matmul.problem import Factors, Options, OuterFactors


def primitive() -> Primitive:
    """JAX does not export it."""
    shapes = ((1, 1), "float32"), ((1, 1, 1), "float32"), ((1,), "int32")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        program = jax.make_jaxpr(lax.ragged_dot)(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    return program.eqns[-1].primitive


def _product(rows: jax.Array, weights: jax.Array, sizes: jax.Array, options: Options) -> jax.Array:
    return product_p(Factors((rows,), (weights,), sizes), options).result


def _outer(left: jax.Array, right: jax.Array, sizes: jax.Array, options: Options) -> jax.Array:
    return outer_p(OuterFactors(left, right, sizes), options)


def _other_axes(operand: Any, taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(operand.ndim) if axis not in taken]


def _is_served(call: Call, precision: Any) -> bool:
    (left, right, sizes), (result,) = call.operands, call.results
    return (
        all(x.dtype in arguments.WIDE_TYPES for x in (left, right, result))
        and isinstance(precision, lax.Precision)
        and call.params["group_offset"] is None
        and max(*left.shape, *right.shape) < arguments.AXIS_LIMIT
        and not any(
            x.sharding.spec.unreduced or x.sharding.spec.reduced for x in (left, right, result)
        )
        # Each device would do all of ours, but only its share of JAX's product with every group.
        and (call.devices == 1 or call.devices < sizes.shape[-1])
    )


def for_ragged_dot(call: Call) -> Callable[..., list[jax.Array]] | None:
    """Serves products of matrices, with their axes in any order and any batch axes."""
    (left, right, _), (result,) = call.operands, call.results
    numbers = call.params["ragged_dot_dimension_numbers"]
    (left_sum, right_sum), (left_batch, right_batch) = numbers.dot_dimension_numbers
    ragged, group = list(numbers.lhs_ragged_dimensions), list(numbers.rhs_group_dimensions)
    left_kept = _other_axes(left, [*left_batch, *left_sum])
    right_kept = _other_axes(right, [*right_batch, *right_sum, *group])
    precision = checks.plain_precision(call.params["precision"])
    if not (
        len(left_sum) == len(left_kept) == len(right_kept) == 1 and _is_served(call, precision)
    ):
        return None

    multiply: Callable[..., jax.Array]
    if ragged == left_kept:
        multiply, batch_place = _product, 0
        left_axes, right_axes = (
            [*left_kept, *left_sum],
            [*group, *sorted([*right_sum, *right_kept])],
        )
        options = Options(
            result.dtype, precision, None, transposed=bool(right_kept[0] < right_sum[0])
        )
    elif ragged == list(left_sum):
        multiply, batch_place = _outer, 1  # The groups come ahead of the batch.
        left_axes, right_axes = [*left_sum, *left_kept], [*right_sum, *right_kept]
        options = Options(result.dtype, precision, None)
    else:
        return None

    def replacement(*operands: jax.Array) -> list[jax.Array]:
        left, right, sizes = whole_on_each_device(operands)
        function: Any = functools.partial(multiply, options=options)
        for _ in left_batch:
            function = jax.vmap(function, (0, 0, 0 if sizes.ndim > 1 else None), batch_place)
        product = function(
            jnp.transpose(left, [*left_batch, *left_axes]),
            jnp.transpose(right, [*right_batch, *right_axes]),
            checks.narrowed_sizes(sizes),
        )
        return [with_spec(product, result.sharding.spec)]

    return replacement
