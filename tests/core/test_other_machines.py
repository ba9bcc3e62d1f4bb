"""Other GPUs, tool chains and releases than this machine's."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jax_topk._core import native, triton, triton_call
from tests import ROOT
from tests.support.lowered import SHARED_KIB

# `make test` puts these beside the packages.
PJRT, OLDEST_PTXAS = Path(sys.prefix, "pjrt"), Path(sys.prefix, "oldest-ptxas/nvidia/cuda_nvcc/bin")

HAS_PJRT = PJRT.exists() or importlib.util.find_spec("jax_plugins")
MISSING = triton.why_missing() or native.LIBRARIES["cuda"].problem
needs_compilers = pytest.mark.skipif(
    bool(MISSING or not HAS_PJRT), reason=MISSING or "JAX's CUDA plugin is not installed"
)
needs_oldest_ptxas = pytest.mark.skipif(
    not OLDEST_PTXAS.exists(), reason="`make test` installs CUDA 12.0's ptxas"
)

IN_CUDA = {"top_k", "max_over_ranks", "top_k_mask", "merge", "filter", "draw", "route"}
IN_CUDA |= {"divide", "log_probs", "dispatch", "group_slots", "reduce_gradients"}
PRODUCTS = {"grouped_product", "grouped_outer"}
SEARCHES = {"score_keys", "score_heads", "score_members"}
IN_TRITON = {
    "reduce_grouped",
    "reduce_grouped_backward",
    "sum_chunks",
    "swiglu_backward",
    "convert",
}


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def compile_for(program, device, visible, *, first_on_path=None, site=None):
    paths = [site, PJRT, ROOT, os.environ.get("PYTHONPATH")]
    result = python(
        *map(str, ("-m", "tests.support.absent_gpu", program, device, *visible)),
        PATH=os.pathsep.join(map(str, filter(None, [first_on_path, os.environ["PATH"]]))),
        PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))),
        JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
        JAX_PLATFORMS="cpu",
    )
    return json.loads(result.stdout)


def tritons_toolkit():
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia"


def assert_all_in_kernels(report, device, *, is_hopper=False, has_products=True):
    assert report["warnings"] == []
    targets = IN_CUDA | (PRODUCTS | {"scores"} if is_hopper else set())
    assert set(report["cuda"]) == {f"jax_topk_{name}" for name in targets}
    names = IN_TRITON | (PRODUCTS | SEARCHES if has_products else set())
    names -= {"grouped_outer"} if is_hopper else set()
    assert {one["name"] for one in report["triton"]} == {f"jax_topk_{name}" for name in names}
    assert (
        0 < max(kernel["shared_bytes"] for kernel in report["triton"]) <= SHARED_KIB[device] << 10
    )


@pytest.mark.slow
@needs_compilers
@pytest.mark.parametrize("device", [75, 80, 89, 90, 100, 120], ids="sm_{}".format)
def test_every_operation_compiles_and_fits(device):
    report = compile_for("everything", device, [device])
    assert_all_in_kernels(report, device, is_hopper=device == 90, has_products=device >= 80)
    assert {kernel["target"].rstrip("a") for kernel in report["triton"]} == {f"sm_{device}"}


@pytest.mark.slow
@needs_compilers
@needs_oldest_ptxas
def test_a_program_made_with_no_gpu_suits_the_oldest_gpu_and_toolkit():
    report = compile_for("everything", 75, [], first_on_path=OLDEST_PTXAS)
    assert_all_in_kernels(report, 75, has_products=False)
    assert {(one["target"], one["ptx_version"]) for one in report["triton"]} == {("sm_75", "8.0")}


@pytest.mark.slow
@needs_compilers
def test_a_host_with_two_kinds_of_gpu_gets_what_both_run():
    report = compile_for("everything", 120, [90, 120])
    assert_all_in_kernels(report, 120)
    assert {kernel["target"] for kernel in report["triton"]} == {"sm_89"}


@pytest.fixture
def without_pips_ptxas():
    if any(ptxas for site in sys.path for ptxas in Path(site).glob("nvidia/*/bin/ptxas")):
        pytest.skip("pip has installed a ptxas, which would take the old one's place")


@pytest.mark.slow
@needs_compilers
@needs_oldest_ptxas
def test_the_oldest_toolkit_assembles_hoppers_kernels(without_pips_ptxas):
    report = compile_for("everything", 90, [90], first_on_path=OLDEST_PTXAS)
    assert_all_in_kernels(report, 90, is_hopper=True)
    assert {kernel["ptx_version"] for kernel in report["triton"]} == {"8.0"}


@needs_compilers
@needs_oldest_ptxas
def test_a_toolkit_older_than_the_gpu_warns_once(without_pips_ptxas, monkeypatch):
    # XLA's own kernels would be left to the driver, of which there is none.
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tritons_toolkit()}")
    report = compile_for("quantisation", 120, [120], first_on_path=OLDEST_PTXAS)
    (warning,) = report["warnings"]
    assert f"CUDA 12.8 or later, and {OLDEST_PTXAS}/ptxas is from 12.0; install" in warning
    assert report["triton"] == []


@needs_compilers
@needs_oldest_ptxas
def test_pips_ptxas_takes_an_old_ones_place(tmp_path):
    (tmp_path / "nvidia/cu13").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/bin").symlink_to(tritons_toolkit() / "bin")
    report = compile_for("quantisation", 120, [120], first_on_path=OLDEST_PTXAS, site=tmp_path)
    assert report["warnings"] == []
    assert [kernel["target"] for kernel in report["triton"]] == ["sm_120a"] * 2


QUANTISE_TWICE = """
import warnings, jax, numpy, jax_topk
warnings.simplefilter("always")
def lower(size, **options):
    quantise = jax.jit(lambda x: jax_topk.mx.quantize(x, **options))
    return quantise.trace(numpy.ones(size)).lower(lowering_platforms=("cuda",)).as_text()
