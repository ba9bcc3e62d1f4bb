"""merge_top_k over the last axis, as an operation on two selections' values and indices."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_topk._core.bits import from_bits, to_bits
from jax_topk._core.choice import native_kernel
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Rules
from jax_topk._core.placement import align_rows
from jax_topk._core.primitive import Rule, jvp_in, mapped_first
from jax_topk._core.rows import rows_like
from jax_topk._select.keys import NATIVE_TYPES
from jax_topk._select.numbered import select_numbered

# The limits of the FFI target, as in common/merge_problem.h.
MAX_WITHOUT_WORKSPACE = 2048
MAX_ENTRIES = 2**22

_call = partitionable_call("jax_topk_merge")


class Options(NamedTuple):
    k: int
    largest: bool
    implementation: str | None  # top_k's. One that is named does the work in two selections.


def workspace_bytes(n: int) -> int:
    return 0 if n <= MAX_WITHOUT_WORKSPACE else 8 * (n + n // 512 + 2)


@jax.custom_jvp
def _join_exactly(first: jax.Array, second: jax.Array) -> jax.Array:
    return from_bits(jnp.concatenate([to_bits(first), to_bits(second)], -1), first.dtype)


_join_exactly.defjvp(lambda parts, tangents: (_join_exactly(*parts), jnp.concatenate(tangents, -1)))


def _through_top_k(operands: Sequence[jax.Array], options: Options, _: Any = None) -> Any:
    values, indices = _join_exactly(*operands[::2]), jnp.concatenate(operands[1::2], -1)
    return select_numbered(values, indices, **options._asdict())


def _result_types(operands: Sequence[Any], options: Options) -> tuple[Any, Any]:
    values = operands[0]
    return rows_like(values, options.k, values.dtype), rows_like(values, options.k, jnp.int32)


def _placed(bind: Rule, operands: Sequence[jax.Array], options: Options) -> Any:
    return bind(align_rows(*operands, rows=len(operands)), options)


def _batch(bind: Rule, operands: Any, axes: Sequence[int | None], options: Options) -> Any:
    return _placed(bind, mapped_first(operands, axes), options), 0


def _jvp(_: Rule, operands: Any, tangents: Any, options: Options) -> Any:
    """The kernels do not say where a winner came from."""
    moved = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    results, (by_values, _) = jvp_in(lambda *own: _through_top_k(own, options), operands, moved)
    return results, (by_values, None)


def _entries(operands: Sequence[jax.Array]) -> int:
    return operands[0].shape[-1] + operands[2].shape[-1]


def _natively(operands: Sequence[jax.Array], options: Options) -> list[jax.Array]:
    values = jax.typeof(operands[0])
    workspace = rows_like(values, workspace_bytes(_entries(operands)), jnp.uint8)
    types = [*_result_types([values], options), workspace]
    return _call(operands, types, values.ndim - 1, largest=options.largest)[:2]


def _why_unsuitable(operands: Sequence[jax.Array], _: Options) -> str | None:
    fits = operands[0].dtype in NATIVE_TYPES and _entries(operands) <= MAX_ENTRIES
    return None if fits else f"it takes up to {MAX_ENTRIES} entries of a native type"


_kernel = functools.partial(native_kernel, None, _natively, _why_unsuitable, takes_empty=False)
merge_p = Operation(
    "jax_topk_merge",
    Rules(_through_top_k, _result_types, _placed, _batch, _jvp),
    _kernel(platform="cuda"),
    _kernel(platform="cpu"),
)
