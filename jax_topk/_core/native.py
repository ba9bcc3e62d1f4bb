"""Loads the compiled modules and registers their handlers. Neither starts a backend."""

import dataclasses
import importlib

import jax

_REINSTALL = "reinstall jax-topk with `pip install --force-reinstall --no-cache-dir --no-deps`"
_FIXES = {
    "cpu": f"{_REINSTALL}, and import it from outside its source folder",
    "cuda": f"put nvcc from CUDA 12 or later on PATH and {_REINSTALL}",
}


@dataclasses.dataclass(frozen=True)
class Library:
    """One platform's kernels: how they were built or, if they are missing, why and what to do."""

    description: str | None = None
    problem: str | None = None


def _load(platform: str, xla_platform: str) -> Library:
    try:
        module = importlib.import_module(f"jax_topk._core._{platform}")
    except ImportError as error:
        cause = "not built" if isinstance(error, ModuleNotFoundError) else f"unusable ({error})"
        return Library(problem=f"the {platform.upper()} kernels are {cause}; {_FIXES[platform]}")
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=xla_platform)
    return Library(description=module.description)


LIBRARIES = {"cpu": _load("cpu", "cpu"), "cuda": _load("cuda", "CUDA")}
