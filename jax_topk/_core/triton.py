"""Whether a Triton kernel can run, its tiles, and its launch."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_topk._core import assembler, capability
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.choice import Kernel
from jax_topk._core.primitive import Rule, has_fixed_shapes
from jax_topk._core.triton_call import Launch, triton_call_p, why_unusable

IMPLEMENTATIONS = (None, "xla", "triton")

_UNUSED = jax.ShapeDtypeStruct((1,), "int32")


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


def widths_up_to(width: int) -> list[int]:
    """The powers of two from a warp's width, which is an MX block's too."""
    return [32 << doublings for doublings in range((width // 32).bit_length())]


def fit_tile(rows: int, columns: int, *, entries: int, warps: int, widths: Sequence[int]) -> Tile:
    """About `entries` entries, as wide as `widths` allow while wasting under an eighth."""
    fitting = [width for width in widths if -columns % width <= columns / 8]
    width = max(fitting, default=min(widths))
    height = min(max(1, entries // width), ceil_power_of_two(rows))
    return Tile(height, width, max(1, min(8, warps * height * width // entries)))


def why_missing() -> str | None:
    return why_unusable() or assembler.why_unassemblable()


def triton_kernel(run: Rule, why_unsuitable: Rule = lambda *_: None, **more: Any) -> Kernel:
    """`run` imports the kernel itself, since Triton may not be installed."""

    def why_not(operands: Any, options: Any) -> str | None:
        if has_fixed_shapes(operands):
            return why_unsuitable(operands, options)
        return "Triton compiles for fixed shapes, and these are symbolic"

    return Kernel("triton", "cuda", why_missing, run, why_not, takes_empty=False, **more)


def has_float8_instructions() -> bool:
    return capability.compute_capability() >= 89


def _as_constants(value: Any) -> Any:
    """Triton passes a dataclass's field on to another function only if it is wrapped itself."""
    language = importlib.import_module("triton.language")
    if isinstance(value, tuple):
        return language.tuple([language.constexpr(item) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.replace(value, **{k: _as_constants(v) for k, v in vars(value).items()})
    return language.constexpr(value)


def launch(
    kernel: Any,
    inputs: Sequence[jax.Array | None],
    outputs: Sequence[jax.ShapeDtypeStruct | None],
    *,
    programs: int,
    warps: int,
    spec: Any,
    stages: int = 1,
    registers: int | None = None,
    zeroed: Sequence[int] = (),
    in_place: int = 0,
    min_capability: int = capability.OLDEST,
) -> list[Any]:
    """Runs `kernel(*inputs, *outputs, spec)`. It must not touch the pointer given for a None.

    `stages` is how many steps of a loop round a product are loaded at once. `registers` is what a
    thread may use: left alone, ptxas saves them by starting each load late. `zeroed` lists outputs
    to clear first. The last `in_place` inputs become the first outputs, and the kernel must reach
    them as those.
    """
    stand_in = next(array for array in inputs if array is not None)
    operands = [stand_in if array is None else array for array in inputs]
    call = Launch(
        kernel,
        outputs=tuple(_UNUSED if shape is None else shape for shape in outputs),
        spec=_as_constants(spec).value,
        programs=programs,
        warps=warps,
        stages=stages,
        registers=registers,
        zeroed=tuple(zeroed),
        in_place=in_place,
        capability=capability.compute_capability(min_capability),
        ptx_version=assembler.ptx_version(),
    )
    results = triton_call_p.bind(*operands, launch=call)
    return [
        None if shape is None else result for shape, result in zip(outputs, results, strict=True)
    ]
