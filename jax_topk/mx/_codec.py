"""The one decoder and the one encoder of the Triton kernels: tiles of a `Storage`, as float32.

`rows` is one int64 row number or a column of them, and `live` says which may be touched.
"""

import triton
import triton.language as tl

_CACHE_NORMALLY = tl.constexpr("")


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """They order as magnitudes do, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def saturate(values: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    return tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))


@triton.jit
def _decode(codes: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    if stored.bits > 8:
        values = codes.to(tl.float32)
    elif stored.has_infinity:  # e5m2 is the top half of a float16.
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif stored.uses_float8_instructions:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # Placed in a float16, an e4m3 code is right but for the exponent's bias.
        half = (codes.to(tl.int16) << 8 >> 1) & (0x3F80 - 0x8000)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 2**8
        values = tl.where(codes & 0x7F == 0x7F, float("nan"), values)
    return values


@triton.jit
def _decode_nibbles(packed: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Of e2m1, `count` to a word or a byte. Each is moved to the top, then placed in a float32."""
    tops = packed.to(tl.int32) << (32 - 4 * count)
    if count == 8:
        tops = tl.interleave(tops << 16, tops)
        tops = tl.interleave(tops << 8, tops)
    tops = tl.interleave(tops << 4, tops)
    return _as_float((tops >> 6) & (0x01C00000 - 2**31)) * 2.0**126


@triton.jit
def _round_small(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """To the nearest code, ties to even, in integer arithmetic. It saturates."""
    dropped: tl.constexpr = 23 - stored.mantissa_bits
    magnitude = tl.minimum(tl.abs(values), stored.largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped
    normal = rounded - ((127 - stored.exponent_bias) << stored.mantissa_bits)
    # Adding a number whose last place is the smallest subnormal lets the hardware round those.
    anchor: tl.constexpr = 1 << (dropped + 1 - stored.exponent_bias)
    subnormal = (magnitude + anchor).to(tl.int32, bitcast=True) & 0xFF
    codes = tl.where(bits < (128 - stored.exponent_bias) << 23, subnormal, normal)
    codes |= values.to(tl.int32, bitcast=True) >> (32 - stored.bits) & (1 << (stored.bits - 1))
    if stored.bits == 8:
        codes = tl.where(values != values, stored.nan_code, codes)
    return codes.to(tl.uint8)


@triton.jit
def encode(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Unsigned codes. Types of 8 bits or fewer saturate, and wider ones overflow to infinity."""
    if stored.bits == 32:
        codes = values.to(tl.uint32, bitcast=True)
    elif stored.bits == 16:
        half = values.to(tl.float16) if stored.mantissa_bits == 10 else values.to(tl.bfloat16)
        codes = half.to(tl.uint16, bitcast=True)
    elif stored.uses_float8_instructions:
        small = values.to(tl.float8e5) if stored.has_infinity else values.to(tl.float8e4nv)
        codes = small.to(tl.uint8, bitcast=True)
    else:
        codes = _round_small(values, stored)
    return codes


@triton.jit
def encode_keeping_infinity(
    values: tl.tensor, is_infinite: tl.tensor, stored: tl.constexpr
) -> tl.tensor:
    """Saturates, except where `is_infinite`. A NaN gets the type's usual code."""
    codes = encode(saturate(values, stored.largest), stored)
    is_nan = values != values
    if stored.has_infinity:
        codes += is_infinite.to(codes.dtype)  # Infinity's code follows the largest number's.
    else:
        is_nan |= is_infinite
    return tl.where(is_nan, stored.nan_code, codes).to(codes.dtype)


@triton.jit
def _places(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    columns: tl.constexpr,
    share: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and their mask, in a buffer with one entry for every `share` columns."""
    count: tl.constexpr = (columns + share - 1) // share
    places = tl.multiple_of(first // share, width // share) + tl.arange(0, width // share)[None, :]
    mask = live if columns % width == 0 else live & (places < count)
    return rows * count + places, mask


@triton.jit
def load_elements(
    elements: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
    stored: tl.constexpr,
    eviction: tl.constexpr = _CACHE_NORMALLY,
) -> tl.tensor:
    """`width` columns from `first` on, unscaled. What is not read is zero."""
    share: tl.constexpr = 1 if stored.bits != 4 else 2 if stored.columns % 8 else 8
    if share == 8:  # Taking bytes apart would cost as much as decoding them.
        elements = elements.to(tl.pointer_type(tl.int32))
    offsets, mask = _places(rows, live, first, width, stored.columns, share)
    # Under a mask that is never true the codes would be constants, and ptxas (12.4 to 13.5) can
    # convert the wrong constant from e4m3. It cannot know that our grids have one axis.
    zero = tl.program_id(1) if stored.uses_float8_instructions and not stored.has_infinity else 0
    codes = tl.load(elements + offsets, mask, other=zero, eviction_policy=eviction)
    return _decode(codes, stored) if share == 1 else _decode_nibbles(codes, share)


@triton.jit
def apply_scales(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    stored: tl.constexpr,
) -> tl.tensor:
    if stored.has_scales:
        height: tl.constexpr = values.shape[0]
        width: tl.constexpr = values.shape[1]
        offsets, mask = _places(rows, live, first, width, stored.columns, 32)
        byte = tl.load(scales + offsets, mask, other=0).to(tl.int32)
        # Shifting alone would make 2^-127 zero and NaN infinity. One mantissa bit mends both.
        factors = _as_float(byte << 23 | tl.where((byte == 0) | (byte == 255), 0x400000, 0))
        blocks = tl.reshape(values, (height, width // 32, 32)) * factors[:, :, None]
        values = tl.reshape(blocks, (height, width))
    return values


@triton.jit
def store_codes(
    elements: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    codes: tl.tensor,
    stored: tl.constexpr,
    eviction: tl.constexpr = _CACHE_NORMALLY,
) -> None:
    width: tl.constexpr = codes.shape[1]
    offsets, mask = _places(rows, live, first, width, stored.columns, 2 if stored.bits == 4 else 1)
    if stored.bits == 4:
        even, odd = tl.split(tl.reshape(codes, (codes.shape[0], width // 2, 2)))
        codes = even | odd << 4
    codes = codes.to(elements.dtype.element_ty, bitcast=True)
    tl.store(elements + offsets, codes, mask, eviction_policy=eviction)


@triton.jit
def store_tile(
    elements: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    values: tl.tensor,
    stored: tl.constexpr,
) -> None:
    """Columns past the matrix's last must be zero, since they share its last block."""
    if stored.has_scales:
        height: tl.constexpr = values.shape[0]
        width: tl.constexpr = values.shape[1]
        blocks = tl.reshape(values, (height, width // 32, 32))
        largest = tl.max(magnitude_bits(blocks), 2)
        is_finite = largest < 0x7F800000
        byte = tl.maximum((largest + stored.scale_byte_offset) >> 23, 0)
        offsets, mask = _places(rows, live, first, width, stored.columns, 32)
        tl.store(scales + offsets, tl.where(is_finite, byte, 255).to(tl.uint8), mask)
        scaled = blocks * _as_float((254 - byte) << 23)[:, :, None]
        values = tl.reshape(tl.where(is_finite[:, :, None], scaled, 0.0), (height, width))
    store_codes(elements, rows, live, first, encode(values, stored), stored)
