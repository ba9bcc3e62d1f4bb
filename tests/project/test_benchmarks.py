import re

import jax
import numpy as np
import pytest

import jax_topk
from benchmarks import cliffs, operations, random_calls, sweep
from benchmarks import top_k as benchmark
from benchmarks.workloads import Workload


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i8"])
def test_the_benchmark_on_a_users_scores(tmp_path, capsys, dtype):
    np.save(tmp_path / "scores.npy", np.arange(600).reshape(2, 3, 100).astype(dtype, order="F"))
    assert benchmark.main(["--scores", str(tmp_path / "scores.npy"), "-k", "7"]) == 0
    assert re.search(r"scores.npy +6 x 100, 7.*x  same", capsys.readouterr().out)


def test_the_benchmark_draws_a_chart(tmp_path):
    assert benchmark.main(["--shape", "9", "99", "5", "--chart", str(tmp_path / "chart.png")]) == 0
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_reports_a_wrong_answer(monkeypatch, capsys):
    exact = jax_topk.top_k

    def backwards(x, k, implementation=None, **options):
        return exact(x, k, mode="largest" if implementation else "smallest", **options)

    monkeypatch.setattr(jax_topk, "top_k", backwards)
    assert benchmark.main(["--shape", "9", "99", "5"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (np.ones(3), "-k 50 does not suit"), (np.array(["a"]), "real numbers")],
)
def test_the_benchmark_explains_a_bad_file(tmp_path, capsys, content, message):
    if content is not None:
        np.save(tmp_path / "scores.npy", content)
    with pytest.raises(SystemExit):
        benchmark.main(["--scores", str(tmp_path / "scores.npy")])
    assert message in capsys.readouterr().err


def test_the_sweep_draws_and_finds_cliffs(tmp_path, capsys):
    sweep.main(["--most-entries", "8", "--output", str(tmp_path / "sweep.png")])
    assert "among 6 shapes" in capsys.readouterr().out
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    shape = Workload(1, 8, 1)
    assert not sweep.cliffs({shape: sweep.Times(1, 10, 10.4, 3, 10, 2.1)})
    assert len(sweep.cliffs({shape: sweep.Times(1, 10, 10.6, 3, 10, 1.9)})) == 2


@pytest.mark.parametrize(("ours", "status"), [(1590, 0), (1610, 1)])
def test_a_random_call_that_is_slower_is_a_cliff(monkeypatch, capsys, ours, status):
    monkeypatch.setattr(cliffs.timing, "measure", lambda calls: [ours, 1000] * (len(calls) // 2))
    monkeypatch.setattr(cliffs, "ON_A_GPU", cliffs.ON_A_CPU)
    assert cliffs.main(["--only", "top_k", "--calls", "2", "--most-entries", "99"]) == status
    assert f"{2 * status} cliffs among 2 calls" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", random_calls.OPERATIONS)
def test_a_random_call_and_its_plain_twin_do_one_job(name):
    _, calls = cliffs.prepare(name, number=0, seed=0, most_entries=2**12)
    with jax.enable_x64():
        ours, plain = (jax.tree.leaves(call()) for call in calls)
    assert [x.shape for x in ours] == [x.shape for x in plain]


@pytest.mark.slow
def test_the_benchmarks_run_their_named_cases(capsys):
    assert benchmark.main(["deepseek-v3-router-decode", "--data", "mostly-masked"]) == 0
    operations.main(
        ["combine-decode", "route-deepseek-v3-decode", "dispatch-decode", "sample-1-top-k"]
    )
    assert re.search(
        r"router-decode .*x  same.*combine-decode +\d", capsys.readouterr().out, re.DOTALL
    )
