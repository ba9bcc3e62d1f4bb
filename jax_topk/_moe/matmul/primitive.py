"""The primitives of the two grouped products, and the choice of kernel for each."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core import capability
from jax_topk._core import triton as runtime
from jax_topk._core.choice import use_cuda
from jax_topk._core.native import LIBRARIES
from jax_topk._core.stacked import StackedPrimitive, over_stack, stack_size
from jax_topk._moe.matmul import hopper, reference
from jax_topk._moe.matmul.activation import activate
from jax_topk._moe.matmul.problem import LEAST_CAPABILITY, Factors, Options, OuterFactors, Product
from jax_topk._moe.matmul.tiles import group_bounds
from jax_topk._moe.reduce.fused import is_swiglu, why_no_kernel
from jax_topk.mx._array import MXArray

IMPLEMENTATIONS = (None, "xla", "triton", "cuda")


def _choose(factors: Any, options: Options, platform: str | None, why_not_cuda: str | None) -> str:
    asked, unsuitable = options.implementation, None
    if not isinstance(options.precision, lax.Precision):
        unsuitable = f"no kernel takes precision={options.precision}"
    is_empty = any(x.size == 0 for x in jax.tree.leaves(factors))
    # Without the CUDA kernels there is still Triton's, so that needs no warning.
    if asked == "cuda" or (asked is None and not LIBRARIES["cuda"].problem):  # noqa: SIM102
        if use_cuda(asked, platform, unsuitable or why_not_cuda):
            return "xla" if is_empty else "cuda"
    # With no GPU here, the default must suit any. One that is named is taken to suit the user's.
    least = LEAST_CAPABILITY if asked else capability.OLDEST
    if platform == runtime.PLATFORM and capability.compute_capability(least) < LEAST_CAPABILITY:
        unsuitable = f"it needs sm_{LEAST_CAPABILITY} or later"
    return "triton" if runtime.use_triton(asked, platform, factors, unsuitable) else "xla"


def _is_ragged(factors: Any, platform: str | None) -> bool:
    """A TPU takes `lax.ragged_dot`, but under vmap that cannot share an operand."""
    return platform is None and stack_size(factors) == 1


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


def _lower_product(factors: Factors, options: Options, platform: str | None) -> Product:
    is_built_in = options.activation is None or is_swiglu(options.activation)
    has_kernel = not why_no_kernel("activation", options.activation)
    why_not_cuda = hopper.why_no_product(factors, options)
    is_mx = isinstance(factors.weights[0], MXArray)
    if options.implementation is None and has_kernel and not is_built_in and not is_mx:
        why_not_cuda = "only Triton can fuse a user's activation"
    choice = _choose(factors, options, platform, why_not_cuda)
    if choice == "xla":
        function = reference.ragged_product if _is_ragged(factors, platform) else reference.product
        return over_stack(lambda one: function(one, options), factors)
    if choice == "cuda":
        kernel, fuses = hopper.product, is_built_in
    else:
        from jax_topk._moe.matmul import triton_launch

        kernel, fuses = triton_launch.product, has_kernel
    return kernel(factors, options) if fuses else _activate_in_xla(factors, options, kernel)


def _lower_outer(factors: OuterFactors, options: Options, platform: str | None) -> jax.Array:
    choice = _choose(factors, options, platform, hopper.why_no_outer(factors, options))
    if choice == "xla":
        function = reference.ragged_outer if _is_ragged(factors, platform) else reference.outer
        return over_stack(lambda one: function(one, options), factors)
    if choice == "cuda":
        return hopper.outer(factors, options)
    from jax_topk._moe.matmul import triton_launch

    return triton_launch.outer(factors, options)


product_p = StackedPrimitive("jax_topk_grouped_product", reference.product, _lower_product)
outer_p = StackedPrimitive("jax_topk_grouped_outer", reference.outer, _lower_outer)
