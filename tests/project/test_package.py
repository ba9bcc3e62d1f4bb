"""The package as installed: importing it, its self-check, and its examples."""

import doctest
import inspect
import os
import re
import subprocess
import sys
import tomllib

import jax
import jax.numpy as jnp
import pytest

import jax_topk
from tests import ROOT


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    ended = subprocess.run(
        command,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, **environment},
    )
    print(ended.stdout, ended.stderr)  # pytest shows them if the test fails.
    ended.check_returncode()
    return ended


def test_importing_starts_no_backend():
    python("-c", "import jax_topk", JAX_PLATFORMS="no-such-platform")
    with pytest.raises(subprocess.CalledProcessError):
        python("-c", "import jax; jax.devices()", JAX_PLATFORMS="no-such-platform")


def test_the_version_is_the_projects_and_the_changelogs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert jax_topk.__version__ == project["version"] == newest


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
    if name not in ("mx", "accelerate")  # That one's example needs a process of its own.
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, **vars(jax_topk)}
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


ALL_PAGES = sorted(
    path for where in ("", "docs/**/", "notebooks/") for path in ROOT.glob(f"{where}*.md")
)
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_in_the_manual(name):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"`+([^`]+)`+", manual))
    assert {name, *inspect.signature(PUBLIC[name]).parameters} <= set(re.findall(r"\w+", code))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_in_the_docs(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import triton" in code:
        pytest.importorskip("triton")
    (tmp_path / "examples.py").write_text(code)  # Triton reads a kernel's source from its file.
    python(
        *("-W", "error", str(tmp_path / "examples.py")),
        JAX_NUM_CPU_DEVICES="8",
        JAX_NUMPY_RANK_PROMOTION="raise",
        PYTHONPATH=os.pathsep.join(sys.path),
    )


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_in_the_docs(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
