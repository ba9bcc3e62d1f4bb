"""Exact top-k for JAX at the speed of memory, with routers, samplers and masks built on it."""

from jax_topk import mx
from jax_topk._accelerate.api import accelerate
from jax_topk._core.export import export_checks
from jax_topk._moe.dispatch.api import dispatch
from jax_topk._moe.dispatch.reference import Dispatch
from jax_topk._moe.matmul.api import grouped_matmul
from jax_topk._moe.mlp.api import expert_mlp
from jax_topk._moe.reduce.api import reduce_grouped
from jax_topk._moe.reduce.flexpoint import FlexArray, Flexpoint
from jax_topk._moe.reduce.fused import Fused, swiglu_interleaved
from jax_topk._moe.route.api import route
from jax_topk._sampling.api import filter_logits, sample
from jax_topk._sampling.log_probs.api import LogProbs, log_probs
from jax_topk._search.api import top_k_dot
from jax_topk._select.mask.api import top_k_mask
from jax_topk._select.merge.api import merge_top_k
from jax_topk._select.ranks.api import max_over_ranks
from jax_topk._select.top_k.api import top_k

__version__ = "0.2.6"

__all__ = [
    "Dispatch",
    "FlexArray",
    "Flexpoint",
    "Fused",
    "LogProbs",
    "accelerate",
    "dispatch",
    "expert_mlp",
    "export_checks",
    "filter_logits",
    "grouped_matmul",
    "log_probs",
    "max_over_ranks",
    "merge_top_k",
    "mx",
    "reduce_grouped",
    "route",
    "sample",
    "swiglu_interleaved",
    "top_k",
    "top_k_dot",
    "top_k_mask",
]
