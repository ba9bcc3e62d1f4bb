"""The right answers for MX and for the grouped reduction, in float64 NumPy."""

import functools

import ml_dtypes
import numpy as np

ELEMENTS = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
}


def quietly(function):
    """NaN and infinity are ordinary data here."""
    return np.errstate(all="ignore")(function)


@quietly
def wide(array):
    return np.asarray(array).astype(np.float64)


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


@functools.cache
def magnitudes(dtype):
    """The type's finite magnitudes, each at the index of its code."""
    values = wide(
        np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1)).astype(f"u{dtype.itemsize}").view(dtype)
    )
    return values[np.isfinite(values)]


@quietly
def round_saturating(values, dtype):
    """To the nearest value of `dtype`, and on a tie the one with the even code."""
    dtype = np.dtype(dtype)
    clipped = np.clip(values, -largest(dtype), largest(dtype))
    if dtype == np.float32:
        return clipped.astype(dtype)
    table, size = magnitudes(dtype), np.abs(clipped)
    above = np.clip(np.searchsorted(table, size), 1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    code = np.where((size > middle) | ((size == middle) & (above % 2 == 0)), above, above - 1)
    return np.where(np.isnan(values), np.nan, np.copysign(table[code], values)).astype(dtype)


@quietly
def quantize(x, element, rounding="ceil"):
    """Returns the elements, and the scales as bytes."""
    x, dtype = wide(x), ELEMENTS[element]
    data, scales = np.zeros(x.shape, dtype), np.zeros((*x.shape[:-1], -(-x.shape[-1] // 32)), "u1")
    for block in range(scales.shape[-1]):
        part = x[..., 32 * block : 32 * block + 32]
        peak = np.abs(part).max(-1, keepdims=True)
        if rounding == "ceil":
            byte = np.searchsorted(largest(dtype) * 2.0 ** np.arange(-127, 128), peak)
        else:
            byte = np.frexp(peak)[1] - np.frexp(largest(dtype))[1] + 127
        byte = np.where(peak == 0, 0, np.clip(byte, 0, 254))
        scaled = np.where(np.isfinite(peak), part / 2.0 ** (byte - 127), 0)
        data[..., 32 * block : 32 * block + 32] = round_saturating(scaled, dtype)
        scales[..., block] = np.where(np.isfinite(peak), byte, 255)[..., 0]
    return data, scales


@quietly
def dequantize(data, scales):
    byte = np.asarray(scales).view("u1").astype(int).repeat(32, -1)[..., : data.shape[-1]]
    return wide(data) * np.where(byte == 255, np.nan, 2.0 ** (byte - 127))


@quietly
def swiglu(z, alpha, limit, bias):
    gate, linear = np.minimum(z[..., 0::2], limit), np.clip(z[..., 1::2], -limit, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (linear + bias)


def identity(values):
    return values


@quietly
def reduce_grouped(x, indices, weights, scale, residual, activation=identity, epilogue=identity):
    """`x` is float64 [S, M, N], and `indices` is [T, K] or None."""
    y = rows = activation((1 if scale is None else scale) * x.sum(0))
    if indices is not None:
        y = np.zeros((len(indices), rows.shape[1]))
        for slot, named in enumerate(indices.T):
            filled = np.flatnonzero((named >= 0) & (named < len(rows)))
            weight = 1 if weights is None else weights[filled, slot, None]
            y[filled] += weight * rows[named[filled]]
    return epilogue(y if residual is None else y + residual)
