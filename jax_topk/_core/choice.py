"""Chooses between an operation's kernels and its XLA reference, for one platform."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jax_topk._core.bits import bit_width
from jax_topk._core.native import LIBRARIES

CUDA_IMPLEMENTATIONS = (None, "xla", "cuda")


class Kernel(NamedTuple):
    """`run` and the questions about a call all take its operands and its options."""

    name: str | None  # For `implementation=`. Only the default reaches one that has none.
    platform: str
    why_missing: Callable[[], str | None]  # What has to be installed.
    run: Callable[[Any, Any], Any]
    why_unsuitable: Callable[[Any, Any], str | None] = lambda *_: None
    is_default: Callable[[Any, Any], bool] = lambda *_: True  # False where it would be slower.
    takes_empty: bool = True  # Or else XLA stands in, which is no loss.
    is_exported: bool = True  # False where users' programs are saved without `export_checks()`.


def native_kernel(name: str | None, *how: Any, platform: str = "cuda", **more: Any) -> Kernel:
    """One from the compiled modules. The other arguments are Kernel's, from `run` on."""
    return Kernel(name, platform, lambda: LIBRARIES[platform].problem, *how, **more)


def why_too_wide(operands: Sequence[Any], _: Any) -> str | None:
    """Of the first operand."""
    return f"no kernel takes {operands[0].dtype}" if bit_width(operands[0].dtype) > 32 else None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"jax_topk is using plain XLA, which is slower: {problem}", stacklevel=2)


def _why_not_here(kernel: Kernel, platform: str | None) -> str | None:
    if kernel.platform == platform:
        return None
    return f"it is for the {kernel.platform} platform, and this call is for {platform or 'another'}"


def choose_kernel(
    kernels: Sequence[Kernel], operands: Any, options: Any, platform: str | None
) -> Kernel | None:
    """None stands for XLA. A kernel that was asked for by name either runs or raises."""
    asked, problem = options.implementation, None
    for kernel in (kernel for kernel in kernels if asked in (None, kernel.name)):
        unsuitable = _why_not_here(kernel, platform) or kernel.why_unsuitable(operands, options)
        if not asked and (unsuitable or not kernel.is_default(operands, options)):
            continue
        if not (problem := unsuitable or kernel.why_missing()):
            is_empty = any(x.size == 0 for x in jax.tree.leaves(operands))
            return kernel if kernel.takes_empty or not is_empty else None
        if asked:
            raise ValueError(f"implementation={asked!r} cannot run: {problem}")
    if problem:
        _warn_once(problem)
    return None


def inner_implementation(implementation: str | None) -> str | None:
    """For an operation that another is built on: only "xla" asks for XLA throughout."""
    return "xla" if implementation == "xla" else None
