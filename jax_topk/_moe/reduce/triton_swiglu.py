"""The kernel of `swiglu_interleaved`, and its derivative."""

import math

import triton
import triton.language as tl

from jax_topk.mx._codec import saturate

_LOG2_OF_E = tl.constexpr(math.log2(math.e))


@triton.jit
def split_pairs(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))


@triton.jit
def _opening(gate: tl.tensor, alpha: tl.constexpr) -> tl.tensor:
    """The sigmoid, with the bits of cuda/ops/matmul/epilogue.cuh's, which flushes a subnormal."""
    divisor = 1 + tl.exp2(gate * (tl.full((), alpha, tl.float32) * -_LOG2_OF_E))
    return tl.where(divisor > 2.0**126, 0.0, 1 / divisor)


@triton.jit
def swiglu(
    block: tl.tensor, alpha: tl.constexpr, limit: tl.constexpr, bias: tl.constexpr
) -> tl.tensor:
    gate, linear = split_pairs(block)
    gate = tl.where(gate > limit, limit, gate)
    return gate * _opening(gate, alpha) * (saturate(linear, limit) + bias)


@triton.jit
def swiglu_backward(
    block: tl.tensor, dy: tl.tensor, alpha: tl.constexpr, limit: tl.constexpr, bias: tl.constexpr
) -> tl.tensor:
    raw_gate, linear = split_pairs(block)
    gate = tl.where(raw_gate > limit, limit, raw_gate)
    opening = _opening(gate, alpha)
    slope = opening * (1 + alpha * gate * (1 - opening))
    dgate = tl.where(raw_gate > limit, 0.0, dy * slope * (saturate(linear, limit) + bias))
    return tl.interleave(dgate, tl.where(tl.abs(linear) > limit, 0.0, dy * gate * opening))
