"""log_probs as an operation, and its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_topk._core.bits import to_bits
from jax_topk._core.choice import native_kernel, why_too_wide
from jax_topk._core.custom_call import partitionable_call
from jax_topk._core.operation import Operation, Target
from jax_topk._core.primitive import jvp_in
from jax_topk._core.rows import rows_like
from jax_topk._core.rowwise import full_type, has_rows_up_to, rowwise, unshared
from jax_topk._sampling.gpu import filters_on_grid
from jax_topk._sampling.log_probs.reference import (
    Operands,
    Options,
    Results,
    Summary,
    log_probs_in_xla,
    results_of,
    survivors,
)
from jax_topk._sampling.primitive import settings_for_a_cpu
from jax_topk._sampling.reference import keeps_only_best, log_ratios, widened, without_nans
from jax_topk._select import tuning
from jax_topk._select.keys import as_native_floats

# The limits of the FFI target, as in cuda/ops/logits/logits.h.
MAX_KERNEL_TOP = 128
MAX_KERNEL_ROW = 2**21

_call = partitionable_call("jax_topk_log_probs")
_call_summarise = partitionable_call("jax_topk_summarise")


def _result_types(logits: Any, options: Options) -> Results:
    widths, types = (1, options.num_top), (jnp.float32, jnp.int32)
    return Results(*(rows_like(logits, width, dtype) for width in widths for dtype in types))


def _in_xla(operands: Operands, options: Options, target: Target) -> Results:
    is_cpu = target.platform == "cpu"
    if is_cpu:
        operands = operands._replace(logits=widened(operands.logits))
    arrays, tree = jax.tree.flatten(operands)
    return log_probs_in_xla(jax.tree.unflatten(tree, unshared(*arrays)), options, is_cpu)


def _in_cuda(operands: Operands, options: Options) -> list[jax.Array]:
    logits, *settings = jax.tree.leaves(operands)
    return _call(
        [as_native_floats(logits), *(to_bits(setting)[..., None] for setting in settings)],
        _result_types(full_type(logits, *settings), options),
        logits.ndim - 1,
        in_words=True,
        has_filter=options.filters.max_k is not None,  # min_p alone takes no second launch.
    )


def _on_a_cpu(operands: Operands, options: Options) -> Results:
    logits, request, tokens = operands
    rows = full_type(*jax.tree.leaves(operands))
    f32, i32 = (rows_like(rows, 1, dtype) for dtype in (jnp.float32, jnp.int32))
    settings = settings_for_a_cpu(request, options.filters)
    *parts, counts = _call_summarise(
        [as_native_floats(logits), settings, tokens[..., None]],
        [f32, i32, f32, f32, rows_like(rows, settings.shape[-1], jnp.int32)],
        logits.ndim - 1,
    )
    summary = Summary(*parts, *jnp.split(counts, counts.shape[-1], -1))
    if options.num_top > 1:
        ranked, top_tokens = options.vocabulary.best(without_nans(logits), options.num_top, None)
        summary = summary._replace(ranked=ranked, top_tokens=top_tokens)
    return results_of(summary, request, options)


def _suits_the_cpu(operands: Operands, options: Options) -> bool:
    is_long = operands.logits.shape[-1] >= tuning.MIN_CPU_ROW_FOR_MIN_P
    return options.filters.max_k is None and (is_long or not options.filters.has_min_p)


def _why_unsuitable(operands: Operands, options: Options) -> str | None:
    n = operands.logits.shape[-1]
    if n > MAX_KERNEL_ROW or options.num_top > MAX_KERNEL_TOP:
        return (
            f"it takes rows of up to {MAX_KERNEL_ROW} and a num_top of up to {MAX_KERNEL_TOP}, "
            f"got {n} and {options.num_top}"
        )
    return why_too_wide(operands, options)


def _beats_xla(operands: Operands, options: Options) -> bool:
    """With nothing to rank, XLA has only a few plain reductions to do."""
    if options.gives_top or options.filters.max_k is not None:
        return not filters_on_grid(operands, options.filters)
    n = operands.logits.shape[-1]
    if n in tuning.MIDDLING_LOG_PROBS_ROWS:
        return has_rows_up_to(operands, tuning.MAX_MIDDLING_ROWS_FOR_KERNEL)
    has_min_p = options.filters.has_min_p
    giant = tuning.MIN_GIANT_UNRANKED_ROW if has_min_p else tuning.MIN_GIANT_UNFILTERED_ROW
    return n < giant or not has_rows_up_to(operands, tuning.MAX_FEW_ROWS)


_log_probs_p = Operation(
    "jax_topk_log_probs",
    rowwise(_in_xla, _result_types, keeps_scalars=True),
    native_kernel("cuda", _in_cuda, _why_unsuitable, _beats_xla),
    native_kernel(None, _on_a_cpu, why_too_wide, _suits_the_cpu, platform="cpu", is_exported=False),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_probs_of(operands: Operands, options: Options) -> Results:
    if options.vocabulary.axis_name is None:
        return _log_probs_p(operands, options)
    return log_probs_in_xla(operands, options)


def _tangents(
    operands: Operands, results: Results, moved: dict[int, jax.Array], options: Options
) -> tuple[jax.Array, jax.Array]:
    """Of `chosen` and `top`. `moved` has those of the logits, at 0, and the temperature, at 1."""
    logits, temperature = without_nans(operands.logits), operands.request.temperature
    vocabulary, log_of_best = options.vocabulary, results.top[..., :1]
    best = vocabulary.take(logits, results.top_tokens[..., :1])
    fixed, fixed_best = lax.stop_gradient((operands, best))
    is_alone = keeps_only_best(fixed_best, fixed.request)
    is_kept = survivors(fixed, fixed_best, options) & ~is_alone
    best = widened(jnp.where(is_alone, 0, best))

    def ratios_of(logits: jax.Array, temperature: jax.Array) -> jax.Array:
        divisor = jnp.where(is_alone, 1, temperature[..., None])
        return log_ratios(jnp.where(is_kept, widened(logits), best), best, divisor)

    ratios, by_ratios = jvp_in(ratios_of, (operands.logits, temperature), moved)
    chances = jnp.where(is_kept, jnp.exp(ratios + log_of_best), 0)
    # Not a gather, whose transpose would be a pass of its own.
    is_chosen = vocabulary.own_tokens(logits) == operands.tokens[..., None]
    by_chosen = vocabulary.sum((is_chosen.astype(jnp.float32) - chances) * by_ratios)
    by_top = vocabulary.take(by_ratios, results.top_tokens) - vocabulary.sum(chances * by_ratios)
    return (
        jnp.where(results.chosen > -jnp.inf, by_chosen, 0),
        jnp.where(results.top > -jnp.inf, by_top, 0),
    )


def _log_probs_jvp(options: Options, primals: tuple[Operands], tangents: tuple[Operands]) -> Any:
    results = log_probs_of(primals[0], options)
    zeros = Results(*(SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results))  # type: ignore[arg-type]
    both = enumerate((tangents[0].logits, tangents[0].request.temperature))
    if not (moved := {i: x for i, x in both if not isinstance(x, SymbolicZero)}):
        return results, zeros
    # Under a checkpoint, the backward pass keeps nothing as large as the logits but them.
    chosen, top = jax.checkpoint(_tangents, prevent_cse=False, static_argnums=3)(
        primals[0], results, moved, options
    )
    return results, zeros._replace(chosen=chosen, top=top)


log_probs_of.defjvp(_log_probs_jvp, symbolic_zeros=True)
