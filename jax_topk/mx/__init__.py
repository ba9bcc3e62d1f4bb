"""OCP Microscaling: blocks of 32 along the last axis share one power-of-two scale."""

from jax_topk.mx._api import dequantize, quantize
from jax_topk.mx._array import MXArray
from jax_topk.mx._format import Format

__all__ = ["Format", "MXArray", "dequantize", "quantize"]
