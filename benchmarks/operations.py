"""Times every operation, but for top_k's usual shapes, beside plain JAX and the memory floor."""

import argparse
from collections.abc import Sequence

from tqdm import tqdm

from benchmarks import case, timing
from benchmarks.cases import reductions, routing, sampling, searches, selections

CASES = selections.CASES | routing.CASES | sampling.CASES | reductions.CASES | searches.CASES


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help=f"parts of: {', '.join(CASES)}")
    parts = parser.parse_args(arguments).only
    chosen = {name: CASES[name] for name in CASES if any(part in name for part in parts)}
    if not chosen:
        parser.error(f"no case matches; choose from {', '.join(CASES)}")
    print(f"{timing.machine()}; times in microseconds")
    print(f"{'case':26} {'floor':>12} {'plain JAX':>12} {'jax_topk':>12}")
    for name, times in tqdm(case.measure(chosen), total=len(chosen), leave=False):
        cells = (f"{timing.written(times[run]):>12}" for run in ("floor", "plain", "ours"))
        tqdm.write(" ".join([f"{name:26}", *cells]))


if __name__ == "__main__":
    main()
