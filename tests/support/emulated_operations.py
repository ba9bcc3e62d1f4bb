"""The emulated kernels behind the public functions' signatures, for two-dimensional operands."""

import ctypes

import jax
import numpy as np

from jax_topk import Dispatch, LogProbs
from jax_topk._moe.dispatch.expert_capacity import spread_out
from jax_topk._moe.dispatch.primitive import max_chunks
from jax_topk._moe.reduce.narrow import workspace_bytes
from jax_topk._moe.route.reference import SCORES
from jax_topk._sampling.gpu import GRID_WORKSPACE_BYTES
from tests.support.emulator import Guarded, finished, library, per_row, pointer, shape_of
from tests.support.inputs import NATIVE_TYPES

bytes_read = ctypes.c_int64()  # By the last mask, filter or draw.


def _rows(x, device):
    return (
        shape_of(*x.shape, x.shape[1], x.dtype),
        ctypes.byref(device),
        NATIVE_TYPES.index(x.dtype),
    )


def _structure(*fields):
    """A C struct of ctypes values."""
    layout = [(f"field{i}", type(field)) for i, field in enumerate(fields)]
    return ctypes.byref(type("Fields", (ctypes.Structure,), {"_fields_": layout})(*fields))


def top_k_mask(x, k, *, device, mode="largest", starts=None, lengths=None):
    mask = Guarded(x.shape, np.uint8)
    buffers = [np.ascontiguousarray(x), *per_row(len(x), k, starts, lengths), mask.array]
    error = library().emulate_top_k_mask(
        *_rows(x, device), mode == "largest", *map(pointer, buffers), ctypes.byref(bytes_read)
    )
    assert finished(error, [mask])[0].max() <= 1
    return mask.array.view(bool)


def _settings(x, more, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """A row of words for each row, and whether any has top_k or top_p."""
    floats = per_row(len(x), temperature, top_p, min_p, dtype=np.float32)
    columns = [
        floats[0],
        *per_row(len(x), top_k),
        *floats[1:],
        *per_row(len(x), *more, dtype="u4"),
    ]
    is_ranked = not all(map(np.array_equal, (top_k, top_p), (0, 1)))
    return np.stack([column.view(np.uint32) for column in columns], -1), is_ranked


def log_probs(x, tokens, *, device, num_top, **request):
    settings, is_ranked = _settings(x, [np.asarray(tokens, "i4").view("u4")], **request)
    shapes = len(x), (len(x), num_top)
    results = [Guarded(shape, dtype) for shape in shapes for dtype in (np.float32, np.int32)]
    x = np.ascontiguousarray(x)
    error = library().emulate_log_probs(
        *_rows(x, device),
        pointer(x),
        pointer(settings),
        is_ranked,
        num_top,
        *(pointer(result.array) for result in results),
        ctypes.byref(bytes_read),
    )
    return LogProbs(*finished(error, results))


def _filter_or_draw(x, noise, device, on_grid=False, **request):
    is_unranked = not noise and not request.keys() & {"top_k", "top_p"}
    has_best = is_unranked and "min_p" in request
    best = [np.fmax.reduce(x.astype("f4"), 1, initial=-np.inf).view("u4")] if has_best else []
    settings, _ = _settings(x, [*noise, *best], **request)
    result = Guarded(len(x), np.int32) if noise else Guarded(x.shape, np.float32)
    results = (None, result.array) if noise else (result.array, None)
    workspace = Guarded((len(x), on_grid * GRID_WORKSPACE_BYTES), np.uint8)
    x = np.ascontiguousarray(x)
    error = library().emulate_logits(
        *_rows(x, device),
        pointer(x),
        pointer(settings),
        settings.shape[1],
        is_unranked,
        request.keys() >= {"top_k", "top_p"},
        *map(pointer, results),
        pointer(workspace.array if on_grid else None),
        ctypes.byref(bytes_read),
    )
    return finished(error, [result, workspace])[0]


def filter_logits(x, *, device, **settings):
    return _filter_or_draw(x, (), device, **settings)


def sample(key, x, *, device, **settings):
    words = np.asarray(jax.random.key_data(key))
    noise = [*words.T, 0 if key.ndim else np.arange(len(x))]
    if jax.config.jax_high_dynamic_range_gumbel:
        noise.append(1 if key.ndim else len(x))
    return _filter_or_draw(x, noise, device, **settings)


def route(
    x,
    k,
    *,
    device,
    score="softmax",
    selection_bias=None,
    num_groups=0,
    top_groups=0,
    group_score="top2_sum",
    normalize=True,
    scale=1.0,
):
    settings = _structure(
        *map(ctypes.c_int32, (x.shape[1], k, SCORES.index(score), num_groups, top_groups)),
        *map(ctypes.c_bool, (group_score == "top2_sum", normalize)),
        ctypes.c_float(scale),
    )
    results = [Guarded((len(x), k), dtype) for dtype in (np.float32, np.int32)]
    buffers = [np.ascontiguousarray(x), selection_bias, *(result.array for result in results)]
    error = library().emulate_route(
        settings, ctypes.byref(device), len(x), NATIVE_TYPES.index(x.dtype), *map(pointer, buffers)
    )
    return finished(error, results)


def dispatch(x, experts, num_experts, *, device, capacity=None, expert_capacity=None):
    if expert_capacity is not None:
        packed = dispatch(experts[:, :0], experts, num_experts, device=device)
        return jax.jit(spread_out, static_argnums=3)(x, experts, packed, expert_capacity)
    capacity = experts.size if capacity is None else capacity
    shapes = num_experts, experts.shape, capacity, capacity, num_experts + 1, experts.shape
    shapes += ((max_chunks(num_experts), num_experts + 1),)
    results = [Guarded((capacity, x.shape[1]), x.dtype), *(Guarded(s, np.int32) for s in shapes)]
    buffers = [*map(np.ascontiguousarray, (x, experts)), *(result.array for result in results)]
    problem = _structure(
        ctypes.c_int64(1),
        *map(ctypes.c_uint32, (*experts.shape, num_experts, capacity)),
        ctypes.c_int64(x.shape[1] * x.itemsize),
        *map(pointer, buffers),
    )
    return Dispatch(*finished(library().emulate_dispatch(problem), results)[:5])


class _Stacked(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), ("stride", ctypes.c_int64), ("type", ctypes.c_int32))


def reduce_gradients(x, indices, weights, dy, *, device):
    """Those of x and the weights. Each operand has a first axis for a stack, which may be 1."""
    operands = [a if a is None else np.ascontiguousarray(a) for a in (x, indices, weights, dy)]
    stack = max(len(a) for a in operands if a is not None)
    results = [Guarded((stack, *a.shape[1:]), a.dtype) for a in (x, weights) if a is not None]
    workspace = Guarded((stack, workspace_bytes(indices[0].size)), np.uint8)

    def stacked(a):
        if a is None:
            return _Stacked()
        return _Stacked(pointer(a), a[0].size * (len(a) > 1), NATIVE_TYPES.index(a.dtype))

    problem = _structure(
        *map(ctypes.c_uint32, (stack, *x.shape[1:], *indices.shape[1:])),
        *map(stacked, operands),
        pointer(results[0].array),
        pointer(None if weights is None else results[1].array),
        pointer(workspace.array),
    )
    error = library().emulate_reduce_gradients(problem, ctypes.byref(device))
    return (*finished(error, [*results, workspace])[:-1], None)[:2]
