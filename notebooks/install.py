"""A notebook's first cell: installs this checkout and the named modules, where they are missing."""

import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# The environment lasts as long as the kernel, so running the cell again does not hide the need.
REPLACED = "JAX_TOPK_REPLACED_MODULES"


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin)  # A folder that only has the same name has no origin.


def versions() -> dict[str, str]:
    names = {package.name for package in importlib.metadata.distributions()}
    return {name: importlib.metadata.version(name) for name in names if name}


def our_requirements() -> list[str]:
    extra, problem = runpy.run_path(str(CHECKOUT / "jax_topk/_core/driver.py"))["find"]()
    if problem:
        print(f"Warning: {problem}")
    if not extra:
        return [f"jax-topk @ {CHECKOUT.as_uri()}"]
    if is_installed("jax_cuda12_plugin"):  # Two plugins cannot share a process.
        extra = "cuda12"
    # The newer jax-triton would replace the Triton that torch 2.11 needs.
    kept = ["triton==3.6.*"] if versions().get("triton", "").startswith("3.6.") else []
    return [f"jax-topk[{extra}] @ {CHECKOUT.as_uri()}", *kept]


def pip_install(requirements: list[str]) -> bool:
    """Builds only what this machine can run, and shows pip's output as it comes."""
    has_gpu = any("[cuda" in requirement for requirement in requirements)
    build = {"CUDAARCHS": "native"} if has_gpu else {"CMAKE_ARGS": "-DJAX_TOPK_CUDA=OFF"}
    with subprocess.Popen(
        [sys.executable, "-m", "pip", "install", *requirements],
        env=build | dict(os.environ),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as pip:
        for line in pip.stdout or ():
            print(line, end="")
    importlib.invalidate_caches()
    return pip.returncode == 0


def loaded_packages() -> set[str]:
    providers = importlib.metadata.packages_distributions()
    return {name for module in list(sys.modules) for name in providers.get(module, ())}


def install(modules: str) -> None:
    """Call it directly. Under `%run`, its errors would not stop the cells that follow."""
    missing = [module for module in modules.split() if not is_installed(module)]
    if not is_installed("jax_topk"):
        missing += our_requirements()
        print("Compiling jax_topk. The GPU kernels need nvcc, and take a few minutes.")
    if missing:
        before, loaded = versions(), loaded_packages()
        succeeded = pip_install(missing)
        after = versions()
        if replaced := sorted(name for name in loaded if before.get(name) != after.get(name)):
            os.environ[REPLACED] = ", ".join(replaced)
        if not succeeded:
            raise RuntimeError("pip failed. Its output is above.")
    if REPLACED in os.environ:
        raise RuntimeError(
            f"pip has replaced {os.environ[REPLACED]}, which this kernel had loaded. Restart the "
            "kernel (in Colab: Runtime, Restart session), then run the notebook again."
        )
    sys.path.insert(0, str(CHECKOUT / "notebooks"))  # For the modules that they share.
    # Several open notebooks can then share a GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
