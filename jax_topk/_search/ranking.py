"""top_k of stored scores, whose zeros must tie and whose NaNs must all rank first."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.choice import native_kernel
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Target
from jax_topk._core.rowwise import over_shared_axes, rowwise
from jax_topk._search.groups import select_best
from jax_topk._search.problem import Options, Selection
from jax_topk._search.tuning import CPU_KEYS_PER_WINNER_TO_SPARE_A_PASS
from jax_topk._select.top_k.kernels import Operands, top_k_ffi
from jax_topk._select.top_k.primitive import result_types

_NAN_BITS = np.float32("nan").view(np.uint32)

_call = partitionable_call("jax_topk_best_scores")


def with_one_zero_and_one_nan(scores: jax.Array) -> jax.Array:
    bits = jnp.where(scores == 0, np.uint32(0), to_bits(scores))
    return from_bits(jnp.where(jnp.isnan(scores), _NAN_BITS, bits), jnp.float32)


def _after_a_pass(operands: Operands, options: Options, _: Target) -> Selection:
    def select(scores: jax.Array, starts: Any, lengths: Any) -> Selection:
        mended = with_one_zero_and_one_nan(scores)
        return select_best(mended, options, starts=starts, lengths=lengths)

    return over_shared_axes(select, *operands)


def _while_reading(operands: Operands, options: Options) -> Selection:
    return top_k_ffi(*operands, k=options.k, largest=True, is_sorted=options.is_sorted, call=_call)


def _has_few_winners(operands: Operands, options: Options) -> bool:
    return options.k * CPU_KEYS_PER_WINNER_TO_SPARE_A_PASS <= operands.rows.shape[-1]


_best_scores_p = Operation(
    "jax_topk_best_scores",
    rowwise(_after_a_pass, result_types),
    native_kernel(
        None, _while_reading, is_default=_has_few_winners, platform="cpu", is_exported=False
    ),
)


def best_scores(
    scores: jax.Array, options: Options, starts: Any = None, lengths: Any = None
) -> Selection:
    """A CPU's kernel mends zeros and NaNs as it reads, where XLA would take a pass."""
    return _best_scores_p(Operands(scores, starts, lengths), options)
