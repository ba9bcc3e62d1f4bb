"""top_k through the CuTe DSL kernel: when it can run, and the call itself."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_topk._core.capability import compute_capability
from jax_topk._core.placement import align_rows
from jax_topk._core.rowwise import unshared
from jax_topk._select.top_k.cute.plan import choose_plan
from jax_topk._select.windows import window_ends

_MIN_CAPABILITY = 80


def _dsl() -> Any:
    return importlib.import_module("jax_topk._select.top_k.cute.dsl")


def why_missing() -> str | None:
    if compute_capability(_MIN_CAPABILITY) < _MIN_CAPABILITY:
        return "CuTe DSL needs compute capability 8.0 or later; use implementation='bitonic'"
    try:
        _dsl()
    except ImportError as error:
        return f"nvidia-cutlass-dsl cannot be imported ({error}); install jax-topk's cute extra"
    return None


def top_k_cute(
    rows: jax.Array,
    starts: jax.Array | None,
    lengths: jax.Array | None,
    *,
    k: int,
    largest: bool,
    is_sorted: bool,
) -> tuple[jax.Array, jax.Array]:
    operands, tree = jax.tree.flatten((rows, starts, lengths))
    rows, starts, lengths = jax.tree.unflatten(tree, unshared(*operands))
    *batch, n = rows.shape
    count = math.prod(batch)
    if count == 0:  # CUDA refuses an empty grid.
        return rows[..., :k], jnp.zeros_like(rows[..., :k], jnp.int32)
    window = () if starts is None and lengths is None else window_ends(n, starts, lengths)
    plan = choose_plan(
        rows.dtype,
        count if isinstance(count, int) else None,
        n,
        k,
        largest=largest,
        is_sorted=is_sorted,
        is_ragged=bool(window),
    )
    if batch:
        results = _dsl().launch(plan, rows, window)
    else:
        results = [x[0] for x in _dsl().launch(plan, rows[None], [end[None] for end in window])]
    # The call forgets how its operands were sharded, and over which mesh axes they varied.
    _, values, indices = align_rows(rows, *results, rows=3)
    return values, indices
