"""Chooses between a kernel and the XLA reference, while lowering for one platform."""

import functools
import warnings
from typing import Any

from jax_topk._core.bits import bit_width
from jax_topk._core.native import LIBRARIES

CUDA_IMPLEMENTATIONS = (None, "xla", "cuda")


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"jax_topk is using plain XLA, which is slower: {problem}", stacklevel=2)


def why_not_here(needed: str, platform: str | None) -> str | None:
    if platform == needed:
        return None
    return f"it is for the {needed} platform, and this call is for {platform or 'another'}"


def why_too_wide(dtype: Any) -> str | None:
    return f"no kernel takes {dtype}" if bit_width(dtype) > 32 else None


def use_cuda(implementation: str | None, platform: str | None, unsuitable: str | None) -> bool:
    unsuitable = why_not_here("cuda", platform) or unsuitable
    return use_kernel(implementation, unsuitable=unsuitable, missing=LIBRARIES["cuda"].problem)


def use_kernel(
    implementation: str | None, *, unsuitable: str | None = None, missing: str | None = None
) -> bool:
    """Whether to run the kernel. One that was asked for by name either runs or raises.

    `unsuitable` says why no kernel fits the call, and `missing` what has to be installed.
    """
    if implementation == "xla":
        return False
    if implementation is not None and (reason := unsuitable or missing):
        raise ValueError(f"implementation={implementation!r} cannot run: {reason}")
    if missing and not unsuitable:
        _warn_once(missing)
    return not (unsuitable or missing)


def inner_implementation(implementation: str | None) -> str | None:
    """For an operation that another is built on: only "xla" asks for XLA throughout."""
    return "xla" if implementation == "xla" else None
