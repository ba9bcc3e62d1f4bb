"""The public reduce_grouped."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_topk._core import arguments
from jax_topk._core.bits import bit_width
from jax_topk._core.placement import vary_together, whole_on_each_device
from jax_topk._core.tokens import on_own_tokens
from jax_topk._core.triton import IMPLEMENTATIONS
from jax_topk._moe.reduce.flexpoint import (
    FlexArray,
    FlexFormat,
    Flexpoint,
    flex_array,
    merge_summaries,
)
from jax_topk._moe.reduce.fused import Fused, checked_width
from jax_topk._moe.reduce.gradients import reduce_to_floats
from jax_topk._moe.reduce.primitive import quantised_sum_p
from jax_topk._moe.reduce.problem import Operands, Options
from jax_topk._moe.slots import checked_indices
from jax_topk.mx._api import with_rows_sharded, with_sharding
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import Format, check_width, element_type


def reduce_grouped(
    x: ArrayLike | MXArray,
    indices: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    split_axis: int | None = None,
    scale: ArrayLike | None = None,
    activation: Fused | None = None,
    residual: ArrayLike | None = None,
    epilogue: Fused | None = None,
    out_type: DTypeLike | Format | Flexpoint | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = None,
) -> Any:
    """Sums weighted groups of rows: the end of a mixture-of-experts layer, or of a split-K matmul.

    In float32, slots in order, rounded to the output type once:

        row(m) = activation(scale * sum over s of x[s, m])
        y[t]   = epilogue(sum over filled j of weights[t, j] * row(indices[t, j]) + residual[t])

    >>> x = jnp.array([[1.0, 2.0], [10.0, 20.0]])
    >>> reduce_grouped(x, jnp.array([[0, 1], [1, -1]]), jnp.array([[1.0, 0.5], [2.0, 9.0]]))
    Array([[ 6., 12.], [20., 40.]], dtype=float32)

    Args:
        x: `[M, N]` of float32, bfloat16, float16 or float8, or an `mx.MXArray`.
        indices: Integers `[..., K]`: the rows that make up each output row. Repeats are allowed,
            and an index outside `[0, M)` is an empty slot. None means each row alone.
        weights: Floats shaped like `indices`. None means 1.
        split_axis: 0 if `x` is `[S, M, N]`, S partial sums.
        scale: A scalar: the true input is `x * scale`.
        activation: With `reduction=r`, it turns N columns into N / r.
        residual: Floats shaped like the result.
        epilogue: Its `reduction` must be 1.
        out_type: A float dtype, an `mx.Format` or a `Flexpoint`. By default x's dtype, or bfloat16
            for float8 and MX input.
        out_sharding: Over explicit mesh axes; each device then makes its own output rows, from all
            of `x` if there are `indices`. By default the result is replicated. A `FlexArray`'s
            scalars are always those of the whole result.
        implementation: "xla" or "triton". None picks the fastest.

    Returns:
        An array, an `mx.MXArray` or a `FlexArray`, by `out_type`. Gradients of an array reach a
        float `x`, `weights`, `scale` and `residual`.
    """
    x = _checked_x(x, split_axis)
    m, n = x.shape[-2:]
    width = checked_width("activation", activation, n, "x")
    if isinstance(epilogue, Fused) and epilogue.reduction != 1:
        raise ValueError(f"epilogue must have reduction=1, got {epilogue.reduction}")
    checked_width("epilogue", epilogue, width, "x")
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    slots = None if indices is None else checked_indices("indices", indices, m)
    if slots is None and weights is not None:
        raise ValueError("weights needs indices, got indices=None")
    rows = (m,) if slots is None else slots.shape[:-1]
    operands = Operands(
        x,
        slots,
        None
        if slots is None
        else arguments.shaped_floats("weights", weights, slots.shape, "indices"),
        None if scale is None else arguments.float32_scalar("scale", scale),
        arguments.shaped_floats("residual", residual, (*rows, width), "the result"),
        arguments.from_host(out_type.scale, jnp.float32)
        if isinstance(out_type, Flexpoint)
        else None,
    )
    options = Options(activation, epilogue, _checked_out_type(out_type, x, width), implementation)
    sharding = arguments.out_sharding(out_sharding, (*rows, width), operands)
    return _reduce(_with_tokens_sharded(operands, sharding), options, sharding)


def _checked_x(x: Any, split_axis: Any) -> jax.Array | MXArray:
    x = MXArray(x.data, x.scales) if isinstance(x, MXArray) else arguments.float_array("x", x)
    if not isinstance(x, MXArray) and bit_width(x.dtype) > 32:
        raise TypeError(f"x must have 32 bits or fewer, since sums are in float32, got {x.dtype}")
    if split_axis is not None and arguments.static_int("split_axis", split_axis) != 0:
        raise ValueError(f"split_axis must be None or 0, got {split_axis}")
    if len(x.shape) != (2 if split_axis is None else 3):
        raise ValueError(
            f"x must be [M, N], or [S, M, N] with split_axis=0, got shape {x.shape} with "
            f"split_axis={split_axis}; batch with jax.vmap"
        )
    arguments.check_axis_lengths("x", x.shape)
    return x


def _checked_out_type(out_type: Any, x: jax.Array | MXArray, width: int) -> Any:
    if out_type is None:
        is_wide = not isinstance(x, MXArray) and x.dtype in arguments.WIDE_TYPES
        return jax.tree.leaves(x)[0].dtype if is_wide else jnp.dtype(jnp.bfloat16)
    if isinstance(out_type, Format):
        check_width("the result", width, element_type(out_type))
        return out_type
    if isinstance(out_type, Flexpoint):
        dtype = arguments.float_type("dtype", out_type.dtype)
        return FlexFormat(dtype, bool(out_type.saturate_inf), bool(out_type.checksum))
    return arguments.float_type("out_type", out_type, ", an mx.Format or a Flexpoint")


def _with_tokens_sharded(given: Operands, sharding: NamedSharding | None) -> Operands:
    if sharding is None or given.indices is not None:
        return given._replace(indices=with_rows_sharded(given.indices, sharding))
    splits = [None] * (len(given.x.shape) - 2)
    sharding = sharding.update(spec=PartitionSpec(*splits, *sharding.spec))
    return given._replace(x=with_rows_sharded(given.x, sharding))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _reduce(
    given: Operands, options: Options, sharding: NamedSharding | None
) -> jax.Array | MXArray | FlexArray:
    given = given._replace(x=jax.tree.map(lambda x: x if x.ndim == 3 else x[None], given.x))
    if sharding is None:
        y, summary = _reduce_whole(given, options)
    else:
        y, summary = _reduce_own_tokens(given, options, sharding)
    if summary is None:
        return y
    assert given.out_scale is not None
    summary, scale = vary_together(summary, given.out_scale)
    return flex_array(y, summary, scale, options.out_type)


def _reduce_whole(given: Operands, options: Options) -> tuple[Any, jax.Array | None]:
    """The result, or a Flexpoint's elements and their summary."""
    given = whole_on_each_device(given)
    rows = given.x.shape[-2:-1] if given.indices is None else given.indices.shape[:-1]

    def flatten(array: jax.Array | None) -> jax.Array | None:
        return None if array is None else array.reshape(math.prod(rows), array.shape[-1])

    def unflatten(result: Any) -> Any:
        return jax.tree.map(lambda part: part.reshape(*rows, part.shape[-1]), result)

    operands = given._replace(
        indices=flatten(given.indices),
        weights=flatten(given.weights),
        residual=flatten(given.residual),
    )
    if isinstance(options.out_type, FlexFormat):
        data, summary = quantised_sum_p(operands, options)
        return unflatten(data), summary
    reduce = quantised_sum_p if isinstance(options.out_type, Format) else reduce_to_floats
    return unflatten(reduce(operands, options)), None


