"""Times jax_topk.top_k beside lax.top_k and the memory floor, and checks that they agree."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jax_topk
from benchmarks import chart, timing
from benchmarks.workloads import DATA, QUICK, WORKLOADS, Workload, make_scores

Case = tuple[Callable[[], jax.Array], int]

HEADER = (
    f"{'workload':26} {'rows x n, k, type':34} {'floor':>9} {'lax.top_k':>10} {'top_k':>9}"
    f" {'unsorted':>9} {'speed-up':>8}  answer"
)


def is_exact(scores: jax.Array, k: int, ours: Sequence[jax.Array], unsorted: jax.Array) -> bool:
    """Against the reference rather than lax.top_k, which on a GPU can misplace a NaN."""
    values, indices = jax_topk.top_k(scores, k, implementation="xla")
    pairs = zip((*ours, unsorted), (values, indices, jnp.sort(indices)), strict=True)
    return all(np.asarray(got).tobytes() == np.asarray(want).tobytes() for got, want in pairs)


def compare(name: str, scores: jax.Array, k: int) -> tuple[chart.Times, bool]:
    """Prints one line, and returns the times and whether the answer was right."""
    rows, n = scores.shape
    calls = [
        timing.floor_call(timing.top_k_bytes(rows, n, k, scores.dtype)),
        timing.compiled_call(lambda x: jax.lax.top_k(x, k), scores),
        timing.compiled_call(lambda x: jax_topk.top_k(x, k), scores),
        timing.compiled_call(lambda x: jax_topk.top_k(x, k, sorted=False), scores),
    ]
    if options := timing.raft_options():
        calls.append(timing.compiled_call(lambda x: jax.lax.top_k(x, k), scores, options=options))
    floor, theirs, ours, unsorted, *with_raft = timing.measure(calls)
    theirs = min([theirs, *with_raft])
    result = calls[2]()
    exact = np.array_equal(result[1], calls[1]()[1]) and np.array_equal(result[0], calls[1]()[0])
    verdict = "same" if exact else "exact; lax.top_k differs"
    if not is_exact(scores, k, result, calls[3]()[1]):
        verdict = "WRONG"
    tqdm.write(
        f"{name:26} {f'{rows} x {n}, {k}, {scores.dtype}':34} {floor:9.1f} {theirs:10.1f}"
        f" {ours:9.1f} {unsorted:9.1f} {theirs / ours:7.1f}x  {verdict}"
    )
    return chart.Times(floor, theirs, ours), verdict != "WRONG"


def own_scores(parser: argparse.ArgumentParser, path: Path, k: int, dtype: str | None) -> Case:
    try:
        scores = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        parser.error(f"cannot read {path} as a .npy file: {error}")
    if not isinstance(scores, np.ndarray) or scores.dtype.kind not in "fiu":
        parser.error(f"{path} must hold one array of real numbers; save bfloat16 as float32")
    if scores.ndim == 0 or scores.size == 0 or not 0 < k <= scores.shape[-1]:
        parser.error(f"-k {k} does not suit the last axis of {path}, of shape {scores.shape}")
    native = scores.reshape(-1, scores.shape[-1]).astype(scores.dtype.newbyteorder("="))
    return lambda: jnp.asarray(native, dtype), k


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.top_k", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--quick", action="store_true", help="four workloads; a CPU's default")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("ROWS", "N", "K"), help="your own")
    parser.add_argument("--data", choices=DATA, default="normal", help="what the rows hold")
    parser.add_argument("--scores", type=Path, help="a .npy file to select from, on its last axis")
    parser.add_argument("-k", type=int, default=50, help="k for --scores (default: 50)")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="for --scores or --shape"
    )
    parser.add_argument("--chart", type=Path, help="draw the times in this image file")
    return parser


def cases_of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Case]:
    if options.scores:
        return {options.scores.name: own_scores(parser, options.scores, options.k, options.dtype)}
    if options.shape:
        rows, n, k = options.shape
        if rows < 1 or not 1 <= k <= n:
            parser.error(f"--shape needs ROWS >= 1 and 1 <= K <= N, got {rows} {n} {k}")
        own = Workload(rows, n, k, options.dtype or "float32")
        return {"custom": (functools.partial(make_scores, own, options.data), k)}
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    is_quick = options.quick or jax.default_backend() == "cpu"
    return {
        name: (functools.partial(make_scores, WORKLOADS[name], options.data), WORKLOADS[name].k)
        for name in options.workloads or (QUICK if is_quick else WORKLOADS)
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    cases = cases_of(parser, options)
    print(f"{timing.machine()}; times in microseconds")
    print(f"The floor is the time of a plain read of as many bytes.\n{HEADER}")
    results = [compare(name, make(), k) for name, (make, k) in tqdm(cases.items(), leave=False)]
    times, right = zip(*results, strict=True)
    speedups = [each.plain / each.ours for each in times if each.plain]
    if options.chart:
        rows = dict(zip(cases, times, strict=True))
        chart.beside_plain(rows, timing.machine(), "lax.top_k").savefig(options.chart)
    print(f"speed-up over lax.top_k, geometric mean: {statistics.geometric_mean(speedups):.1f}x")
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
