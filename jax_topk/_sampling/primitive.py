"""The primitives of filter_logits and sample. Both take a Request, and sample a NoiseSource too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_topk._core.bits import to_bits
from jax_topk._core.choice import inner_implementation, use_cuda, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.lowering import lower_by_platform
from jax_topk._core.rowwise import rows_like, rowwise_primitive
from jax_topk._sampling.noise import NoiseSource
from jax_topk._sampling.reference import (
    Request,
    divide,
    filter_reference,
    is_greedy,
    sample_reference,
    without_nans,
)
from jax_topk._select.keys import as_native_floats


def _filtered_type(logits: Any, *_: Any, **__: Any) -> list[Any]:
    return [rows_like(logits, logits.shape[-1], jnp.float32)]


def _token_type(logits: Any, *_: Any, **__: Any) -> list[Any]:
    return [rows_like(logits, 1, jnp.int32)]


def _filter_in_xla(logits: jax.Array, settings: Sequence[jax.Array], *options: Any) -> jax.Array:
    return filter_reference(logits, Request(*settings), *options)


def _sample_in_xla(logits: jax.Array, settings: Sequence[jax.Array], *options: Any) -> jax.Array:
    return sample_reference(logits, Request(*settings[:4]), NoiseSource(*settings[4:]), *options)


def _define(name: str, result_type: Callable[..., Any], in_xla: Callable[..., jax.Array]) -> Any:
    call = partitionable_call(name)

    def lower(
        logits: jax.Array,
        *settings: jax.Array,
        most: int | None,
        implementation: str | None,
        platform: str | None,
    ) -> list[jax.Array]:
        if not use_cuda(implementation, platform, why_too_wide(logits.dtype)):
            return [in_xla(logits, settings, most, inner_implementation(implementation))]
        # As one array, settings that have to be broadcast cost one launch between them.
        words = jnp.stack([to_bits(setting) for setting in settings], -1)
        return call(
            [as_native_floats(logits), words], result_type(jax.typeof(logits)), logits.ndim - 1
        )

    primitive = rowwise_primitive(name, result_type)
    lower_by_platform(primitive, lower)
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
