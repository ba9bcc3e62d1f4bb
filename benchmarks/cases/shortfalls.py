"""Calls of kinds that plain JAX does sooner, and searches that are quicker unfused."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, Run, beside_plain, normal
from benchmarks.cases import experts, reductions, sampling, searches, selections


def _narrow_gradient(tokens: int, k: int, n: int, rows: int) -> Case:
    case = reductions.backward(tokens, k, n, rows=rows)
    return case._replace(label=case.label.replace("its", "`reduce_grouped`'s"))


def _wide_by_index(rows: int, n: int, k: int) -> Case:
    return beside_plain(
        f"`top_k`, {rows} × {n} float64, k = {k}, `sorted=False`",
        functools.partial(jax_topk.top_k, k=k, sorted=False),
        functools.partial(plain.top_k, k=k),
        lambda: (normal(rows, n, dtype="float64"),),
        uses_x64=True,
    )


def _float32_product(rows: int, width: int, columns: int, groups: int) -> Case:
    return beside_plain(
        f"`grouped_matmul`, {rows} × {width} by {groups} of {width} × {columns}, float32",
        jax_topk.grouped_matmul,
        jax.lax.ragged_dot,
        lambda: (
            normal(rows, width),
            normal(groups, width, columns),
            jnp.full(groups, rows // groups),
        ),
    )


def _one_token(count: int, width: int, hidden: int) -> Case:
    label = f"a layer with gradients, 1 token, {count} experts of {width} × {hidden}"
    return experts.training_step(experts.Shape(1, count, 1, width, hidden))._replace(label=label)


def _search(count: int, n: int, width: int, k: int, heads: int = 0, precision: Any = None) -> Case:
    def arguments() -> tuple[Any, ...]:
        lead, dtype = (count, heads) if heads else (count,), "float32" if precision else "bfloat16"
        queries, keys = normal(*lead, width, dtype=dtype), normal(n, width, dtype=dtype, seed=1)
        return queries, keys, normal(*lead) if heads else None

    def ours(queries: Any, keys: Any, weights: Any) -> Any:
        return jax_topk.top_k_dot(queries, keys, k, head_weights=weights, precision=precision)

    def ending_in(top_k: Any) -> Run:
        score = functools.partial(plain.dot_scores, precision=precision)
        return Run(lambda *given: top_k(score(*given), k), arguments)

    notes = f", {heads} heads" * bool(heads)
    notes += f", float32 at the {precision} precision" * bool(precision)
    runs = {
        "plain": ending_in(plain.top_k),
        "unfused": ending_in(jax_topk.top_k),
        "ours": Run(ours, arguments),
    }
    return Case(f"{count} × {n} × {width}, k = {k}{notes}", runs)


CASES = {
    "narrow-gradient": _narrow_gradient(65536, 8, 2, 524288),
    "narrow-sums": reductions.combine(581_281, 8, 3, rows=16),
    "only-min-p": sampling.call("filter_logits", 500_000, 48, min_p=0.05),
    "wide-by-index": _wide_by_index(100, 1000, 300),
    "only-temperature": sampling.call("filter_logits", 2, 10**6, temperature=0.7),
    "rows-of-two": sampling.call("filter_logits", 15_000_000, 2, top_p=0.99),
    "flat-logits": sampling.call("sample", 4, 1572864, temperature=100),
    "few-ranks": selections.ranks(3, 58, 31, dtype="bfloat16", axis=1),
    "float32-product": _float32_product(384, 384, 3680, 2),
    "small-layer": _one_token(48, 4, 96),
}

CPU_CASES = {
    "three-ranks": selections.ranks(300_000, 3, axis=1),
    "narrow-sums": reductions.combine(250_000, 1, 6, rows=83),
    "only-min-p": sampling.call("filter_logits", 1, 800_000, min_p=0.05),
    "one-short-row": sampling.call("log_probs", 1, 7000, num_top=0, top_k=8),
    "dequantize": reductions.dequantize(1024, 2048, "MXFP8"),
    "few-queries": searches.neighbours(2, 2**21, 128, 10),
}

SEARCHES = {
    "middling": _search(1500, 1000, 1000, 8),
    "odd-count": _search(4197, 1499, 3072, 1210),
    "short-keys": _search(1, 2**23, 8, 49, precision="highest"),
    "few-keys": _search(58254, 3, 96, 2, heads=12),
    "many-heads": _search(8192, 4, 96, 2, heads=24),
}
