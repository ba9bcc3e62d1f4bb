"""Times all that the docs show for this kind of device, and rewrites their tables and charts."""

import argparse
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

import jax_topk
from benchmarks import case, report, sweep, timing
from benchmarks.tables import TABLES

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"


def _available() -> list[str]:
    platform = jax.default_backend()
    names = [name for name, table in TABLES.items() if table.platform == platform]
    if importlib.util.find_spec("cutlass") is None:
        names = [name for name in names if name != "cute"]
    return ["sweep", *names] if platform == "gpu" else names


def _measure(name: str) -> Any:
    if name == "sweep":
        measured = sweep.measure_all(sweep.shapes_up_to(sweep.MOST_ENTRIES))
        return [[shape, [round(time, 1) for time in times]] for shape, times in measured.items()]
    if name == "accelerated":
        jax_topk.accelerate()
    cases = TABLES[name].cases()
    return {
        key: {run: time and round(time, 1) for run, time in times.items()}
        for key, times in tqdm(case.measure(cases), name, len(cases), leave=False)
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = _available()
    parser.add_argument(
        "--only", nargs="*", choices=names, default=names, help="with none, nothing is timed again"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to update")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    for name in tqdm([name for name in names if name in options.only], "tables", leave=False):
        results[name] = {"machine": timing.machine(), "times": _measure(name)}
        # After each, so that an interrupted run keeps what it has.
        options.results.write_text(json.dumps(results, indent=1) + "\n")
    report.write(results, options.docs)
    print(f"The times are in {options.results}, and the tables and charts in {options.docs}.")


if __name__ == "__main__":
    main()
