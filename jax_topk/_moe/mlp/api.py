"""The public expert_mlp."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.mesh_axis import device_count
from jax_topk._core.placement import spec_of, vary_together, with_spec
from jax_topk._core.pooled import pooled
from jax_topk._core.tokens import on_own_tokens
from jax_topk._moe.matmul import checks
from jax_topk._moe.matmul.primitive import IMPLEMENTATIONS
from jax_topk._moe.matmul.problem import Options, Weights
from jax_topk._moe.mlp.experts import Experts, Tokens
from jax_topk._moe.mlp.layer import Settings, layer
from jax_topk._moe.reduce.fused import Fused, checked_width, swiglu_interleaved
from jax_topk._moe.slots import checked_indices
from jax_topk.mx._array import MXArray

Matrices = ArrayLike | MXArray


def expert_mlp(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    up: Matrices | tuple[Matrices, Matrices],
    down: Matrices,
    *,
    activation: Fused | None = None,
    transposed: bool = False,
    up_bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    capacity: int | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """All of a mixture-of-experts layer that follows the router. With e = `experts[t, j]`:

        hidden[t, j] = activation(x[t] @ up[e] + up_bias[e])
        y[t] = residual[t] + sum over j of weights[t, j] * (hidden[t, j] @ down[e] + down_bias[e])

    >>> up, down = jnp.array([[[1.0]], [[-1.0]]]), jnp.array([[[10.0]], [[20.0]]])
    >>> x, experts, weights = jnp.array([[3.0]]), jnp.array([[0, 1]]), jnp.array([[0.5, 0.5]])
    >>> expert_mlp(x, experts, weights, up, down, activation=Fused(jax.nn.relu))
    Array([[15.]], dtype=float32)

    Args:
        x: Tokens `[..., D]` of bfloat16, float16 or float32. Intermediate results are rounded to
            this type.
        experts: Integers `[..., k]`. One outside `[0, E)` is an empty slot.
        weights: Floats shaped like `experts`.
        up: `[E, D, r * I]`, for an activation whose `reduction` is r. Or a pair `(gate, linear)` of
            `[E, D, I]`, which acts as the interleaving of their columns.
        down: `[E, I, D]`.
        activation: For a pair its `reduction` must be 2, and None is `swiglu_interleaved()`.
        transposed: Whether `up` and `down` have their last two axes swapped, as they must if either
            is an `mx.MXArray`.
        up_bias: `[E, r * I]`, or a pair if `up` is one.
        down_bias: `[E, D]`.
        residual: Floats shaped like `x`.
        axis_name: Inside `shard_map`, the mesh axis over which the experts are split. Each device
            holds its own tokens and an equal, contiguous share, and `experts` numbers them all.
        capacity: The most choices that a device sends to any one device, itself included. The
            earliest tokens win, and the rest become empty slots.
        precision: As for `jnp.dot`.
        implementation: "xla", "triton" or "cuda", for the products. None picks the fastest.

    Returns:
        An array like `x`, and sharded like it. Gradients reach every float argument.
    """
    x = checks.wide_floats("x", x)
    if x.ndim == 0:
        raise ValueError("x must be [..., D], got a scalar")
    transposed = arguments.static_bool("transposed", transposed)
    arguments.one_of("implementation", implementation, IMPLEMENTATIONS)
    ups = _checked_up(up, transposed, x)
    activation = _checked_activation(activation, len(ups))
    columns = len(ups) * ups[0].shape[1 if transposed else 2]
    hidden = checked_width("activation", activation, columns, "up")
    down = _checked_down(down, transposed, ups[0].shape[0], hidden, x)
    matrices = Experts(
        ups,
        down,
        _checked_up_bias(up_bias, ups, transposed),
        checks.checked_bias("down_bias", down_bias, down, transposed),
    )
    devices = 1 if axis_name is None else device_count(axis_name)
    experts = checked_indices("experts", experts, devices * down.shape[0])
    if experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"x must be [..., D] and experts [..., k] with the same leading axes, got {x.shape} "
            f"and {experts.shape}"
        )
    weights = arguments.float_array("weights", weights)
    tokens = Tokens(
        x,
        experts,
        arguments.shaped_floats("weights", weights, experts.shape, "experts"),  # type: ignore[arg-type]
        arguments.shaped_floats("residual", residual, x.shape, "x"),
    )
    is_fixed = capacity is not None and not jax.export.is_symbolic_dim(capacity)
    if is_fixed and (capacity := arguments.static_int("capacity", capacity)) < 0:
        raise ValueError(f"capacity must be 0 or more, got {capacity}")
    precision = checks.checked_precision(precision)
    options = Options(
        x.dtype, precision, implementation, transposed, activation, x.dtype, clears_spare_rows=False
    )
    return _expert_mlp(tokens, matrices, Settings(options, axis_name, capacity))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _checked_up(up: Any, transposed: bool, x: jax.Array) -> tuple[Weights, ...]:
    if _is_pair(up) and len(up) != 2:
        raise ValueError(f"up must be one array or a pair (gate, linear), got {len(up)} parts")
    parts = tuple(
        checks.checked_weights("up", part, transposed, x.shape[-1], f"x of shape {x.shape}")
        for part in (up if _is_pair(up) else [up])
    )
    kinds = [f"{jax.tree.leaves(part)[0].dtype}{list(part.shape)}" for part in parts]
    if kinds[0] != kinds[-1]:
        raise ValueError(f"up's gate and linear part must be alike, got {' and '.join(kinds)}")
    return parts


def _checked_activation(activation: Any, matrices: int) -> Fused:
    if activation is None and matrices == 1:
        raise ValueError(
            "activation must be given when up is one matrix, whose shape cannot tell interleaved "
            "columns from two halves; pass swiglu_interleaved(), or up as a pair (gate, linear)"
        )
    if matrices == 2 and isinstance(activation, Fused) and activation.reduction != 2:
        raise ValueError(
            f"activation must have reduction=2 when up is a pair, got {activation.reduction}"
        )
    return swiglu_interleaved() if activation is None else activation


def _checked_down(down: Any, transposed: bool, count: int, hidden: int, x: jax.Array) -> Weights:
    source = f"the {hidden} columns that activation makes of up"
    down = checks.checked_weights("down", down, transposed, hidden, source)
    wanted = (count, x.shape[-1], hidden) if transposed else (count, hidden, x.shape[-1])
    if down.shape != wanted:
        raise ValueError(f"down must have shape {wanted}, to match up and x, got {down.shape}")
    return down


def _checked_up_bias(bias: Any, ups: Sequence[Weights], transposed: bool) -> tuple[jax.Array, ...]:
    if bias is None:
        return ()
    parts = bias if _is_pair(bias) else [bias]
    if len(parts) != len(ups) or any(part is None for part in parts):
        raise ValueError(
            f"up_bias must be {'a pair of arrays' if len(ups) == 2 else 'one array'}, as up is"
        )
    return tuple(checks.checked_bias("up_bias", part, ups[0], transposed)[0] for part in parts)


@functools.partial(jax.jit, static_argnums=2)
def _expert_mlp(tokens: Tokens, experts: Experts, settings: Settings) -> jax.Array:
    if settings.capacity is None and settings.axis_name is None:
        return pooled(_run_layer, tokens, experts, settings)[0]
    return _run_layer(tokens, experts, settings)


def _run_layer(tokens: Tokens, experts: Experts, settings: Settings) -> jax.Array:
    def on_one_device(tokens: Tokens, experts: Experts) -> jax.Array:
        count = math.prod(tokens.x.shape[:-1])
        listed = jax.tree.map(lambda part: part.reshape(count, part.shape[-1]), tokens)
        arrays, tree = jax.tree.flatten((listed, experts))
        device = [] if settings.axis_name is None else [lax.axis_index(settings.axis_name)]
        operands = jax.tree.unflatten(tree, vary_together(*arrays, *device)[: len(arrays)])
        return layer(operands, settings).reshape(tokens.x.shape)

    # The earliest tokens win among all of them, so with a capacity they are gathered.
    spec = spec_of(tokens.x)
    own = spec[:-1] if settings.capacity is None else ()
    return with_spec(on_own_tokens(on_one_device, tokens, experts, own), spec)
