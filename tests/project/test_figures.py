"""The docs' tables and charts, and the command that makes them."""

import json
import re
import shutil

import jax
import numpy as np
import PIL.Image
import pytest

from benchmarks import __main__ as command
from benchmarks import case, report, sweep, tables
from benchmarks.cases import experts, reductions, routing, sampling, searches
from tests import ROOT

RESULTS = json.loads(command.RESULTS.read_bytes())
PAGE = (ROOT / "docs/performance.md").read_text(encoding="utf-8")


def assert_made_from(results, docs):
    page = (docs / "performance.md").read_text(encoding="utf-8")
    for name in results.keys() & tables.TABLES.keys():
        assert f"<!-- {name} -->\n{report.table(name, results[name])}\n<!-- end -->" in page
    for name in results.keys() & report.CHARTS.keys():
        with PIL.Image.open(docs / report.CHARTS[name]) as image:
            assert json.loads(image.info["Source"]) == results[name]


def test_the_docs_agree_with_the_results_file():
    assert RESULTS
    assert_made_from(RESULTS, ROOT / "docs")


def test_every_table_has_one_place():
    assert sorted(re.findall(r"<!-- (?!end)(\S+) -->", PAGE)) == sorted(tables.TABLES)


def made_up_results():
    def times(each):
        return {"floor": 1.0} | dict.fromkeys(each.runs, 5.0) | {"plain": None}

    by_table = {
        name: {key: times(each) for key, each in table.cases().items()}
        for name, table in tables.TABLES.items()
    }
    by_table["sweep"] = [[list(shape), [1, 9, 2, 2, 2, 2]] for shape in sweep.shapes_up_to(800)]
    return {name: {"machine": "a card", "times": times} for name, times in by_table.items()}


@pytest.mark.slow
def test_the_command_times_one_table_and_rewrites_them_all(tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    file, before = tmp_path / "results.json", made_up_results()
    file.write_text(json.dumps(before))
    small = {"only": routing.grouped_router(8)}
    table = tables.TABLES["routing"]._replace(cases=small.copy, platform=jax.default_backend())
    monkeypatch.setitem(tables.TABLES, "routing", table)
    command.main(["--only", "routing", "--results", str(file), "--docs", str(tmp_path)])
    after = json.loads(file.read_bytes())
    assert_made_from(after, tmp_path)
    assert min(after["routing"]["times"]["only"][run] for run in ("floor", "plain", "ours")) > 0
    assert after | {"routing": None} == before | {"routing": None}
    for name in ("jobs", "sweep"):  # A stale table, and a stale chart.
        with pytest.raises(AssertionError):
            assert_made_from({name: after[name] | {"machine": "another"}}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in tables.TABLES if name != "cute"])
def test_the_runs_of_a_case_give_results_of_one_size(name):
    for each in tables.TABLES[name].cases().values():
        with jax.enable_x64(each.uses_x64):
            results = [
                jax.eval_shape(run.function, *jax.eval_shape(run.arguments))
                for column, run in each.runs.items()
                if column != "products"
            ]
        assert len({sum(x.size for x in jax.tree.leaves(y)) for y in results}) == 1, each.label


SMALL = {
    "experts": experts.training_step(experts.Shape(16, 4, 2, 32, 16)),
    "decode": sampling.decode_step(3, 999),
    "autoencoder": searches.autoencoder_step(8, 99, 16, 4),
    "neighbours": searches.neighbours(5, 999, 16, 7),
    "indexer": searches.indexer(5, 99, 7, caches=2, is_causal=True),
    "router": routing.grouped_router(9),
    "reduction": reductions.backward(4, 3, 64, rows=9, skew=4),
    "mxfp4": reductions.combine(4, 3, 64, "MXFP4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_plain_jax_does_the_same_job(name):
    runs = SMALL[name].runs
    with jax.default_device(jax.devices("cpu")[0]):
        ours, plain = (jax.jit(runs[r].function)(*runs[r].arguments()) for r in ("ours", "plain"))
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        is_whole = got.dtype.kind == "i"
        got, want = (np.asarray(x, "f8").clip(-1e3) for x in (got, want))  # For a dropped token.
        assert np.linalg.norm(got - want) <= (0 if is_whole else 0.02) * np.linalg.norm(want)


def test_what_does_not_fit_has_no_time():
    def arguments():
        return (case.normal(3),)

    def too_large(x):
        return jax.lax.optimization_barrier(jax.numpy.arange(2**46, dtype="f4") * x[0])

    ((_, times),) = case.measure({"": case.beside_plain("", abs, too_large, arguments)})
    assert times["plain"] is None
    assert times["ours"] > 0
