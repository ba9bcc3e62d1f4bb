"""Functions that run inside a kernel: reduce_grouped's, or a grouped product's."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core.arguments import static_int

# A tile's width is a power of two, and must hold 32 output columns.
_KERNEL_REDUCTIONS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Your own activation or epilogue, over the last axis of a 2-D float32 block.

    An output column may depend only on its own `reduction` adjacent input columns.

    >>> leaky = Fused(lambda block, slope: jnp.maximum(block, slope * block), args=(0.5,))
    >>> reduce_grouped(jnp.array([[-2.0, 3.0]]), activation=leaky)
    Array([[-1.,  3.]], dtype=float32)

    Args:
        reference: `reference(block, *args)` in `jax.numpy`. Gradients come from it. It may not
            close over a traced value.
        kernel: The same function under `@triton.jit`. Without one, it runs in XLA.
        args: Python scalars, fixed when the kernel is compiled.
        reduction: How many input columns make one output column.
    """

    reference: Callable[..., jax.Array]
    kernel: Any = None
    args: tuple[Any, ...] = ()
    reduction: int = 1

    def __post_init__(self) -> None:
        if not callable(self.reference):
            raise TypeError(f"reference must be a function, got {self.reference!r}")
        if self.kernel is not None and not hasattr(self.kernel, "arg_names"):
            raise TypeError(f"kernel must be a @triton.jit function or None, got {self.kernel!r}")
        is_listed = isinstance(self.args, tuple | list)
        if not is_listed or not all(isinstance(arg, numbers.Real | np.bool_) for arg in self.args):
            raise TypeError(f"args must be a tuple of Python scalars, got {self.args!r}")
        if static_int("reduction", self.reduction) < 1:
            raise ValueError(f"reduction must be at least 1, got {self.reduction}")
        args = tuple(arg.item() if isinstance(arg, np.generic) else arg for arg in self.args)
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "reduction", int(self.reduction))


def apply(fused: Fused | None, block: jax.Array) -> jax.Array:
    return block if fused is None else fused.reference(block, *fused.args).astype(jnp.float32)


@functools.lru_cache(maxsize=256)
def _shape_made(name: str, fused: Fused, n: int) -> Any:
    trace = jax.make_jaxpr(lambda x: fused.reference(x, *fused.args), return_shape=True)
    program, made = trace(jax.ShapeDtypeStruct((2, n), jnp.float32))
    if any(isinstance(constant, jax.core.Tracer) for constant in program.consts):
        raise TypeError(
            f"{name}'s reference uses a traced value, but is compiled apart from the caller; make "
            "that value a Python scalar in args, or apply it outside the call"
        )
    return getattr(made, "shape", None)


def checked_width(name: str, fused: Any, n: int, owner: str) -> int:
    """How many columns the argument `name` makes of the `n` that `owner` has."""
    if fused is None:
        return n
    if not isinstance(fused, Fused):
        raise TypeError(f"{name} must be a Fused, got {fused!r}")
    if n % fused.reduction:
        raise ValueError(
            f"{name}'s reduction={fused.reduction} does not divide the {n} columns of {owner}"
        )
    if (made := _shape_made(name, fused, n)) != (2, n // fused.reduction):
        raise ValueError(
            f"{name} has reduction={fused.reduction}, but its reference turns a block of "
            f"{(2, n)} into {made}"
        )
    return n // fused.reduction


def _swiglu(block: jax.Array, alpha: float, limit: float, bias: float) -> jax.Array:
    gate, linear = block[..., 0::2], block[..., 1::2]
    # Unlike jnp.minimum, this passes the whole gradient at the limit itself.
    gate = jnp.where(gate > limit, limit, gate)
    linear = jnp.where(linear > limit, limit, jnp.where(linear < -limit, -limit, linear))
    return gate * jax.nn.sigmoid(alpha * gate) * (linear + bias)


def is_swiglu(fused: Fused | None) -> bool:
    """Its kernel and its derivative are built in, and are imported only where Triton runs."""
    return fused is not None and fused.reference is _swiglu


def why_no_kernel(name: str, fused: Fused | None) -> str | None:
    if fused is None:
        return None
    if fused.kernel is None and not is_swiglu(fused):
        return f"{name} has no kernel"
    if fused.reduction not in _KERNEL_REDUCTIONS:
        return f"reduction must be a power of two up to 128, got {fused.reduction}"
    return None


def swiglu_interleaved(alpha: float = 1.0, limit: float | None = None, bias: float = 0.0) -> Fused:
    """`g * sigmoid(alpha * g) * (u + bias)`, of even columns g and odd columns u.

    With a limit, g is capped at `limit` and u is clamped to `[-limit, limit]`. gpt-oss is
    `swiglu_interleaved(1.702, 7.0, 1.0)`.

    >>> reduce_grouped(jnp.array([[2.0, 9.0]]), activation=swiglu_interleaved(0.0, limit=4.0))
    Array([[4.]], dtype=float32)
    """
    settings: dict[str, Any] = {
        "alpha": alpha,
        "limit": math.inf if limit is None else limit,
        "bias": bias,
    }
    for name, value in settings.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a Python number, got {value!r}")
    if not settings["limit"] >= 0:
        raise ValueError(f"limit must be 0 or more, got {limit}")
    return Fused(_swiglu, args=tuple(map(float, settings.values())), reduction=2)
