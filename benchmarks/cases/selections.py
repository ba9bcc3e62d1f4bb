"""top_k and the other selections."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_topk
from benchmarks import plain, timing
from benchmarks.case import Case, Run, beside_plain, integers, normal
from benchmarks.workloads import QUICK, SHAPES, WORKLOADS, Workload, make_scores

OTHER_DATA = ("narrow", "ascending", "constant", "mostly-zero", "mostly-masked")


def _label(workload: Workload) -> str:
    return f"{workload.rows} × {workload.n} {workload.dtype}, k = {workload.k}"


def _scores(workload: Workload, data: str = "normal") -> Any:
    return lambda: (make_scores(workload, data),)


def _top_k(workload: Workload, other_data: tuple[str, ...] = ()) -> Case:
    scores, theirs = _scores(workload), functools.partial(jax.lax.top_k, k=workload.k)
    runs = {"plain": Run(theirs, scores)}
    ours = functools.partial(jax_topk.top_k, k=workload.k)
    orders = {"ours": ours, "unsorted": functools.partial(ours, sorted=False)}
    runs |= {order: Run(function, scores) for order, function in orders.items()}
    for data in other_data:
        scores = _scores(workload, data)
        runs |= {f"{order}, {data}": Run(function, scores) for order, function in orders.items()}
    return Case(_label(workload), runs)


def _cute(workload: Workload) -> Case:
    cute = functools.partial(jax_topk.top_k, k=workload.k, implementation="cute")
    runs = {data: Run(cute, _scores(workload, data)) for data in ("normal", "constant")}
    return Case(_label(workload), runs, has_floor=False)


def top_k_cases() -> dict[str, Case]:
    return {name: _top_k(workload, OTHER_DATA) for name, workload in SHAPES.items()}


def cute_cases() -> dict[str, Case]:
    return {name: _cute(workload) for name, workload in SHAPES.items() if workload.n <= 1024}


def cpu_cases() -> dict[str, Case]:
    return {name: _top_k(WORKLOADS[name]) for name in QUICK}


def _unusual(workload: Workload, data: str) -> Case:
    return beside_plain(
        f"`top_k`, {_label(workload)}, {data}",
        *plain.pair("top_k", k=workload.k),
        _scores(workload, data),
        uses_x64=workload.dtype == "float64",
    )


def _ragged(rows: int, n: int, longest: int, k: int = 2048) -> Case:
    return beside_plain(
        f"`top_k`, {rows} ragged rows of up to {longest} in {n}",
        lambda x, lengths: jax_topk.top_k(x, k, lengths=lengths, sorted=False),
        lambda x, lengths: plain.top_k(x, k, lengths=lengths),
        lambda: (normal(rows, n), jnp.linspace(longest / rows, longest, rows).astype(jnp.int32)),
        floor_bytes=timing.top_k_bytes(rows, longest // 2, k, jnp.float32),
    )


def _merge(k: int) -> Case:
    return beside_plain(
        f"`merge_top_k`, two lists of {k}",
        *plain.pair("merge_top_k", k=k),
        lambda: tuple((normal(1, k, seed=seed), integers(0, 2**30, 1, k)) for seed in (0, 1)),
    )


def _mask(rows: int, n: int, most: int) -> Case:
    return beside_plain(
        f"`top_k_mask`, {rows} × {n}, each k under {most}",
        *plain.pair("top_k_mask"),
        lambda: (normal(rows, n), integers(1, most, rows)),
    )


def _mask_of_one_row(n: int, k: int) -> Case:
    label = f"`top_k_mask`, 1 × {n}, k = {k}"
    return beside_plain(label, *plain.pair("top_k_mask", k=k), lambda: (normal(1, n),))


def ranks(*shape: int, dtype: str = "float32") -> Case:
    return beside_plain(
        f"`max_over_ranks`, {' × '.join(map(str, shape))} {dtype}",
        *plain.pair("max_over_ranks", axis=0),
        lambda: (normal(*shape, dtype=dtype),),
    )


CASES = {
    "top-k-causal": _ragged(4096, 32768, 32768),
    "top-k-short-windows": _ragged(64, 2**20, 16384),
    "top-k-periodic": _unusual(Workload(1, 12 * 2**20, 250_000, "bfloat16"), "periodic"),
    "top-k-lowered": _unusual(Workload(1, 2**24, 167_772), "lowered"),
    "top-k-float64": _unusual(Workload(100, 150_000, 64, "float64"), "normal"),
    "merge": _merge(700_000),
    "mask-router": _mask(65536, 256, 16),
    "mask-autoencoder": _mask(4096, 16384, 128),
    "mask-vocabulary": _mask(64, 151936, 1000),
    "mask-any-k": _mask(64, 151936, 151936),
    "mask-one-row": _mask_of_one_row(96 * 2**20, 200_000),
    "max-over-4-ranks-small": ranks(4, 8, 28),
    "max-over-4-ranks": ranks(4, 4096, 4096),
    "max-over-8-ranks": ranks(8, 4096, 4096, dtype="bfloat16"),
    "max-over-64-ranks": ranks(64, 2**20),
    "max-over-one-column": ranks(12 * 2**20),
}
