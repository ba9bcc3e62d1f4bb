"""The kernel of `swiglu_interleaved`, and its derivative."""

import triton
import triton.language as tl

from jax_topk.mx._codec import saturate


@triton.jit
def split_pairs(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))


@triton.jit
def swiglu(
    block: tl.tensor, alpha: tl.constexpr, limit: tl.constexpr, bias: tl.constexpr
) -> tl.tensor:
    gate, linear = split_pairs(block)
    gate = tl.where(gate > limit, limit, gate)
    return gate * tl.sigmoid(alpha * gate) * (saturate(linear, limit) + bias)


@triton.jit
def swiglu_backward(
    block: tl.tensor, dy: tl.tensor, alpha: tl.constexpr, limit: tl.constexpr, bias: tl.constexpr
) -> tl.tensor:
    raw_gate, linear = split_pairs(block)
    gate = tl.where(raw_gate > limit, limit, raw_gate)
    opening = tl.sigmoid(alpha * gate)
    slope = opening * (1 + alpha * gate * (1 - opening))
    dgate = tl.where(raw_gate > limit, 0.0, dy * slope * (saturate(linear, limit) + bias))
    return tl.interleave(dgate, tl.where(tl.abs(linear) > limit, 0.0, dy * gate * opening))
