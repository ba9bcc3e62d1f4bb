"""Asks NVIDIA's driver which of JAX's CUDA builds this machine can run.

It is also a script, for use before anything is installed, so it imports only the standard library.
"""

import ctypes
import glob
import sys
from typing import NamedTuple


class Driver(NamedTuple):
    """Both are None on a machine with no NVIDIA GPU."""

    extra: str | None = None
    problem: str | None = None


def unused(cause: str) -> str:
    return f"an NVIDIA GPU is here but goes unused: {cause}"


def _not_started(cause: str) -> Driver:
    # Images for containers often have the driver's library and no GPU.
    return Driver(problem=unused(cause)) if glob.glob("/dev/nvidia[0-9]*") else Driver()


def find() -> Driver:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return _not_started(f"its driver does not load ({error})")
    if status := cuda.cuInit(0):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return _not_started(f"its driver reports {name.value.decode() if name.value else status}")
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    if major < 12:
        return Driver(problem=unused(f"its driver runs CUDA {major}, and JAX needs 12 or later"))
    return Driver(extra=f"cuda{min(major, 13)}")


if __name__ == "__main__":
    driver = find()
    print(driver.extra or "")
    if driver.problem:
        print(f"Warning: {driver.problem}", file=sys.stderr)
