"""Exact top-k for JAX at the speed of memory, and the reduction of a mixture-of-experts layer."""

from jax_topk import mx
from jax_topk._core.export import export_checks
from jax_topk._moe.reduce.api import reduce_grouped
from jax_topk._moe.reduce.flexpoint import FlexArray, Flexpoint
from jax_topk._moe.reduce.fused import Fused, swiglu_interleaved
from jax_topk._select.merge import merge_top_k
from jax_topk._select.ranks.api import max_over_ranks
from jax_topk._select.top_k.api import top_k

__all__ = [
    "FlexArray",
    "Flexpoint",
    "Fused",
    "export_checks",
    "max_over_ranks",
    "merge_top_k",
    "mx",
    "reduce_grouped",
    "swiglu_interleaved",
    "top_k",
]
