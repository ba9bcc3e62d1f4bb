"""The two grouped products, as operations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core import capability
from jax_topk._core import triton as runtime
from jax_topk._core.choice import Kernel, native_kernel
from jax_topk._core.operation import Operation, Target
from jax_topk._core.primitive import Rule, has_fixed_shapes
from jax_topk._core.stacked import over_stack, stack_size, stacked
from jax_topk._moe.matmul import hopper, reference
from jax_topk._moe.matmul.activation import activate
from jax_topk._moe.matmul.problem import MIN_CAPABILITY, Factors, Options, OuterFactors, Product
from jax_topk._moe.matmul.tiles import group_bounds
from jax_topk._moe.matmul.tuning import (
    has_few_long_sums,
    is_one_float32_matrix,
    is_small,
    outer_splits,
    suits_cublas,
    tuning,
)
from jax_topk._moe.reduce.fused import is_swiglu, why_no_kernel
from jax_topk.mx._array import MXArray

IMPLEMENTATIONS = (None, "xla", "triton", "cuda")


def _why_not_precision(options: Options) -> str | None:
    is_plain = isinstance(options.precision, lax.Precision)
    return None if is_plain else f"no kernel takes precision={options.precision}"


def why_no_tensor_cores(_: Any, options: Any) -> str | None:
    # With no GPU here, the default must suit any. One that is named is taken to suit the user's.
    least = MIN_CAPABILITY if options.implementation else capability.OLDEST
    if capability.compute_capability(least) < MIN_CAPABILITY:
        return f"it needs sm_{MIN_CAPABILITY} or later"
    return _why_not_precision(options)


def _beats_xla(factors: Factors, options: Options) -> bool:
    return not (suits_cublas(factors, options) or has_few_long_sums(factors, options))


def _outer_beats_xla(factors: OuterFactors, _: Options) -> bool:
    """XLA clears the spare rows in a pass over both operands, which loses if the result is thin."""
    is_thin = min(factors.left.shape[2], factors.right.shape[2]) <= tuning().max_thin_float32_side
    return is_thin or not is_one_float32_matrix(factors)


def _in_xla(factors: Any, options: Options, target: Target) -> Any:
    # A TPU takes `lax.ragged_dot`, but under vmap that cannot share an operand.
    is_ragged = target.platform is None and stack_size(factors) == 1
    function: Any = reference.ragged_outer if is_ragged else reference.outer
    if isinstance(factors, Factors):
        function = reference.ragged_product if is_ragged else reference.product
        if target.platform == "cuda" and not _beats_xla(factors, options):
            function = reference.dense_product
    return over_stack(lambda one: function(one, options), factors)


def _activate_in_xla(factors: Factors, options: Options, kernel: Any) -> Product:
    """The kernel makes the sums alone."""
    plain = dataclasses.replace(
        options, activation=None, keeps_sums=False, out_type=jnp.dtype(options.sums_type)
    )
    sums = tuple(
        kernel(factors._replace(weights=(weights,), bias=factors.bias[i : i + 1]), plain).result
        for i, weights in enumerate(factors.weights)
    )

    def finish(one: tuple[tuple[jax.Array, ...], jax.Array]) -> jax.Array:
        result, rows = activate(options.activation, one[0]), factors.row_count()
        is_used = jnp.arange(rows) < group_bounds(one[1], rows)[-1]
        return jnp.where(is_used[:, None], result, 0).astype(options.out_type)

    return Product(over_stack(finish, (sums, factors.sizes)), sums if options.keeps_sums else ())


def _is_built_in(options: Options) -> bool:
    return options.activation is None or is_swiglu(options.activation)


def _lacks_triton(factors: Factors | OuterFactors) -> bool:
    return bool(runtime.why_missing()) or not has_fixed_shapes(factors)


def _prefers_hopper(factors: Factors, options: Options) -> bool:
    """Only Triton can fuse a user's activation, but it is slow to decode MX weights."""
    if has_few_long_sums(factors, options):
        return False
    if isinstance(factors.weights[0], MXArray) or _lacks_triton(factors):
        return True
    if not _is_built_in(options) and not why_no_kernel("activation", options.activation):
        return False
    # The size of the batch may choose, since both kernels give the same bits.
    depth = sum(part.shape[-1] for part in factors.rows)
    columns = (1 + factors.is_paired()) * options.columns(factors.weights[0])
    return not is_small(stack_size(factors) * factors.row_count(), depth, columns)


def _outer_prefers_hopper(factors: OuterFactors, _: Options) -> bool:
    """Only Triton splits a sum. Without it, whole sums are still far quicker than XLA's."""
    if _lacks_triton(factors):
        return True
    left, right, sizes = factors
    rows, sides = left.shape[1] + sizes.shape[1], (left.shape[2], right.shape[2])
    shape = stack_size(factors) * rows, max(sides), min(sides)
    return not (outer_splits(factors) > 1 or is_small(*shape))


def _product_on_hopper(factors: Factors, options: Options) -> Product:
    if _is_built_in(options):
        return hopper.product(factors, options)
    return _activate_in_xla(factors, options, hopper.product)


def _product_in_triton(factors: Factors, options: Options) -> Product:
    from jax_topk._moe.matmul.triton_launch import product

    if why_no_kernel("activation", options.activation):
        return _activate_in_xla(factors, options, product)
    return product(factors, options)


def _outer_in_triton(factors: OuterFactors, options: Options) -> jax.Array:
    from jax_topk._moe.matmul.triton_launch import outer

    return outer(factors, options)


def _hopper_kernel(run: Rule, why_unsuitable: Rule, **more: Any) -> Kernel:
    def why_not(factors: Any, options: Options) -> str | None:
        return _why_not_precision(options) or why_unsuitable(factors, options)

    return native_kernel("cuda", run, why_not, takes_empty=False, **more)


product_p = Operation(
    "jax_topk_grouped_product",
    stacked(reference.product, lowered=_in_xla),
    _hopper_kernel(_product_on_hopper, hopper.why_no_product, is_default=_prefers_hopper),
    runtime.triton_kernel(_product_in_triton, why_no_tensor_cores, is_default=_beats_xla),
)
outer_p = Operation(
    "jax_topk_grouped_outer",
    stacked(reference.outer, lowered=_in_xla),
    _hopper_kernel(hopper.outer, hopper.why_no_outer, is_default=_outer_prefers_hopper),
    runtime.triton_kernel(_outer_in_triton, why_no_tensor_cores, is_default=_outer_beats_xla),
)
