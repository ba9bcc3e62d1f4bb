"""The two grouped products, as the primitives and kernels see them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_topk._moe.reduce.fused import Fused
from jax_topk.mx._array import MXArray

MIN_CAPABILITY = 80  # Of the kernels, which need bfloat16 tensor cores.

Weights = jax.Array | MXArray


def uses_tensor_cores(dtype: Any, precision: Any) -> bool:
    return dtype != jnp.float32 or precision != lax.Precision.HIGHEST


class Factors(NamedTuple):
    """Each group's rows times that group's matrix.

    With two arrays of rows, the result is the sum of two products. With one, two matrices (and
    biases) are a pair: they stand for the interleaving of their columns.
    """

    rows: tuple[jax.Array, ...]  # [M, K]
    weights: tuple[Weights, ...]  # [E, K, N], or transposed [E, N, K]
    sizes: jax.Array  # int32 [E], which may hold anything.
    bias: tuple[jax.Array, ...] = ()  # [E, N]
    sources: jax.Array | None = None  # int32 [M]: row m is `rows[0][sources[m] // choices]`.

    def row_count(self) -> int:
        return self.rows[0].shape[-2] if self.sources is None else self.sources.shape[-1]

    def is_paired(self) -> bool:
        return len(self.weights) > len(self.rows)

    def product_type(self) -> np.dtype:
        """MX weights take the rows' type."""
        plain = [x for x in self.weights if not isinstance(x, MXArray)]
        return jnp.result_type(*(x.dtype for x in (*self.rows, *plain)))


@dataclasses.dataclass(frozen=True)
class Options:
    out_type: np.dtype
    precision: Any
    implementation: str | None
    transposed: bool = False
    activation: Fused | None = None
    sums_type: Any = jnp.float32  # What the activation's input is rounded to.
    keeps_sums: bool = False
    choices: int = 1
    clears_spare_rows: bool = True  # Or else a kernel may leave them unwritten.

    def without_cuda(self) -> str | None:
        """The implementation of a step that has no CUDA kernel."""
        return None if self.implementation == "cuda" else self.implementation

    def columns(self, weights: Weights) -> int:
        return weights.shape[-2 if self.transposed else -1]


class Product(NamedTuple):
    result: jax.Array
    sums: tuple[jax.Array, ...]  # With `keeps_sums`, the activation's input from each matrix.


class OuterFactors(NamedTuple):
    """For each group, the sum of its rows' outer products: `[E, A, B]`."""

    left: jax.Array  # [M, A]
    right: jax.Array  # [M, B]
    sizes: jax.Array

    def product_type(self) -> np.dtype:
        return jnp.promote_types(self.left.dtype, self.right.dtype)