assert "triton" not in lower(32) + lower(64)
try:
    lower(32, implementation="triton")
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("ours", "theirs"), [("0.5.0", "3.9"), ("0.4.1", "3.6"), ("0.3.1", "3.10")]
)
def test_an_unknown_pair_warns_once_and_is_never_imported(tmp_path, ours, theirs):
    (tmp_path / "triton.py").write_text(f"__version__ = '{theirs}.0'")
    (tmp_path / "jax_triton.py").write_text("raise TypeError")
    (tmp_path / "jax_triton-0.dist-info").mkdir()
    (tmp_path / "jax_triton-0.dist-info/METADATA").write_text(f"Name: jax-triton\nVersion: {ours}")
    result = python("-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{QUANTISE_TWICE}")
    message = f"jax-triton {ours} with triton {theirs} is not supported; install"
    assert result.stderr.count(message) == 1
    assert f"implementation='triton' cannot run: {message}" in result.stdout


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_extras_allow_the_known_releases_and_no_others(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {
        r.name: r.specifier for r in map(Requirement, project["optional-dependencies"][extra])
    }
    known = triton_call._TRITONS_FOR
    jax_tritons = ["0.3.0", "0.3.1", "0.4.0", "0.4.1", "0.4.2", "0.5.0"]
    assert list(allowed["jax-triton"].filter(jax_tritons)) == list(known)
    tritons = allowed["triton"].filter(f"3.{minor}" for minor in range(20))
    assert set(tritons) == set().union(*known.values())


def test_kernels_built_for_a_later_jax_are_not_registered(monkeypatch):
    built_on = importlib.import_module("jax_topk._core._cpu").ffi_version
    assert built_on <= native._ffi_version()
    monkeypatch.setattr(native, "_ffi_version", lambda: (built_on[0], built_on[1] - 1))
    monkeypatch.setattr(
        native.jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered")
    )
    assert re.search("built for a later jax .* upgrade jax", native._load("cpu", "cpu").problem)
