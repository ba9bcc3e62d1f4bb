"""Makes the PTX that Triton writes and the ptxas that jaxlib assembles it with agree.

Triton writes for the ptxas in its own wheel. jaxlib takes a system toolkit's if there is one,
however old, though XLA's own kernels get the one that pip installed with JAX.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from jax_topk._core import capability

Release = tuple[int, int]

# The CUDA release that first assembles each architecture's kernels. sm_89's convert to float8.
_FIRST_RELEASE: dict[int, Release] = {
    **dict.fromkeys((75, 80, 86, 87, 90), (12, 0)),
    89: (12, 1),
    **dict.fromkeys((100, 120), (12, 8)),
    **dict.fromkeys((103, 121), (12, 9)),
    110: (13, 0),
}
# An assembler before the first gives way to pip's. PTX after the second would gain nothing, and
# fewer machines could run a saved program.
_RECENT, _NEWEST_NEEDED = (12, 8), (12, 9)


def _release(ptxas: str) -> Release:
    banner = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", banner)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _first_in(folders: Iterable[str]) -> str | None:
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def _from_system() -> str | None:
    """In jaxlib's order."""
    roots = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]
    return _first_in([*os.get_exec_path(), *(f"{root}/bin" for root in roots if root)])


def _from_pip() -> str | None:
    return _first_in(
        f"{site}/nvidia/{name}/bin" for name in ("cu13", "cuda_nvcc") for site in sys.path
    )


@functools.cache  # The folder lasts as long as the object.
def _put_first_on_path(ptxas: str) -> tempfile.TemporaryDirectory[str]:
    # A link, since its own folder may also hold an nvcc, which would hide the user's.
    folder = tempfile.TemporaryDirectory(prefix="jax_topk_")
    Path(folder.name, "ptxas").symlink_to(os.path.abspath(ptxas))
    os.environ["PATH"] = os.pathsep.join([folder.name, *os.get_exec_path()])
    return folder


@functools.cache
def _assembler(wanted: Release) -> tuple[str | None, Release]:
    """The one that jaxlib will use, after a switch to pip's if that is nearer to `wanted`."""
    system, pip = _from_system(), _from_pip()
    used = system or pip
    release = _release(used) if used else (0, 0)
    if pip and release < wanted and (newer := _release(pip)) > release:
        _put_first_on_path(pip)
        return pip, newer
    return used, release


def _first_release() -> Release:
    gpus = {*capability.visible(), capability.compute_capability()}
    return max(_FIRST_RELEASE[gpu] for gpu in gpus)


def why_unassemblable() -> str | None:
    if unknown := capability.visible() - set(_FIRST_RELEASE):
        return f"the Triton kernels are not made for sm_{min(unknown)}"
    if not capability.visible():
        return None
    needed = _first_release()
    path, release = _assembler(max(needed, _RECENT))
    if release >= needed:
        return None
    found = f"{path} is from {'.'.join(map(str, release))}" if path else "there is none"
    return (
        f"this GPU's Triton kernels need ptxas from CUDA {'.'.join(map(str, needed))} or later, "
        f"and {found}; install jax-topk's cuda12 or cuda13 extra, or put a later one on PATH"
    )


def ptx_version() -> int:
    """As Triton numbers them. With no GPU here it is the oldest, which any machine assembles."""
    release = needed = _first_release()
    if capability.visible():
        release = min(_assembler(max(needed, _RECENT))[1], max(needed, _NEWEST_NEEDED))
    major, minor = release
    # CUDA 12.0 brought PTX 8.0 and 13.0 brought 9.0. Each minor release brought one more, but 12.6.
    return 10 * (major - 4) + minor - (major == 12 and minor >= 6)
