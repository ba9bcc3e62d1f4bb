"""Lowers a primitive through a JAX function that is told its platform."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir


def lower_by_platform(primitive: Primitive, function: Callable[..., Any]) -> None:
    """`function` gets `platform="cpu"`, `"cuda"`, or None for any other."""
    for platform in (None, "cpu", "cuda"):
        rule = mlir.lower_fun(functools.partial(function, platform=platform), multiple_results=True)
        mlir.register_lowering(primitive, rule, platform=platform)
