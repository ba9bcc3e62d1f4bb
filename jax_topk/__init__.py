"""Exact top-k for JAX at the speed of memory."""

from jax_topk._select.merge import merge_top_k
from jax_topk._select.top_k.api import top_k

__all__ = ["merge_top_k", "top_k"]
