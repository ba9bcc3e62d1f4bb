"""Loads the compiled modules and registers their handlers. Neither starts a backend."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import jax

# Without these options, pip would keep what is installed or reuse the wheel it built last time.
_REBUILD = (
    "run `pip install --force-reinstall --no-cache-dir --no-deps SOURCE`, "
    "where SOURCE is jax-topk's folder, sdist or git URL"
)


@dataclasses.dataclass(frozen=True)
class Library:
    """One platform's kernels: how they were built or, if they are missing, why and what to do."""

    description: str | None = None
    problem: str | None = None


def _fix(platform: str) -> str:
    # Every build has the CPU module, so without it these are bare sources.
    if importlib.util.find_spec("jax_topk._core._cpu") is None:
        return (
            f"jax_topk was imported from its sources in {Path(__file__).parents[2]}, so start "
            "Python in another folder, or run `pip install --editable .` in that one"
        )
    if platform == "cuda":
        return f"put nvcc from CUDA 12 or later on PATH and {_REBUILD}"
    return _REBUILD


def _ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _load(platform: str, xla_platform: str) -> Library:
    try:
        module = importlib.import_module(f"jax_topk._core._{platform}")
    except ImportError as error:
        cause = "not built" if isinstance(error, ModuleNotFoundError) else f"unusable ({error})"
        return Library(problem=f"the {platform.upper()} kernels are {cause}; {_fix(platform)}")
    # Registering such a handler would keep JAX's whole backend from starting.
    if module.ffi_version > _ffi_version():
        cause = f"were built for a later jax than {jax.__version__}"
        return Library(
            problem=f"the {platform.upper()} kernels {cause}; upgrade jax, or {_REBUILD}"
        )
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=xla_platform)
    return Library(description=module.description)


LIBRARIES = {"cpu": _load("cpu", "cpu"), "cuda": _load("cuda", "CUDA")}
