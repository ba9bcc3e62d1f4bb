"""top_k through the native kernels: what each can do, and the call itself."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.choice import why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.native import LIBRARIES
from jax_topk._core.rowwise import full_type, over_shared_axes, rows_like
from jax_topk._select.gather import take_exactly
from jax_topk._select.keys import NATIVE_TYPES, to_keys
from jax_topk._select.top_k.cute import call as cute

PLATFORMS = {"cpu": "cpu", "bitonic": "cuda", "sampled": "cuda", "cute": "cuda"}
BITONIC_KERNELS = ("bitonic", "cute")
BITONIC_MOST_N = 32768
BITONIC_MOST_K = 512

_FAMILIES = {"bitonic": 1, "sampled": 2}
_call = partitionable_call("jax_topk_top_k")


def why_unsuitable(implementation: str | None, dtype: Any, n: int, k: int) -> str | None:
    if implementation in BITONIC_KERNELS and (n > BITONIC_MOST_N or k > BITONIC_MOST_K):
        return (
            f"it takes n <= {BITONIC_MOST_N} and k <= {BITONIC_MOST_K}, got n={n} and k={k}; "
            "use implementation='sampled'"
        )
    return why_too_wide(dtype)


def is_better_in_xla(rows: jax.Array, k: int, is_sorted: bool) -> bool:
    """For dense rows on a GPU: a plain copy, or so much to sort that a radix sort is quicker."""
    n = rows.shape[-1]
    if not is_sorted:
        return k == n
    count = math.prod(rows.shape[:-1])
    if k <= 4096 or not isinstance(count, int):
        return False
    # XLA's sort fills the chip with one row or with many, but not with a few.
    if count == 1:
        return k > n / (3 if k > 2**15 else 2.25)
    return count >= 64 and k > n / 2


def workspace_bytes(n: int, k: int) -> int:
    """Scratch for one row, on any device. Saved programs hold this size: kernels fit within it."""
    if k <= 2048 and n <= 65536:
        return 0
    candidates = 8 * (2 * k + n // 256 + 512)
    marks = n // 8 + n // 2048 + 2048 if k > 2048 else 0
    return (candidates + marks + 255) // 128 * 128


def why_missing(implementation: str | None, platform: str) -> str | None:
    return cute.why_missing() if implementation == "cute" else LIBRARIES[platform].problem


def _top_k_ffi(
    rows: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    k: int,
    largest: bool,
    is_sorted: bool,
    family: int,
) -> tuple[jax.Array, jax.Array]:
    operands = jax.tree.leaves((rows, starts, lengths))
    aval = full_type(*operands)
    values, indices, _ = _call(
        operands,
        [
            rows_like(aval, k, rows.dtype),
            rows_like(aval, k, jnp.int32),
            rows_like(aval, workspace_bytes(rows.shape[-1], k), jnp.uint8),
        ],
        rows.ndim - 1,
        largest=largest,
        sorted=is_sorted,
        has_starts=starts is not None,
        has_lengths=lengths is not None,
        family=np.int32(family),
    )
    return values, indices


def top_k_kernel(
    rows: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    k: int,
    largest: bool,
    is_sorted: bool,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    select: Any = (
        cute.top_k_cute
        if implementation == "cute"
        else functools.partial(_top_k_ffi, family=_FAMILIES.get(implementation or "", 0))
    )
    is_native = rows.dtype in NATIVE_TYPES
    operand = rows if is_native else to_keys(rows, largest)
    values, indices = select(
        operand, starts, lengths, k=k, largest=largest and is_native, is_sorted=is_sorted
    )
    if not is_native:
        values = over_shared_axes(functools.partial(take_exactly, largest=largest), rows, indices)
    return values, indices
