"""The primitives of filter_logits and sample. Both take a Request, and sample a NoiseSource too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_topk._core.bits import to_bits
from jax_topk._core.choice import inner_implementation, use_cuda, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import full_type, over_shared_axes, rows_like, rowwise_primitive
from jax_topk._sampling.noise import NoiseSource
from jax_topk._sampling.reference import (
    Request,
    divide,
    draw,
    draw_from_ranking,
    filter_reference,
    is_greedy,
    without_nans,
)
from jax_topk._select.keys import as_native_floats
from jax_topk._select.tiers import in_least_tier, tiers_for


def _filtered_type(logits: Any, **_: Any) -> list[Any]:
    return [rows_like(logits, logits.shape[-1], jnp.float32)]


def _token_type(logits: Any, **_: Any) -> list[Any]:
    return [rows_like(logits, 1, jnp.int32)]


class _Ranking(NamedTuple):
    """How the reference ranks. `most` is what `api._checked` knows while tracing."""

    most: int | None
    tiers: list[int]
    implementation: str | None


def _filter_in_xla(
    logits: jax.Array, settings: Sequence[jax.Array], ranking: _Ranking
) -> jax.Array:
    def filtered(most: int) -> jax.Array:
        return over_shared_axes(
            lambda logits, *own: filter_reference(
                logits, Request(*own), most, ranking.implementation
            ),
            logits,
            *settings,
        )

    needed = Request(*settings).ranks_needed(logits.shape[-1])
    return in_least_tier(needed, ranking.tiers, filtered)


def _sample_in_xla(
    logits: jax.Array, settings: Sequence[jax.Array], ranking: _Ranking
) -> jax.Array:
    request, noise = settings[:4], settings[4:]

    def from_whole_rows() -> jax.Array:
        filtered = _filter_in_xla(logits, request, ranking)
        return over_shared_axes(lambda x, *own: draw(x, NoiseSource(*own)), filtered, *noise)

    def from_the_best(most: int) -> jax.Array:
        def token(logits: jax.Array, *own: jax.Array) -> jax.Array:
            return draw_from_ranking(
                logits, Request(*own[:4]), NoiseSource(*own[4:]), most, ranking.implementation
            )

        return over_shared_axes(token, logits, *settings)

    if ranking.most is None:
        return from_whole_rows()
    if len(ranking.tiers) == 1:
        return from_the_best(ranking.most)
    needed = Request(*request).ranks_needed(logits.shape[-1])
    return lax.cond(
        (needed == 0).any(),
        from_whole_rows,
        lambda: in_least_tier(needed, ranking.tiers, from_the_best),
    )


def _define(name: str, result_type: Callable[..., Any], in_xla: Callable[..., jax.Array]) -> Any:
    call = partitionable_call(name)

    def lower(
        logits: jax.Array,
        *settings: jax.Array,
        most: int | None,
        implementation: str | None,
        platform: str | None,
        is_split: bool,
    ) -> list[jax.Array]:
        if not use_cuda(implementation, platform, why_too_wide(logits.dtype)):
            is_unbounded = most == logits.shape[-1] and implementation is None
            tiers = tiers_for(logits.shape[-1], is_split) if is_unbounded else [most or 1]
            ranking = _Ranking(most, tiers, inner_implementation(implementation))
            return [in_xla(logits, settings, ranking)]
        # As one array, settings that have to be broadcast cost one launch between them.
        words = jnp.stack(jnp.broadcast_arrays(*map(to_bits, settings)), -1)
        types = result_type(full_type(logits, *settings))
        return call([as_native_floats(logits), words], types, logits.ndim - 1)

    primitive = rowwise_primitive(name, result_type)
    lower_by_platform(primitive, lower, tells_split=True)
    return primitive


def _filter_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    (filtered,) = filter_logits_p.bind(*primals, **params)
    is_kept = filtered > -jnp.inf
    greedy = is_greedy(without_nans(lax.stop_gradient(primals[0])).max(-1), primals[1])

    divisor = jnp.where(greedy, 1, primals[1])[..., None]
    moved = jnp.zeros_like(filtered)
    if not isinstance(tangents[0], ad.Zero):
        moved = tangents[0].astype(jnp.float32)
    if not isinstance(tangents[1], ad.Zero):
        by_temperature = (
            jnp.where(is_kept & ~greedy[..., None], -filtered, 0) * tangents[1][..., None]
        )
        moved = by_temperature if isinstance(tangents[0], ad.Zero) else moved + by_temperature
    return [filtered], [divide(jnp.where(is_kept, moved, 0), divisor)]


filter_logits_p = _define("jax_topk_filter_logits", _filtered_type, _filter_in_xla)
ad.primitive_jvps[filter_logits_p] = _filter_jvp
sample_p = _define("jax_topk_sample", _token_type, _sample_in_xla)
