"""Seeded rows of many kinds."""

import ml_dtypes
import numpy as np

from tests.support.oracle import is_float

NATIVE_TYPES = [
    np.dtype(t) for t in (np.float32, ml_dtypes.bfloat16, np.float16, np.int32, np.uint32)
]
F32, BF16 = NATIVE_TYPES[:2]


def random_bits(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    width = (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits
    return rng.integers(0, 2**width, shape, f"u{dtype.itemsize}").view(dtype)


def extreme_bits(rng, shape, dtype):
    """Only the best and worst keys of every type and mode, and their neighbours."""
    sign = 1 << (8 * dtype.itemsize - 1)
    patterns = np.array([0, 1, sign - 1, sign, 2 * sign - 2, 2 * sign - 1], f"u{dtype.itemsize}")
    return rng.choice(rng.choice(patterns, rng.integers(1, 4)), shape).view(dtype)


def _normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


_FLOAT_KINDS = {
    "normal": _normal,
    "narrow": lambda rng, shape: 1 + 1e-3 * rng.random(shape, np.float32),
    "ascending": lambda rng, shape: np.sort(_normal(rng, shape)),
    "descending": lambda rng, shape: -np.sort(_normal(rng, shape)),
    "constant": lambda rng, shape: np.ones(shape),
    "mostly zero": lambda rng, shape: np.maximum(_normal(rng, shape) - 2.6, 0),
    "mostly masked": lambda rng, shape: np.where(
        rng.random(shape) < 0.005, _normal(rng, shape), -np.inf
    ),
    "few values": lambda rng, shape: rng.integers(0, 16, shape),
    "periodic": lambda rng, shape: _normal(rng, shape) + 9 * (np.arange(shape[-1]) % 32 == 5),
    "smooth": lambda rng, shape: _normal(rng, shape).cumsum(-1),
    "outliers": lambda rng, shape: np.where(
        rng.random(shape) < 0.002, np.inf, 1 + rng.random(shape) / 64
    ),
}
_BIT_KINDS = {"bits": random_bits, "extremes": extreme_bits}
KINDS = [*_BIT_KINDS, *_FLOAT_KINDS]


def make_rows(kind, shape, dtype=F32, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if kind in _BIT_KINDS:
        return _BIT_KINDS[kind](rng, shape, dtype)
    rows = _FLOAT_KINDS[kind](rng, shape).astype(np.float32)
    return rows.astype(dtype) if is_float(dtype) else rows.view(dtype)
