"""Calls of kinds that plain JAX does sooner, and searches that are quicker unfused."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, Run, beside_plain, normal
from benchmarks.cases import experts, reductions, sampling


def _one_token(count: int, width: int, hidden: int) -> Case:
    label = f"a layer with gradients, 1 token, {count} experts of {width} × {hidden}"
    return experts.training_step(experts.Shape(1, count, 1, width, hidden))._replace(label=label)


def _products(rows: int, count: int, depth: int, columns: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        weights = normal(count, depth, columns, dtype="bfloat16", seed=1)
        return normal(rows, depth, dtype="bfloat16"), weights, jnp.full(count, rows // count)

    label = f"`grouped_matmul`, {rows} rows, {count} matrices of {depth} × {columns}"
    return beside_plain(label, jax_topk.grouped_matmul, lax.ragged_dot, arguments, has_floor=False)


def _search(count: int, n: int, width: int, k: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        return normal(count, width, dtype="bfloat16"), normal(n, width, dtype="bfloat16", seed=1)

    def ending_in(top_k: Any) -> Run:
        return Run(
            lambda *both: top_k(plain.dot_scores(both[0], both[1], None, None), k), arguments
        )

    runs = {
        "plain": ending_in(plain.top_k),
        "unfused": ending_in(jax_topk.top_k),
        "ours": Run(functools.partial(jax_topk.top_k_dot, k=k), arguments),
    }
    return Case(f"{count} × {n} × {width}, k = {k}", runs)


CASES = {
    "only-min-p": sampling.call("filter_logits", 500_000, 48, min_p=0.05),
    "only-temperature": sampling.call("filter_logits", 2, 10**6, temperature=0.7),
    "small-layer": _one_token(48, 4, 96),
}

CPU_CASES = {
    "narrow-sums": reductions.combine(250_000, 1, 6, rows=83),
    "narrow-products": _products(100_000, 2, 6, 19),
}

SEARCHES = {
    "middling": _search(1500, 1000, 1000, 8),
    "few-short-keys": _search(2**23, 3, 8, 2),
    "past-the-bound": _search(300_000, 1024, 1024, 16),
}
