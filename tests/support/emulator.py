"""The CUDA kernels and their launch plan, built for the CPU from the folder native."""

import ctypes
import fcntl
import functools
import json
import math
import subprocess
from typing import NamedTuple

import numpy as np

from jax_topk._select.merge import primitive as merge
from jax_topk._select.top_k.kernels import workspace_bytes
from tests import ROOT
from tests.support.inputs import NATIVE_TYPES

FAMILIES = {None: 0, "bitonic": 1, "sampled": 2}
GUARD = 256


class Shape(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.c_int64),
        ("n", ctypes.c_int32),
        ("k", ctypes.c_int32),
        ("element_bytes", ctypes.c_int32),
        ("sorted", ctypes.c_bool),
        ("ragged", ctypes.c_bool),
        ("workspace_bytes", ctypes.c_int64),
        ("shared_rows", ctypes.c_uint32 * 3),
    )


class Launch(NamedTuple):
    blocks_along_x: int
    blocks_along_y: int
    threads: int
    shared_bytes: int
    cluster_blocks: int


class Device(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int32)
        for name in ("multiprocessors", "shared_bytes", "cluster_blocks", "architecture")
    )


H100 = Device(132, 227 << 10, 16, 90)
A100 = Device(108, 163 << 10, 1, 80)
T4 = Device(40, 64 << 10, 1, 75)
# A few rows fill it, so they take the plans that thousands do on a real one.
ONE_MULTIPROCESSOR = Device(1, 227 << 10, 1, 90)


@functools.cache
def library():
    build = ROOT / "build" / "emulator"
    build.mkdir(parents=True, exist_ok=True)
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["make", "-s", "-j4", "-C", ROOT / "tests/support/native"], check=True)
    loaded = ctypes.CDLL(build / "libemulator.so")
    kernels = "top_k", "max_over_ranks", "group_slots", "top_k_mask", "logits", "route", "dispatch"
    kernels += "merge", "log_probs", "reduce_gradients"
    for name in ("describe_plan", *(f"emulate_{kernel}" for kernel in kernels)):
        getattr(loaded, name).restype = ctypes.c_char_p
    return loaded


def shape_of(rows, n, k, dtype, is_sorted=True, ragged=False, shared_rows=(0, 1)):
    workspace = workspace_bytes(n, k)
    return ctypes.byref(
        Shape(rows, n, k, dtype.itemsize, is_sorted, ragged, workspace, shared_rows)
    )


def pointer(array):
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def plan(rows, n, k, dtype, device, family=None, is_sorted=True):
    shape = shape_of(rows, n, k, dtype, is_sorted)
    text = library().describe_plan(shape, ctypes.byref(device), FAMILIES[family])
    if text is None:
        return None
    chosen = json.loads(text)
    return chosen | {"launches": [Launch(*launch) for launch in chosen["launches"]]}


def sampled_entries(rows, n, k, dtype, device):
    """A mask of the entries that the sampled kernel looks at first, in an aligned row."""
    chosen, per_vector = plan(rows, n, k, dtype, device, "sampled"), 16 // dtype.itemsize
    flags = np.zeros(n // per_vector, bool)
    shape = shape_of(rows, n, k, dtype)
    threads = chosen["launches"][0].threads
    library().flag_sampled_vectors(shape, threads, chosen["sample_depth"], pointer(flags))
    return flags.repeat(per_vector)


def keys(x, mode):
    bits = x.view(f"u{x.itemsize}").astype(np.uint32)
    kind = NATIVE_TYPES.index(x.dtype)
    library().compute_keys(kind, mode == "largest", pointer(bits), ctypes.c_int64(bits.size))
    return bits


class Guarded:
    """A buffer of garbage, with more on both sides that must stay as it is."""

    def __init__(self, shape, dtype):
        self.bytes = np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize + 2 * GUARD, 0xA5, "u1")
        self.array = self.bytes[GUARD:-GUARD].view(dtype).reshape(shape)

    def is_intact(self):
        return (self.bytes[:GUARD] == 0xA5).all() and (self.bytes[-GUARD:] == 0xA5).all()


def per_row(rows, *values, dtype=np.int32):
    return [
        None if v is None else np.ascontiguousarray(np.broadcast_to(v, rows), dtype) for v in values
    ]


def top_k(
    x, k, *, device, family, mode="largest", sorted=True, starts=None, lengths=None, repeats=None
):
    """Returns the values, the indices and how many bytes of `x` were loaded.

    `repeats` is how often the whole of `x` is read, and how often running each of its rows is.
    """
    rows, n = len(x) * math.prod(repeats or ()), x.shape[1]
    shared_rows = (len(x), repeats[1]) if repeats else (0, 1)
    x = np.ascontiguousarray(x)
    starts, lengths = per_row(rows, starts, lengths)
    results = [
        Guarded((rows, k), x.dtype),
        Guarded((rows, k), np.int32),
        Guarded((rows, workspace_bytes(n, k)), np.uint8),
    ]
    buffers = [x, starts, lengths, *(result.array for result in results)]
    bytes_read = ctypes.c_int64()
    error = library().emulate_top_k(
        shape_of(
            rows, n, k, x.dtype, sorted, starts is not None or lengths is not None, shared_rows
        ),
        ctypes.byref(device),
        FAMILIES[family],
        NATIVE_TYPES.index(x.dtype),
        mode == "largest",
        (ctypes.c_void_p * 6)(*map(pointer, buffers)),
        ctypes.byref(bytes_read),
    )
    return *finished(error, results)[:2], bytes_read.value


def merge_top_k(a, b, k, *, device, mode="largest"):
    (rows, width), dtype = a[0].shape, a[0].dtype
    n = width + b[0].shape[1]
    workspace = Guarded((rows, merge.workspace_bytes(n)), np.uint8)
    results = [Guarded((rows, k), dtype), Guarded((rows, k), np.int32), workspace]
    buffers = [*map(np.ascontiguousarray, (*a, *b)), *(result.array for result in results)]
    error = library().emulate_merge(
        ctypes.byref(Shape(rows, n, k, dtype.itemsize, True, False, merge.workspace_bytes(n))),
        ctypes.byref(device),
        NATIVE_TYPES.index(dtype),
        mode == "largest",
        width,
        (ctypes.c_void_p * 7)(*map(pointer, buffers)),
    )
    return tuple(finished(error, results)[:2])


def finished(error, results):
    assert error is None, error
    assert all(result.is_intact() for result in results), "a write outside a buffer"
    return [result.array for result in results]


def max_over_ranks(x, *, axis=0, stacked=False):
    axis, x = axis % x.ndim, np.ascontiguousarray(x)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    results = [Guarded(before + after, dtype) for dtype in (x.dtype, np.int32)]
    results = [Guarded((*before, *after, 2), np.float32)] if stacked else results
    error = library().emulate_max_over_ranks(
        *(ctypes.c_int64(int(np.prod(sizes))) for sizes in (before, after)),
        x.shape[axis],
        NATIVE_TYPES.index(x.dtype),
        *map(pointer, (x, results[0].array, None if stacked else results[1].array)),
    )
    arrays = finished(error, results)
    return arrays[0] if stacked else tuple(arrays)


def group_slots(indices, rows):
    results = [Guarded((len(indices), rows + 1), np.int32), Guarded(indices.shape, np.int32)]
    buffers = map(pointer, (indices, *(result.array for result in results)))
    return finished(library().emulate_group_slots(*indices.shape, rows, *buffers), results)
