"""Times top_k over a grid of shapes, draws heat maps, and lists every cliff.

A cliff is a shape where top_k is over 5% slower than lax.top_k, or 1.5 times slower than on a
problem that is a tenth larger in every way.
"""

import argparse
import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib import colors, figure
from tqdm import tqdm

import jax_topk
from benchmarks import timing
from benchmarks.workloads import Workload

ROWS = (1, 8, 133, 2048, 65536)
LENGTHS = (8, 100, 1023, 4096, 32769, 131072, 1_000_003, 2**24)
KS = ("1", "8", "64", "2048", "n/2")
TYPES = ("float32", "bfloat16")
MOST_ENTRIES = 2**26 + 2**20


class Times(NamedTuple):
    floor: float
    lax: float
    best_first: float
    by_index: float
    larger_best_first: float
    larger_by_index: float


def k_of(label: str, n: int) -> int:
    return n // 2 if label == "n/2" else int(label)


def shapes_up_to(most_entries: int) -> list[Workload]:
    shapes = (
        Workload(rows, n, k_of(label, n), dtype)
        for dtype, rows, n, label in itertools.product(TYPES, ROWS, LENGTHS, KS)
        if k_of(label, n) <= n and rows * n <= most_entries
    )
    return list(dict.fromkeys(shapes))


def slightly_larger(shape: Workload) -> Workload:
    n = 8 * math.ceil(shape.n * 1.1 / 8)
    return Workload(int(shape.rows * 1.1), n, min(n, math.ceil(shape.k * 1.1)), shape.dtype)


def measure_all(shapes: Sequence[Workload]) -> dict[Workload, Times]:
    """Compiles in parallel, and times one (rows, type) at a time to bound the memory in use."""
    most = max(larger.rows * larger.n for larger in map(slightly_larger, shapes))
    numbers = np.random.default_rng(0).standard_normal(most, np.float32)

    typed = {dtype: numbers.astype(dtype) for dtype in TYPES}

    @functools.cache
    def scores(rows: int, n: int, dtype: str) -> jax.Array:
        return jax.device_put(typed[dtype][: rows * n].reshape(rows, n))

    def calls_of(shape: Workload) -> list[timing.Call]:
        def call(select: Callable[..., Any], at: Workload, **options: bool) -> timing.Call:
            x = scores(at.rows, at.n, at.dtype)
            return timing.compiled_call(lambda x: select(x, at.k, **options), x)

        problems = itertools.product((shape, slightly_larger(shape)), (True, False))
        ours = [call(jax_topk.top_k, at, sorted=is_sorted) for at, is_sorted in problems]
        return [call(jax.lax.top_k, shape), *ours]

    sizes = [4096 * 4**power for power in range(10) if 4096 * 4**power < 64 * most + 8192]
    floors = timing.measure([timing.floor_call(size) for size in sizes])
    measured = {}
    groups = [list(group) for _, group in itertools.groupby(shapes, lambda s: (s.dtype, s.rows))]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for group in tqdm(groups, leave=False):
            calls = [call for made in pool.map(calls_of, group) for call in made]
            for shape, times in zip(
                group, np.reshape(timing.measure(calls, 3), (-1, 5)), strict=True
            ):
                floor = float(np.interp(timing.top_k_bytes(*shape), sizes, floors))
                measured[shape] = Times(floor, *times)
            scores.cache_clear()
    return measured


def cliffs(measured: dict[Workload, Times]) -> list[str]:
    return [
        f"{shape.rows} x {shape.n}, k={shape.k}, {shape.dtype}, sorted={is_sorted}: "
        f"{ours:.1f} us against {other:.1f} for {what}"
        for shape, times in measured.items()
        for is_sorted, ours, larger in (
            (True, times.best_first, times.larger_best_first),
            (False, times.by_index, times.larger_by_index),
        )
        for other, allowed, what in ((times.lax, 1.05, "lax.top_k"), (larger, 1.5, "a larger one"))
        if ours > allowed * other
    ]


def heat_maps(measured: dict[Workload, Times], machine: str) -> figure.Figure:
    panels = list(itertools.product(TYPES, (True, False)))
    page = figure.Figure(figsize=(16, 13), dpi=70, layout="constrained")
    page.suptitle(f"top_k's time over the memory floor, on {machine}")
    for row, (dtype, is_sorted) in zip(page.subplots(len(panels), len(KS)), panels, strict=True):
        for axes, label in zip(row, KS, strict=True):
            ratios = np.full((len(LENGTHS), len(ROWS)), np.nan)
            for i, j in np.ndindex(ratios.shape):
                shape = Workload(ROWS[j], LENGTHS[i], k_of(label, LENGTHS[i]), dtype)
                if times := measured.get(shape):
                    ratios[i, j] = (times.best_first if is_sorted else times.by_index) / times.floor
                    axes.text(j, i, f"{ratios[i, j]:.1f}", ha="center", va="center", fontsize=9)
            axes.imshow(ratios, cmap="YlOrRd", norm=colors.LogNorm(1, 100), aspect="auto")
            axes.set_title(f"{dtype}, sorted={is_sorted}, k = {label}", fontsize=10)
            axes.set_xticks(range(len(ROWS)), map(str, ROWS))
            axes.set_yticks(
                range(len(LENGTHS)), [str(n) if axes is row[0] else "" for n in LENGTHS]
            )
            axes.set_xlabel("rows")
        row[0].set_ylabel("n")
    return page


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--most-entries", type=int, default=MOST_ENTRIES, help="in one input")
    parser.add_argument("--output", type=Path, default=Path("sweep.png"), help="for the heat maps")
    options = parser.parse_args(arguments)
    measured = measure_all(shapes_up_to(options.most_entries))
    found = cliffs(measured)
    print(*found, f"{len(found)} cliffs among {len(measured)} shapes", sep="\n")
    heat_maps(measured, timing.machine()).savefig(options.output)
    print(f"the heat maps are in {options.output}")


if __name__ == "__main__":
    main()
