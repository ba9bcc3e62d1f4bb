"""Makes the tables and charts of the docs from the results file."""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks import chart, sweep
from benchmarks.tables import TABLES, plain_at_its_best
from benchmarks.workloads import Workload

# By table: its "machine", and the "times" of each case's runs.
Results = dict[str, dict[str, Any]]

PEERS = Path(__file__).with_name("peers.json")
CHARTS = {"jobs": "jobs.png", "top_k": "speed.png", "sweep": "sweep.png"}


def table(name: str, measured: dict[str, Any]) -> str:
    cases, columns = TABLES[name].cases(), TABLES[name].columns
    peers = json.loads(PEERS.read_text(encoding="utf-8")).get(name, {})
    headers = [measured["machine"], *columns, *peers]
    rows = [
        [
            case.label,
            *(column(measured["times"][key]) for column in columns.values()),
            *(str(times[key]) for times in peers.values()),
        ]
        for key, case in cases.items()
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headers, ["---"] * len(headers), *rows))


def with_tables(page: str, results: Results) -> str:
    """Each stands between `<!-- name -->` and `<!-- end -->`. One with no results is kept."""

    def replace(found: re.Match[str]) -> str:
        name = found[1]
        return f"<!-- {name} -->\n{table(name, results[name])}\n" if name in results else found[0]

    return re.sub(r"<!-- (?!end)(\S+) -->\n.*?(?=<!-- end -->)", replace, page, flags=re.DOTALL)


def draw(name: str, measured: dict[str, Any], path: Path) -> None:
    """The image carries its data, which tells whether it is out of date."""
    machine, times = measured["machine"], measured["times"]
    if name == "sweep":
        shapes = {Workload(*shape): sweep.Times(*own) for shape, own in times}
        page = sweep.heat_maps(shapes, machine)
    else:
        rows = {
            case.label: chart.Times(
                times[key]["floor"] if name == "top_k" else None,
                plain_at_its_best(times[key]),
                times[key]["ours"],
            )
            for key, case in TABLES[name].cases().items()
        }
        page = chart.beside_plain(rows, machine, "lax.top_k" if name == "top_k" else "plain JAX")
    page.savefig(path, metadata={"Source": json.dumps(measured)})


def write(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    for name in CHARTS.keys() & results.keys():
        draw(name, results[name], docs / CHARTS[name])
