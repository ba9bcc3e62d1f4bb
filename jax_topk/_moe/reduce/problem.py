"""One checked call of reduce_grouped, as the primitives and kernels see it."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jax_topk._moe.reduce.fused import Fused


class Operands(NamedTuple):
    """T output rows of K slots each, from S partial sums of M rows of N."""

    x: Any  # [S, M, N], an array or an MXArray.
    indices: jax.Array | None = None  # int32 [T, K]. None: T is M, and each row stands alone.
    weights: jax.Array | None = None  # [T, K]
    scale: jax.Array | None = None  # A float32 scalar.
    residual: jax.Array | None = None  # [T, N / reduction]
    out_scale: jax.Array | None = None  # A Flexpoint's float32 scalar.

    def output_rows(self) -> int:
        return (self.x if self.indices is None else self.indices).shape[-2]

    def slots_per_row(self) -> int:
        return 1 if self.indices is None else self.indices.shape[-1]


@dataclasses.dataclass(frozen=True)
class Options:
    activation: Fused | None
    epilogue: Fused | None
    out_type: Any  # A dtype, an mx.Format or a FlexFormat.
    implementation: str | None

    @property
    def reduction(self) -> int:
        return self.activation.reduction if self.activation else 1


class Gradients(NamedTuple):
    """Arrays, with None for one that is not wanted; or flags that say which are."""

    x: Any
    weights: Any
    scale: Any
