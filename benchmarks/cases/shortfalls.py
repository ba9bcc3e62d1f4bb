"""Calls of kinds that plain JAX does sooner."""

import functools

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, beside_plain, normal
from benchmarks.cases import reductions, sampling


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


CASES = {
    "narrow-gradient": _narrow_gradient(65536, 8, 2, 524288),
    "only-min-p": sampling.call("filter_logits", 500_000, 48, min_p=0.05),
    "wide-by-index": _wide_by_index(100, 1000, 300),
    "only-temperature": sampling.call("filter_logits", 2, 10**6, temperature=0.7),
}
