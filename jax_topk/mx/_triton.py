"""quantize and dequantize, as one Triton kernel that converts between two storages."""

import dataclasses
import math
from typing import Any

import jax
import triton
import triton.language as tl

from jax_topk._core import triton as runtime
from jax_topk.mx._array import MXArray
from jax_topk.mx._codec import (
    apply_scales,
    encode_keeping_infinity,
    load_elements,
    store_codes,
    store_tile,
)
from jax_topk.mx._storage import (
    Storage,
    buffer_shapes,
    from_buffers,
    storage,
    storage_of,
    to_buffers,
)
from jax_topk.mx._tuning import tuning


@dataclasses.dataclass(frozen=True)
class _Spec:
    source: Storage
    result: Storage
    rows: int
    height: int
    width: int


@triton.jit
def jax_topk_convert(
    x: tl.tensor, x_scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, spec: tl.constexpr
) -> None:
    column_tiles: tl.constexpr = (spec.source.columns + spec.width - 1) // spec.width
    first = tl.program_id(0) % column_tiles * spec.width
    rows = (tl.program_id(0) // column_tiles).to(tl.int64) * spec.height
    rows += tl.arange(0, spec.height)[:, None]
    live = rows < spec.rows
    elements = load_elements(x, rows, live, first, spec.width, spec.source)
    if spec.result.has_scales:
        store_tile(out, out_scales, rows, live, first, elements, spec.result)
    else:
        values = apply_scales(elements, x_scales, rows, live, first, spec.source)
        codes = encode_keeping_infinity(values, tl.abs(elements) == float("inf"), spec.result)
        store_codes(out, rows, live, first, codes, spec.result)


def choose_tile(rows: int, columns: int) -> runtime.Tile:
    entries, warps, max_width = tuning()
    widths = runtime.widths_up_to(max_width)
    return runtime.fit_tile(rows, columns, entries=entries, warps=warps, widths=widths)


def convert(x: jax.Array | MXArray, to: Any) -> Any:
    """`to` is a Format for a plain array, and a dtype for an MXArray."""
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    tile, result = choose_tile(rows, columns), storage(columns, to)
    elements, scales = runtime.launch(
        jax_topk_convert,
        to_buffers(x),
        buffer_shapes(x.shape[:-1], result),
        programs=tile.programs(rows, columns),
        warps=tile.warps,
        spec=_Spec(storage_of(x), result, rows, tile.rows, tile.columns),
    )
    return from_buffers(elements, scales, result)
