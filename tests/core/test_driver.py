"""Finding the GPU before JAX is installed, against a stand-in for NVIDIA's driver."""

import glob
import os
import subprocess
import sys

import pytest

from tests import ROOT

DRIVER = """
#include <cstdlib>
extern "C" {
int cuInit(unsigned) { return std::atoi(std::getenv("STATUS")); }
int cuDriverGetVersion(int* version) { return *version = std::atoi(std::getenv("VERSION")), 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_MADE_UP", 0; }
}
"""
UNUSED = "Warning: an NVIDIA GPU is here but goes unused: "

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA only on Linux")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)

    def run(*command, version, status=0):
        ours = {"LD_LIBRARY_PATH": str(folder), "VERSION": str(version), "STATUS": str(status)}
        of_outer_make = "MAKEFLAGS", "CUDAARCHS", "JAX"
        inherited = {k: v for k, v in os.environ.items() if k not in of_outer_make}
        env = inherited | ours | {"JAX_PLATFORMS": "cpu"}
        return subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, check=True
        )

    return run


def plan_of(run, folder, **driver):
    return run("make", "--dry-run", "demo", f"PYTHON={sys.executable}", f"VENV={folder}", **driver)


@pytest.mark.parametrize(
    ("version", "extra"),
    [(12000, "cuda12"), (12090, "cuda12"), (13030, "cuda13"), (14000, "cuda13")],
)
def test_the_demo_builds_for_the_gpu_at_hand(run, tmp_path, version, extra):
    plan = plan_of(run, tmp_path, version=version)
    assert f"'jax[{extra}]'" in plan.stdout
    assert f" benchmarks {extra} |" in plan.stdout
    assert "CUDAARCHS=native" in plan.stdout
    assert UNUSED not in plan.stderr


def test_without_a_gpu_the_demo_builds_nothing_for_one(run, tmp_path):
    plan = plan_of(run, tmp_path, version=13000, status=100)
    assert "'jax[]'" in plan.stdout
    assert " benchmarks  |" in plan.stdout
    assert "-DJAX_TOPK_CUDA=OFF" in plan.stdout
    assert (UNUSED in plan.stderr) == bool(glob.glob("/dev/nvidia[0-9]*"))


def test_a_driver_that_is_too_old_is_named(run, tmp_path):
    plan = plan_of(run, tmp_path, version=11080)
    assert "'jax[]'" in plan.stdout
    assert f"{UNUSED}its driver runs CUDA 11" in plan.stderr


def test_a_driver_that_fails_is_named(run):
    script = "jax_topk/_core/driver.py"
    with_a_gpu = f"import glob; glob.glob = lambda _: ['a GPU']; exec(open('{script}').read())"
    result = run(sys.executable, "-c", with_a_gpu, version=13000, status=803)
    assert result.stdout == "\n"
    assert f"{UNUSED}its driver reports CUDA_ERROR_MADE_UP" in result.stderr


def test_the_self_check_names_a_gpu_that_jax_does_not_see(run):
    report = run(sys.executable, "-m", "jax_topk", version=13030).stdout
    assert f"{UNUSED}JAX does not see it; install jax-topk's cuda13 extra" in report


@pytest.mark.gpu
def test_the_real_driver():
    command = [sys.executable, "-I", ROOT / "jax_topk/_core/driver.py"]
    assert subprocess.check_output(command, text=True) in ("cuda12\n", "cuda13\n")
