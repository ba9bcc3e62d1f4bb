"""The tables of docs/performance.md: the cases of each, and its columns."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.case import Case, Times
from benchmarks.cases import (
    experts,
    reductions,
    routing,
    sampling,
    searches,
    selections,
    shortfalls,
)
from benchmarks.timing import raft_options, written

Column = Callable[[Times], str]


class Table(NamedTuple):
    cases: Callable[[], dict[str, Case]]
    columns: dict[str, Column]
    platform: str = "gpu"


def _time(run: str) -> Column:
    return lambda times: written(times[run])


def _bold(run: str) -> Column:
    return lambda times: f"**{written(times[run])}**"


def plain_at_its_best(times: Times) -> float | None:
    return min(filter(None, (times["plain"], times.get("raft"))), default=None)


def _worst_on_other_data(times: Times) -> str:
    known = {run: time for run, time in times.items() if time}
    slowdowns = (
        known[f"{order}, {data}"] / known[order]
        for order in ("ours", "unsorted")
        for data in selections.OTHER_DATA
    )
    return f"{max(slowdowns):.2f}"


def _with_raft(cases: Callable[[], dict[str, Case]]) -> dict[str, Case]:
    """Plain JAX runs once more, where an option may make its lax.top_k quicker."""
    if not (options := raft_options()):
        return cases()
    return {
        name: case._replace(
            runs=case.runs | {"raft": case.runs["plain"]._replace(compiler_options=options)}
        )
        for name, case in cases().items()
    }


def _selecting(cases: Callable[[], dict[str, Case]], columns: dict[str, Column]) -> Table:
    return Table(functools.partial(_with_raft, cases), columns)


def _whole_jobs() -> dict[str, Case]:
    return {
        # With 8192 tokens, plain JAX's backward pass would not fit on an H100.
        "experts": experts.training_step(experts.QWEN3._replace(tokens=1024)),
        "decode": sampling.decode_step(256),
        "autoencoder": searches.autoencoder_step(4096, 65536, 2304, 64),
        "neighbours": searches.neighbours(1024, 2**20, 128, 100),
        "indexer": searches.indexer(4096, 32768, is_causal=True),
    }


def _whole_jobs_on_a_cpu() -> dict[str, Case]:
    return {
        "experts": experts.training_step(experts.Shape(256, 16, 2, 256, 256)),
        "decode": sampling.decode_step(8),
        "autoencoder": searches.autoencoder_step(256, 8192, 256, 32),
        "neighbours": searches.neighbours(64, 2**17, 128, 100),
        "indexer": searches.indexer(64, 4096, 256, is_causal=True),
    }


def _layers(*runs: str, only: str = "", dtype: str = "bfloat16") -> Callable[[], dict[str, Case]]:
    models = {only: experts.MODELS[only]} if only else experts.MODELS
    return functools.partial(experts.layer_cases, models, runs, dtype)


def _plain(times: Times) -> str:
    return written(plain_at_its_best(times))


_PAIR = {"plain JAX": _plain, "jax_topk": _bold("ours")}
_BEHIND = {"plain JAX": _plain, "jax_topk": _time("ours")}
_OVER_FLOOR = {"floor": _time("floor")} | _PAIR
_TOP_K = {
    "floor": _time("floor"),
    "`lax.top_k`": _plain,
    "sorted": _bold("ours"),
    "`sorted=False`": _bold("unsorted"),
}
_CUTE = {"normal rows": _time("normal"), "constant rows": _time("constant")}
_PRODUCTS = {"products": _time("products")}

TABLES = {
    "jobs": _selecting(_whole_jobs, _PAIR),
    "top_k": _selecting(selections.top_k_cases, _TOP_K | {"other data": _worst_on_other_data}),
    "cute": Table(selections.cute_cases, _CUTE),
    "selections": _selecting(selections.CASES.copy, _OVER_FLOOR),
    "sampling": _selecting(sampling.CASES.copy, _OVER_FLOOR),
    "routing": Table(routing.CASES.copy, _OVER_FLOOR),
    "reductions": Table(reductions.CASES.copy, _OVER_FLOOR),
    "searches": _selecting(searches.CASES.copy, _OVER_FLOOR),
    "unfused": _selecting(
        shortfalls.SEARCHES.copy,
        {"plain JAX": _plain, "unfused": _time("unfused"), "`top_k_dot`": _time("ours")},
    ),
    "shortfalls": Table(shortfalls.CASES.copy, _BEHIND),
    "layers": Table(_layers("products", "plain", "ours"), _PRODUCTS | _PAIR),
    "products": Table(experts.product_cases, _PAIR),
    "other-kernels": Table(
        _layers("triton", "xla"), {'`"triton"`': _time("triton"), '`"xla"`': _time("xla")}
    ),
    "float32": Table(
        _layers("products", "ours", only="qwen3", dtype="float32"),
        _PRODUCTS | {"jax_topk": _bold("ours")},
    ),
    # It comes last, since accelerate() cannot be undone.
    "accelerated": Table(
        _layers("plain", only="qwen3"), {"plain JAX, accelerated": _bold("plain")}
    ),
    "cpu-jobs": Table(_whole_jobs_on_a_cpu, _PAIR, "cpu"),
    "cpu-top_k": Table(selections.cpu_cases, _TOP_K, "cpu"),
    "cpu-shortfalls": Table(shortfalls.CPU_CASES.copy, _BEHIND, "cpu"),
}
