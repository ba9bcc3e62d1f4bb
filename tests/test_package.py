"""The package as installed: importing it, its commands, and its examples."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soak

import jax_topk
from benchmarks import operations, sweep
from benchmarks import top_k as benchmark
from benchmarks.workloads import Workload

ROOT = Path(__file__).parents[1]


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env={**os.environ, **environment}
    )


def test_importing_starts_no_backend():
    python("-c", "import jax_topk", JAX_PLATFORMS="no-such-platform")
    with pytest.raises(subprocess.CalledProcessError):
        python("-c", "import jax; jax.devices()", JAX_PLATFORMS="no-such-platform")


def test_the_self_check():
    report = python("-m", "jax_topk").stdout
    assert "cuda kernels: " in report
    assert "(cpu): self-check passed" in report


WITHOUT_CUDA = """
import sys, warnings
sys.modules["jax_topk._core._cuda"] = None
import jax, numpy, jax_topk
warnings.simplefilter("always")
def lower(k, **options):
    select = jax.jit(lambda x: jax_topk.top_k(x, k, **options))
    return select.trace(numpy.ones(9)).lower(lowering_platforms=("cuda",)).as_text()
assert "sort" in lower(2) and "sort" in lower(3)
try:
    lower(2, implementation="sampled")
except ValueError as error:
    print(error)
"""


def test_missing_cuda_kernels_warn_once_and_name_the_fix():
    result = python("-c", WITHOUT_CUDA)
    assert result.stderr.count("the CUDA kernels are not built; put nvcc") == 1
    assert "implementation='sampled' cannot run: the CUDA kernels are not built" in result.stdout


PUBLIC = {
    name: getattr(module, name)
    for module in (jax_topk, jax_topk.mx)
    for name in module.__all__
    if name != "mx"
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, **vars(jax_topk)}
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_examples_in_the_docs(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i8"])
def test_the_benchmark_on_a_users_scores(tmp_path, capsys, dtype):
    np.save(tmp_path / "scores.npy", np.arange(600).reshape(2, 3, 100).astype(dtype, order="F"))
    assert benchmark.main(["--scores", str(tmp_path / "scores.npy"), "-k", "7"]) == 0
    assert re.search(r"scores.npy +6 x 100, 7.*x  same", capsys.readouterr().out)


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


def test_the_benchmarks_run_their_named_cases(capsys):
    assert benchmark.main(["deepseek-v3-router-decode", "--data", "mostly-masked"]) == 0
    operations.main(["combine-decode"])
    assert re.search(
        r"router-decode .*x  same.*combine-decode +\d", capsys.readouterr().out, re.DOTALL
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its memory from /proc")
def test_a_short_soak():
    arguments = "--cases", "20", "--threads", "2", "--repeats", "2"
    report = python(ROOT / "tests" / "soak.py", *arguments, JAX_PLATFORMS="cpu").stdout
    assert "20 cases from 2 threads are right" in report


def test_the_soak_notices_a_wrong_answer(monkeypatch):
    exact = jax_topk.top_k
    monkeypatch.setattr(
        jax_topk, "top_k", lambda operand, **options: exact(operand[::-1, ::-1], **options)
    )
    with pytest.raises(AssertionError, match="seed 1 gives a wrong answer"):
        soak.main(["--cases", "1", "--first-seed", "1"])
