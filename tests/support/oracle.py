"""The right answers for selection, in NumPy alone."""

import ml_dtypes
import numpy as np


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def raw(array):
    array = np.asarray(array)
    return array.view(f"u{array.dtype.itemsize}")


def assert_same_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(raw(got), raw(want))


def rank_of(x):
    """Integers in the order of the contract: floats by sign, then magnitude."""
    if not is_float(x.dtype):
        return x if x.dtype == np.uint64 else x.astype(np.int64)
    if x.dtype == ml_dtypes.float8_e8m0fnu:
        return raw(x).astype(np.int64)
    sign = 1 << (ml_dtypes.finfo(x.dtype).bits - 1)
    magnitude, negative = (raw(x) % sign).astype(np.int64), raw(x) >= sign
    if x.dtype.name.endswith("fnuz"):
        magnitude[negative & (magnitude == 0)] = sign
    return np.where(negative, -1 - magnitude, magnitude)


def worst(dtype, mode):
    if dtype == np.bool_:
        ends = np.array([False, True])
    elif not is_float(dtype):
        ends = np.array([ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max], dtype)
    elif np.isinf(float(np.array(np.inf).astype(dtype))):
        ends = np.array([-np.inf, np.inf], dtype)
    else:
        ends = np.array([ml_dtypes.finfo(dtype).min, ml_dtypes.finfo(dtype).max], dtype)
    return ends[int(mode == "smallest")]


def best_indices(row, k, mode):
    order = rank_of(row) if mode == "smallest" else ~rank_of(row)
    contenders = np.arange(len(row))
    if 0 < k < len(row):
        contenders = np.flatnonzero(order <= np.partition(order, k - 1)[k - 1])
    return contenders[np.argsort(order[contenders], kind="stable")[:k]]


def window(n, rows, row, starts, lengths):
    start = 0 if starts is None else int(np.broadcast_to(starts, rows)[row])
    end = n if lengths is None else start + int(np.broadcast_to(lengths, rows)[row])
    begin = min(max(start, 0), n)
    return begin, max(begin, min(end, n))


def top_k(x, k, *, axis=-1, mode="largest", sorted=True, lengths=None, starts=None, index_offset=0):
    x = np.moveaxis(np.asarray(x), axis, -1)
    *rows, n = x.shape
    values = np.full((*rows, k), worst(x.dtype, mode), x.dtype)
    indices = np.full((*rows, k), -1, np.int32)
    for row in np.ndindex(*rows):
        begin, end = window(n, rows, row, starts, lengths)
        picked = begin + best_indices(x[row][begin:end], k, mode)
        picked = picked if sorted else np.sort(picked)
        values[row][: len(picked)] = x[row][picked]
        indices[row][: len(picked)] = picked + np.broadcast_to(index_offset, rows)[row]
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def merge_top_k(a, b, k, mode="largest"):
    all_values, all_indices = (np.concatenate(parts, -1) for parts in zip(a, b, strict=True))
    rows = all_values.shape[:-1]
    values = np.full((*rows, k), worst(all_values.dtype, mode), all_values.dtype)
    indices = np.full((*rows, k), -1, np.int32)
    for row in np.ndindex(*rows):
        real = np.flatnonzero(all_indices[row] >= 0)
        rank = rank_of(all_values[row][real])
        picked = real[np.lexsort((all_indices[row][real], rank if mode == "smallest" else ~rank))][
            :k
        ]
        values[row][: len(picked)] = all_values[row][picked]
        indices[row][: len(picked)] = all_indices[row][picked]
    return values, indices


def top_k_mask(x, k, *, axis=-1, mode="largest", lengths=None, starts=None):
    x = np.moveaxis(np.asarray(x), axis, -1)
    *rows, n = x.shape
    mask = np.zeros(x.shape, bool)
    for row in np.ndindex(*rows):
        begin, end = window(n, rows, row, starts, lengths)
        count = max(0, int(np.broadcast_to(k, rows)[row]))
        mask[row][begin + best_indices(x[row][begin:end], count, mode)] = True
    return np.moveaxis(mask, -1, axis)
