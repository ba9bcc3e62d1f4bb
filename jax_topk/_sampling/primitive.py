"""filter_logits and sample, as operations on logits, a Request and, to sample, a NoiseSource."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_topk._core.choice import Kernel, inner_implementation, native_kernel, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Target
from jax_topk._core.placement import spec_of
from jax_topk._core.primitive import Rule
from jax_topk._core.rowwise import full_type, over_shared_axes, rowwise, unshared
from jax_topk._sampling import gpu
from jax_topk._sampling.noise import NoiseSource
from jax_topk._sampling.problem import Options, filtered_type, token_type
from jax_topk._sampling.reference import (
    Request,
    best_token,
    divide,
    draw,
    draw_abreast,
    draw_from_ranking,
    draw_unfiltered,
    draw_with_min_p,
    filter_reference,
    filter_unranked,
    filter_unranked_with_a_branch,
    is_greedy,
    widened,
    without_nans,
)
from jax_topk._select import tuning
from jax_topk._select.keys import as_native_floats
from jax_topk._select.tiers import in_lowest_tier, tiers_for


class _Ranking(NamedTuple):
    """How the reference ranks."""

    max_k: int | None
    has_min_p: bool
    tiers: list[int]
    implementation: str | None
    target: Target


def _filter_in_xla(
    logits: jax.Array, settings: Sequence[jax.Array], ranking: _Ranking
) -> jax.Array:
    if ranking.max_k is not None and ranking.target.platform == "cpu":
        logits = widened(logits)

    def filtered(max_k: int) -> jax.Array:
        return over_shared_axes(
            lambda logits, *own: filter_reference(
                logits, Request(*own), max_k, ranking.implementation
            ),
            logits,
            *settings,
        )

    if ranking.max_k is None and ranking.target == Target("cpu", is_split=False):
        logits, *own = unshared(logits, *settings)  # A GPU's branch would wait for the host.
        return filter_unranked_with_a_branch(logits, Request(*own), ranking.has_min_p)
    if ranking.max_k is None:
        return over_shared_axes(
            lambda x, *own: filter_unranked(x, Request(*own)), logits, *settings
        )
    needed = Request(*settings).ranks_needed(logits.shape[-1])
    return in_lowest_tier(needed, ranking.tiers, filtered)


def _goes_abreast(logits: jax.Array, target: Target) -> bool:
    """That regroups the rows, so they must be on one device and of a known number."""
    is_whole = not target.is_split and not any(spec_of(logits)) and isinstance(logits.size, int)
    return is_whole and logits.shape[-1] <= tuning.MAX_CPU_ROW_DRAWN_ABREAST


def _sample_in_xla(
    logits: jax.Array, settings: Sequence[jax.Array], ranking: _Ranking
) -> jax.Array:
    request, noise = settings[:4], settings[4:]

    def from_whole_rows() -> jax.Array:
        filtered = _filter_in_xla(logits, request, ranking)
        is_shared = filtered.shape != full_type(filtered, *noise).shape
        stores = ranking.target.platform == "cpu" and not is_shared
        if stores and _goes_abreast(filtered, ranking.target):
            return draw_abreast(filtered, NoiseSource(*noise))
        return draw(filtered, NoiseSource(*noise), stores)

    def from_the_best(max_k: int) -> jax.Array:
        def token(logits: jax.Array, *own: jax.Array) -> jax.Array:
            return draw_from_ranking(
                logits, Request(*own[:4]), NoiseSource(*own[4:]), max_k, ranking.implementation
            )

        return over_shared_axes(token, logits, *settings)

    def unranked(logits: jax.Array, *own: jax.Array) -> jax.Array:
        if ranking.has_min_p:
            return draw_with_min_p(logits, Request(*own[:4]), NoiseSource(*own[4:]))
        return draw_unfiltered(logits, own[0], NoiseSource(*own[4:]))

    if ranking.max_k == 1:
        return best_token(unshared(logits, *settings)[0])
    if ranking.max_k is None and ranking.target.platform == "cuda" and logits.itemsize <= 4:
        return over_shared_axes(unranked, logits, *settings)
    if ranking.max_k is None:
        return from_whole_rows()
    if len(ranking.tiers) == 1:
        return from_the_best(ranking.max_k)
    needed = Request(*request).ranks_needed(logits.shape[-1])
    return lax.cond(
        (needed == 0).any(),
        from_whole_rows,
        lambda: in_lowest_tier(needed, ranking.tiers, from_the_best),
    )


_call_temper = partitionable_call("jax_topk_temper")


def settings_for_a_cpu(request: Request, options: Options) -> jax.Array:
    used = (request.temperature, request.min_p)[: 1 + options.has_min_p]
    return jnp.stack(jnp.broadcast_arrays(*used), -1)


def _temper(operands: tuple[jax.Array, Request], options: Options) -> list[jax.Array]:
    logits, request = operands
    types = [filtered_type(full_type(logits, *request), options)]
    arrays = [as_native_floats(logits), settings_for_a_cpu(request, options)]
    return _call_temper(arrays, types, logits.ndim - 1, in_words=True)


def _is_unranked(_: Any, options: Options) -> bool:
    return options.max_k is None


def _define(
    name: str,
    in_cuda: Rule,
    result_type: Rule,
    in_xla: Rule,
    beats_xla: Rule,
    jvp: Rule | None = None,
    *other_kernels: Kernel,
) -> Operation:
    partitionable_call(name)  # The target of release 0.1.0, which saved programs call.

    def reference(operands: Any, options: Options, target: Target) -> jax.Array:
        logits, *settings = jax.tree.leaves(operands)
        max_k, has_min_p, _, implementation = options
        is_unbounded = max_k == logits.shape[-1] and implementation is None
        tiers = tiers_for(logits.shape[-1], target.is_split) if is_unbounded else [max_k or 1]
        inner = inner_implementation(implementation)
        return in_xla(logits, settings, _Ranking(max_k, has_min_p, tiers, inner, target))

    kernel = native_kernel("cuda", in_cuda, why_too_wide, beats_xla)
    rules = rowwise(reference, result_type, jvp, keeps_scalars=True)
    return Operation(name, rules, kernel, *other_kernels)


def _filter_jvp(bind: Rule, operands: Any, tangents: Any, options: Options) -> Any:
    (logits, request), (by_logits, by_request) = operands, tangents
    filtered = bind(operands, options)
    is_kept = filtered > -jnp.inf
    greedy = is_greedy(without_nans(lax.stop_gradient(logits)).max(-1), request.temperature)

    divisor = jnp.where(greedy, 1, request.temperature)[..., None]
    moved = jnp.zeros_like(filtered) if by_logits is None else by_logits.astype(jnp.float32)
    if by_request.temperature is not None:
        slope = jnp.where(is_kept & ~greedy[..., None], -filtered, 0)
        by_temperature = slope * by_request.temperature[..., None]
        moved = by_temperature if by_logits is None else moved + by_temperature
    return filtered, divide(jnp.where(is_kept, moved, 0), divisor)


filter_logits_p = _define(
    "jax_topk_filter_logits",
    gpu.filter_in_cuda,
    filtered_type,
    _filter_in_xla,
    lambda *_: True,
    _filter_jvp,
    native_kernel(None, _temper, why_too_wide, _is_unranked, platform="cpu", is_exported=False),
)
sample_p = _define(
    "jax_topk_sample", gpu.draw_in_cuda, token_type, _sample_in_xla, gpu.draw_beats_xla
)
