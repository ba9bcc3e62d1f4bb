"""The public route."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._moe.route.primitive import Options, route_p
from jax_topk._moe.route.reference import SCORES, Router


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: Literal["softmax", "sigmoid", "sqrt_softplus", "identity"] = "softmax",
    selection_bias: ArrayLike | None = None,
    num_groups: int | None = None,
    top_groups: int | None = None,
    group_score: Literal["top2_sum", "max"] = "top2_sum",
    normalize: bool = True,
    scale: ArrayLike = 1.0,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A mixture-of-experts router: scores the experts, chooses `k`, and weighs them.

    >>> route(jnp.array([0.0, 3.0, 1.0, 3.0]), 2)
    (Array([0.5, 0.5], dtype=float32), Array([1, 3], dtype=int32))

    Args:
        logits: Floats `[..., E]`.
        k: How many experts each row takes, a static integer.
        score: What turns logits into scores, in float32. "identity" takes scores that the model
            has already computed.
        selection_bias: `[E]`, added to the scores for the choice alone. With no bias and no group
            left out, experts compete on the logits, as in `top_k`. Otherwise NaN ranks last.
        num_groups: The experts form this many equal, contiguous groups.
        top_groups: Only the experts of this many best groups compete.
        group_score: A group's score, from its biased scores: the sum of the best two, or the best.
        normalize: Whether to divide the chosen scores by their sum. If "identity" scores sum to
            zero, their weights are zero.
        scale: Multiplies the weights.
        implementation: "xla" or "cuda". None picks the fastest.

    Returns:
        float32 weights and int32 experts, `[..., k]`, best first. A row's experts are distinct and
        in range, whatever its logits. Gradients of the weights reach `logits`.
    """
    logits = arguments.float_array("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., E], got a scalar")
    count = logits.shape[arguments.axis_of("logits", logits, -1)]
    if (k := arguments.static_k(k)) > count:
        raise ValueError(f"k={k} exceeds the {count} experts of logits")
    arguments.one_of("score", score, SCORES)
    arguments.one_of("group_score", group_score, ("top2_sum", "max"))
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)
    bias = None
    if selection_bias is not None:
        bias = arguments.real_array("selection_bias", selection_bias)
        if bias.shape != (count,):
            raise ValueError(f"selection_bias must have shape ({count},), got {bias.shape}")
    # The kernel applies a static scale, but eager calls would be compiled again for each.
    is_number = isinstance(scale, int | float | np.integer | np.floating)
    is_static = is_number and (isinstance(logits, jax.core.Tracer) or scale == 1)
    router = Router(
        k,
        score,
        *_checked_groups(num_groups, top_groups, group_score, count, k),
        sums_top_two=group_score == "top2_sum",
        normalize=arguments.static_bool("normalize", normalize),
        scale=float(np.asarray(scale)) if is_static else 1.0,
    )
    traced_scale = None if is_static else arguments.float32_scalar("scale", scale)
    return _route(logits, bias, traced_scale, router=router, implementation=implementation)


def _checked_groups(
    groups: Any, top: Any, group_score: str, experts: int, k: int
) -> tuple[int, int]:
    if groups is None and top is None:
        return 0, 0
    if groups is None or top is None:
        raise ValueError(
            f"num_groups and top_groups go together, got num_groups={groups} and top_groups={top}"
        )
    groups, top = (
        arguments.static_int("num_groups", groups),
        arguments.static_int("top_groups", top),
    )
    if not 1 <= groups <= experts or experts % groups:
        raise ValueError(f"num_groups={groups} does not divide the {experts} experts of logits")
    if not 1 <= top <= groups:
        raise ValueError(f"top_groups must be from 1 to num_groups={groups}, got {top}")
    size = experts // groups
    if k > top * size:
        raise ValueError(f"k={k} exceeds the {top * size} experts of top_groups={top} groups")
    if size == 1 and group_score == "top2_sum":
        raise ValueError(
            f"group_score='top2_sum' needs two experts in a group, but num_groups={groups} leaves "
            "one; use group_score='max'"
        )
    return groups, top


@functools.partial(jax.jit, static_argnames=("router", "implementation"))
def _route(
    logits: jax.Array,
    bias: jax.Array | None,
    scale: jax.Array | None,
    *,
    router: Router,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    if router.k == 0:
        return logits[..., :0].astype(jnp.float32), logits[..., :0].astype(jnp.int32)
    bias = None if bias is None else bias.astype(jnp.float32)
    weights, experts = route_p((logits, bias), Options(router, implementation))
    return weights if scale is None else weights * scale, experts