def _reduce_own_tokens(
    given: Operands, options: Options, sharding: NamedSharding
) -> tuple[Any, jax.Array | None]:
    # With no indices, x's rows are the tokens. Its splits stand ahead of them, so every other
    # array of tokens gets a leading axis to match.
    spec = (None, *sharding.spec[:-1])
    own_x, whole_x = (given.x, None) if given.indices is None else (None, given.x)
    lists = jax.tree.map(lambda part: part[None], (given.indices, given.weights, given.residual))

    def reduce(own: Any, whole: Operands) -> Any:
        x = own[0] if whole.x is None else whole.x
        indices, weights, residual = jax.tree.map(lambda part: part[0], own[1])
        operands = whole._replace(x=x, indices=indices, weights=weights, residual=residual)
        y, summary = _reduce_whole(operands, options)
        summary = None if summary is None else jax.lax.broadcast(summary, (1,) * len(spec))
        return jax.tree.map(lambda part: part[None], y), summary

    y, summaries = on_own_tokens(
        reduce,
        (own_x, lists),
        Operands(whole_x, scale=given.scale, out_scale=given.out_scale),
        spec,
    )
    y = with_sharding(jax.tree.map(lambda part: part[0], y), sharding)
    return y, None if summaries is None else merge_summaries(summaries)
