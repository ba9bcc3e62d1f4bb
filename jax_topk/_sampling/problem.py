"""What is known of a call of filter_logits or sample while it is traced."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_topk._core.rows import rows_like


class Options(NamedTuple):
    max_k: int | None  # The most entries that a row can keep. None if no row needs ranking.
    has_min_p: bool
    has_both_cuts: bool  # Whether a row can have both top_k and top_p.
    implementation: str | None

    def has_filter(self) -> bool:
        return self.max_k is not None or self.has_min_p


def filtered_type(logits: Any, _: Options) -> Any:
    return rows_like(logits, logits.shape[-1], jnp.float32)


def token_type(logits: Any, _: Options) -> Any:
    return rows_like(logits, 1, jnp.int32)
