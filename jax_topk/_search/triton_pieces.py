"""Multiplies float32 at the highest precision on the tensor cores, as a TPU does.

Each entry is the exact sum of three bfloat16 **pieces**. Of their nine products, the three smallest
lie within float32's rounding, and are zero wherever a float32 product is exact.
"""

import triton
import triton.language as tl

_HIGH_HALF = tl.constexpr(-(1 << 16))


@triton.jit
def _pieces(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first is cut off, as rounding could overflow. An infinity's others are NaN."""
    x = x.to(tl.float32) + 0.0  # Moves a NaN's mark into its high half.
    high = (x.to(tl.int32, bitcast=True) & _HIGH_HALF).to(tl.float32, bitcast=True)
    rest = x - high
    middle = rest.to(tl.bfloat16)
    return high.to(tl.bfloat16), middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _dot(
    query: tl.tensor, key: tl.tensor, sums: tl.tensor, keys_go_down: tl.constexpr
) -> tl.tensor:
    return tl.dot(key, query.T, sums) if keys_go_down else tl.dot(query, key.T, sums)


@triton.jit
def add_product_of_pieces(
    queries: tl.tensor, keys: tl.tensor, sums: tl.tensor, keys_go_down: tl.constexpr
) -> tl.tensor:
    """Tensor cores cut their sums off, so each step starts from zero, with its smallest terms."""
    query, key, step = _pieces(queries), _pieces(keys), tl.zeros_like(sums)
    for smallness in tl.static_range(2, 0, -1):
        for i in tl.static_range(smallness + 1):
            step = _dot(query[i], key[smallness - i], step, keys_go_down)
    step = tl.where(tl.abs(step) < float("inf"), step, 0.0)  # The first pieces decide the rest.
    # Triton would make a plain addend the start of the sum.
    return tl.fma(_dot(query[0], key[0], step, keys_go_down), 1.0, sums)
