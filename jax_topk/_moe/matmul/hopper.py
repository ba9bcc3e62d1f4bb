"""Calls the CUDA kernels, which are for Hopper and 16-bit types. The operands are stacked."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core import capability
from jax_topk._core.custom_call import whole_call
from jax_topk._core.stacked import over_stack, stack_size
from jax_topk._moe.matmul.problem import Factors, Options, OuterFactors, Product
from jax_topk._moe.matmul.tuning import tuning
from jax_topk._moe.reduce.primitive import copy_rows
from jax_topk.mx._array import MXArray, to_bytes
from jax_topk.mx._format import ELEMENT_TYPES

# After 0 for plain weights. Their order is part of the FFI signature.
_FORMATS = [ELEMENT_TYPES[name] for name in ("e2m1", "e4m3", "e5m2")]
_VECTOR, _MX_STEP = 8, 64  # In elements.
_MAX_STACKED_ROWS = 2**31 - 2**16

_call_product = whole_call("jax_topk_grouped_product")
_call_outer = whole_call("jax_topk_grouped_outer")


def _why_unsuitable(types: Sequence[Any], widths: Sequence[int], rows: int) -> str | None:
    if not capability.is_hopper():
        return "it needs a Hopper GPU"
    if (names := sorted({jnp.dtype(x).name for x in types})) not in (["bfloat16"], ["float16"]):
        return f"it works in bfloat16 or in float16 throughout, and this needs {', '.join(names)}"
    if not all(isinstance(width, int) and width % _VECTOR == 0 for width in widths):
        return f"every width must be a multiple of {_VECTOR}, got {list(widths)}"
    if isinstance(rows, int) and rows > _MAX_STACKED_ROWS:
        return f"it takes {_MAX_STACKED_ROWS} rows in all, got {rows}"
    return None


def why_no_product(factors: Factors, options: Options) -> str | None:
    weights, depth = factors.weights[0], factors.rows[0].shape[-1]
    types: list[Any] = [factors.rows[0].dtype, options.out_type]
    types += [jnp.bfloat16 if isinstance(x, MXArray) else x.dtype for x in factors.weights]
    types += [options.sums_type] * bool(options.activation)
    widths = [depth, columns := options.columns(weights)]
    if options.activation and not factors.is_paired():
        widths.append(columns // options.activation.reduction)
    if reason := _why_unsuitable(types, widths, stack_size(factors) * factors.row_count()):
        return reason
    if isinstance(weights, MXArray) and (not options.transposed or depth % _MX_STEP):
        return f"MX weights must be summed along their last axis, of a multiple of {_MX_STEP}"
    return None


def why_no_outer(factors: OuterFactors, options: Options) -> str | None:
    left, right, sizes = factors
    rows = jax.core.max_dim(left.shape[1], sizes.shape[1] * left.shape[2])
    types = left.dtype, right.dtype, options.out_type
    return _why_unsuitable(types, (left.shape[2], right.shape[2]), stack_size(factors) * rows)


def _with_rows_copied(factors: Factors, options: Options) -> Factors:
    def copy(one: tuple[jax.Array, jax.Array]) -> jax.Array:
        return copy_rows(*one, options.choices, None)

    rows, columns = factors.row_count(), len(factors.weights) * options.columns(factors.weights[0])
    tuned, groups = tuning(), factors.sizes.shape[1]
    is_busy = isinstance(rows, int) and rows >= tuned.min_group_rows_to_copy * groups
    if factors.sources is None or not is_busy or columns < tuned.min_columns_to_copy:
        return factors
    return factors._replace(
        rows=(over_stack(copy, (*factors.rows, factors.sources)),), sources=None
    )


def product(factors: Factors, options: Options) -> Product:
    """The activation, if there is one, is `swiglu_interleaved`."""
    factors = _with_rows_copied(factors, options)
    dtype, absent = options.out_type, jnp.zeros(0, options.out_type)
    weights, scales, format = list(factors.weights), [], 0
    if isinstance(weights[0], MXArray):
        format = 1 + _FORMATS.index(weights[0].data.dtype)
        parts = [to_bytes(part) for part in jax.tree.leaves(weights)]
        weights, scales = list(parts[::2]), parts[1::2]
    bias_type = dtype if all(x.dtype == dtype for x in factors.bias) else jnp.float32
    bias = [x.astype(bias_type) for x in factors.bias]

    def result(columns: int) -> Any:
        shape = (stack_size(factors), factors.row_count(), columns) if columns else (0,)
        return jax.core.ShapedArray(shape, dtype)

    columns, count = options.columns(factors.weights[0]), 1 + factors.is_paired()
    stored = count if options.keeps_sums or not options.activation else 0
    alpha, limit, linear_bias = map(
        np.float32, options.activation.args if options.activation else (0, 0, 0)
    )
    *sums, activated = _call_product(
        [
            factors.sizes,
            absent if factors.sources is None else factors.sources,
            *(
                x
                for two in (factors.rows, weights, scales, bias)
                for x in [*two, absent, absent][:2]
            ),
        ],
        [
            *(result(columns * (i < stored)) for i in range(2)),
            result(count * columns // 2 if options.activation else 0),
        ],
        transposed=options.transposed,
        format=np.int32(format),
        choices=np.int32(options.choices),
        clears_spare_rows=options.clears_spare_rows,
        alpha=alpha,
        limit=limit,
        linear_bias=linear_bias,
    )
    return Product(activated, tuple(sums[:stored])) if options.activation else Product(sums[0], ())


def outer(factors: OuterFactors, options: Options) -> jax.Array:
    left, right, sizes = factors
    shape = stack_size(factors), sizes.shape[1], left.shape[2], right.shape[2]
    return _call_outer([sizes, left, right], [jax.core.ShapedArray(shape, options.out_type)])[0]
