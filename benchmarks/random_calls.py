"""Calls of every operation, with shapes, axes, types and data drawn from a seed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from benchmarks import plain
from benchmarks.case import with_gradients
from benchmarks.cases.experts import Operands, Shape, layer, plain_layer
from benchmarks.cases.routing import dispatch_as_plain
from benchmarks.workloads import DATA
from jax_topk import mx

Choice = TypeVar("Choice")
FLOATS = ("float32", "float32", "bfloat16", "bfloat16", "float16")


class Call(NamedTuple):
    description: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]  # On the host.


class Draws:
    """No array has many more than `most_entries`."""

    def __init__(self, seed: Sequence[int], most_entries: int) -> None:
        self.generator, self.most_entries = np.random.default_rng(seed), most_entries

    def one_of(self, *choices: Choice) -> Choice:
        return choices[self.generator.integers(len(choices))]

    def size(self, most: float, least: int = 1) -> int:
        """As likely in any power of two. Half are rounded, as most sizes in use are."""
        size = least * (max(most, least) / least) ** self.generator.random()
        unit = 2 ** max(int(math.log2(size)) - 1, 0) if self.one_of(True, False) else 1
        return max(int(size + 0.5) // unit * unit, least)

    def rows_and_length(self, least: int = 2, most: int = 2**31) -> tuple[int, int]:
        entries = self.size(self.most_entries, min(2**12, self.most_entries))
        n = self.size(min(entries, most), least)
        return self.one_of(*[max(entries // n, 1)] * 3, self.size(entries // n)), n

    def scores(self, shape: tuple[int, ...], dtype: str, kind: str = "normal") -> Any:
        rows = math.prod(shape[:-1]), shape[-1]
        normal = self.generator.standard_normal(rows, np.float32)
        x = DATA[kind](normal, self.generator.random(rows, np.float32), np).reshape(shape)
        if jnp.issubdtype(dtype, jnp.integer):
            x = np.tanh(x / 4) * (jnp.iinfo(dtype).max // 2)
        return x.astype(dtype)

    def kind(self) -> str:
        return self.one_of("normal", self.one_of(*DATA))

    def integers(self, low: int, end: int, *shape: int) -> np.ndarray:
        return self.generator.integers(low, end, shape, np.int32)


def _with_gradients(call: Call, places: Sequence[int]) -> Call:
    ours, theirs = (with_gradients(function, *places) for function in (call.ours, call.plain))
    return Call(f"{call.description}, with gradients", ours, theirs, call.arguments)


def top_k(draws: Draws) -> Call:
    (rows, n), kind = draws.rows_and_length(), draws.kind()
    dtype = draws.one_of(*FLOATS, *FLOATS, "int32", "int8", "float8_e4m3fn", "float64", "int64")
    k, is_sorted = draws.size(n), draws.one_of(True, True, False)
    x, form = draws.scores((rows, n), dtype, kind), draws.one_of(*["rows"] * 4, "columns", "ragged")
    axis = 0 if form == "columns" else 1
    lengths = draws.integers(k, n + 1, rows) if form == "ragged" and dtype in FLOATS else None
    return Call(
        f"{rows} x {n} {dtype} {kind} {form}, k={k}, sorted={is_sorted}",
        lambda x, lengths: jax_topk.top_k(x, k, axis=axis, sorted=is_sorted, lengths=lengths),
        lambda x, lengths: plain.top_k(x, k, axis, lengths),
        (x if axis else x.T.copy(), lengths),
    )


def merge_top_k(draws: Draws) -> Call:
    (rows, n), dtype, kind = draws.rows_and_length(), draws.one_of(*FLOATS), draws.kind()
    widths = draws.one_of((n // 2, n - n // 2), (first := draws.size(n - 1), n - first))
    k = draws.one_of(max(widths), draws.size(n))
    pairs = [
        (draws.scores((rows, width), dtype, kind), draws.integers(0, 2**30, rows, width))
        for width in widths
    ]
    return Call(
        f"{rows} x {widths} {dtype} {kind}, k={k}", *plain.pair("merge_top_k", k=k), (*pairs,)
    )


def top_k_mask(draws: Draws) -> Call:
    (rows, n), dtype, kind = draws.rows_and_length(), draws.one_of(*FLOATS, "int32"), draws.kind()
    x, k = draws.scores((rows, n), dtype, kind), draws.size(n)
    description = f"{rows} x {n} {dtype} {kind}, k={k}"
    if draws.one_of(True, False):
        return Call(description, *plain.pair("top_k_mask", k=k), (x,))
    return Call(
        f"{description} at most", *plain.pair("top_k_mask"), (x, draws.integers(1, k + 1, rows))
    )


def max_over_ranks(draws: Draws) -> Call:
    (columns, ranks), dtype = draws.rows_and_length(), draws.one_of(*FLOATS, "int32", "int8")
    outer = draws.one_of(1, columns, draws.size(columns))
    x = draws.scores((outer, ranks, columns // outer), dtype)
    return Call(f"{x.shape} {dtype}, axis=1", *plain.pair("max_over_ranks", axis=1), (x,))


def _request(draws: Draws, temperatures: Sequence[float]) -> tuple[str, Any, dict[str, Any]]:
    """Its description, its logits and its settings."""
    (rows, n), dtype = draws.rows_and_length(), draws.one_of(*FLOATS)
    kind = draws.one_of("normal", "normal", "narrow", "ascending", "constant", "mostly-zero")
    offered = {"top_k": draws.size(n), "top_p": draws.one_of(0.5, 0.9, 0.99), "min_p": 0.05}
    settings = {name: value for name, value in offered.items() if draws.one_of(True, False, False)}
    settings["temperature"] = draws.one_of(*temperatures)
    return (
        f"{rows} x {n} {dtype} {kind}, {settings}",
        draws.scores((rows, n), dtype, kind),
        settings,
    )


def filter_logits(draws: Draws) -> Call:
    description, logits, settings = _request(draws, [0.3, 0.9])
    return Call(description, *plain.pair("filter_logits", **settings), (logits,))


def sample(draws: Draws) -> Call:
    description, logits, settings = _request(draws, [0, 0.3, 0.3, 0.9, 0.9])
    return Call(
        description, *plain.pair("sample", **settings), (np.array([0, 7], np.uint32), logits)
    )


def log_probs(draws: Draws) -> Call:
    description, logits, settings = _request(draws, [0.3, 1.0])
    rows, n = logits.shape
    num_top = draws.one_of(0, draws.size(min(n, 20)))
    return Call(
        f"{description}, num_top={num_top}",
        *plain.pair("log_probs", num_top=num_top, **settings),
        (logits, draws.integers(0, n, rows)),
    )


def top_k_dot(draws: Draws) -> Call:
    (rows, n), dtype = draws.rows_and_length(), draws.one_of(*FLOATS)
    most = min(draws.most_entries // max(rows, n), 4096)
    depth, k = draws.one_of(8, 8, 8, 1) * draws.size(most / 8), draws.size(min(n, 4096))
    heads = draws.one_of(0, 0, draws.size(min(rows, 64)))
    lead = (rows // heads, heads) if heads else (rows,)
    weights = draws.scores(lead, "float32") if heads else None
    precision = draws.one_of(None, "highest", "highest") if dtype == "float32" else None

    def search(library: Any, queries: Any, keys: Any, weights: Any) -> Any:
        return library.top_k_dot(queries, keys, k, head_weights=weights, precision=precision)

    return Call(
        f"{lead} x {n} x {depth} {dtype}, k={k}, {precision=}",
        functools.partial(search, jax_topk),
        functools.partial(search, plain),
        (draws.scores((*lead, depth), dtype), draws.scores((n, depth), dtype), weights),
    )


def unfused_search(draws: Draws) -> Call:
    """Beside a product and our own top_k. Vectors are longer here, and scores more."""
    dtype, most = draws.one_of(*FLOATS), 4 * draws.most_entries
    depth = draws.one_of(8, 8, 8, 1) * draws.size(min(512, math.isqrt(most) / 8))
    count = draws.size(most, math.isqrt(most))
    n = draws.size(min(count, most // depth), 2)
    rows = max(min(count // n, most // depth), 1)
    k = draws.size(min(n, 2048))
    return Call(
        f"{rows} x {n} x {depth} {dtype}, k={k}",
        functools.partial(jax_topk.top_k_dot, k=k),
        lambda queries, keys: jax_topk.top_k(plain.dot_scores(queries, keys, None, None), k),
        (draws.scores((rows, depth), dtype), draws.scores((n, depth), dtype)),
    )


def route(draws: Draws) -> Call:
    (tokens, experts), dtype = draws.rows_and_length(most=4096), draws.one_of(*FLOATS)
    k = draws.size(min(experts, 256))
    bias = draws.one_of(None, draws.scores((experts,), "float32") / experts)
    return Call(
        f"{tokens} x {experts} {dtype}, k={k}, biased={bias is not None}",
        lambda logits, bias: jax_topk.route(logits, k, selection_bias=bias),
        lambda logits, bias: plain.route(logits, k, bias),
        (draws.scores((tokens, experts), dtype), bias),
    )


def dispatch(draws: Draws) -> Call:
    (choices, width), dtype = draws.rows_and_length(1, 16384), draws.one_of(*FLOATS)
    count, k = draws.size(2**14), draws.size(min(choices, 32))
    x = draws.scores((choices // k, width), dtype)
    return Call(
        f"{len(x)} x {k} x {width} {dtype}, {count} experts",
        functools.partial(dispatch_as_plain, num_experts=count),
        functools.partial(plain.dispatch, num_experts=count),
        (x, draws.integers(0, count, len(x), k)),
    )


def reduce_grouped(draws: Draws) -> Call:
    (slots, width), dtype = draws.rows_and_length(1, 16384), draws.one_of(*FLOATS)
    k = draws.one_of(draws.size(min(slots, 16)), draws.size(slots))
    if draws.one_of(True, False, False, False):
        x = draws.scores((k, slots // k, width), dtype)
        ours = functools.partial(jax_topk.reduce_grouped, split_axis=0)
        call = Call(f"{x.shape} {dtype} splits", ours, lambda x: x.sum(0), (x,))
        return draws.one_of(call, call, _with_gradients(call, [0]))
    rows = draws.one_of(slots, draws.size(draws.most_entries // width))
    named = draws.one_of(rows, rows, draws.size(rows))
    indices = draws.integers(0, named, slots // k, k)
    call = Call(
        f"{len(indices)} x {k} slots in {named} of {rows} x {width} {dtype}",
        *plain.pair("reduce_grouped"),
        (draws.scores((rows, width), dtype), indices, draws.scores(indices.shape, "float32")),
    )
    return draws.one_of(call, _with_gradients(call, [0, 2]))


def quantize(draws: Draws) -> Call:
    (rows, n), dtype = draws.rows_and_length(32), draws.one_of(*FLOATS)
    x = draws.scores((rows, n // 32 * 32), dtype)
    return Call(f"{x.shape} {dtype}", mx.quantize, plain.quantize, (x,))


def dequantize(draws: Draws) -> Call:
    rows, n = draws.rows_and_length(32)
    data = draws.scores((rows, n // 32 * 32), "float8_e4m3fn")
    return Call(
        f"{data.shape}",
        lambda data, scales: mx.dequantize(mx.MXArray(data, scales)),
        plain.dequantize,
        (data, draws.integers(120, 130, rows, n // 32).astype(np.uint8)),
    )


def _layer_shape(draws: Draws) -> Shape:
    """Plain JAX's temporary, experts x choices x width, stays within a few times the limit."""
    experts = draws.size(128)
    side = math.isqrt(draws.most_entries // experts)
    width, hidden = (draws.one_of(8, 8, 8, 1) * draws.size(side / 8, 4) for _ in range(2))
    k = draws.size(min(experts, 8))
    tokens = draws.size(4 * draws.most_entries // (experts * k * max(width, 2 * hidden)))
    return Shape(tokens, experts, k, width, hidden)


def grouped_matmul(draws: Draws) -> Call:
    (tokens, experts, k, width, hidden), dtype = _layer_shape(draws), draws.one_of(*FLOATS)
    sizes = np.bincount(draws.integers(0, experts, tokens * k), minlength=experts).astype(np.int32)
    rows, weights = (
        draws.scores(s, dtype) for s in ((tokens * k, width), (experts, width, hidden))
    )
    description = f"{rows.shape} @ {weights.shape} {dtype}"
    call = Call(description, jax_topk.grouped_matmul, jax.lax.ragged_dot, (rows, weights, sizes))
    return draws.one_of(call, _with_gradients(call, [0, 1]))


def expert_mlp(draws: Draws) -> Call:
    shape, dtype = _layer_shape(draws), draws.one_of(*FLOATS)
    tokens, experts, k, width, hidden = shape
    operands = Operands(
        draws.scores((tokens, width), dtype),
        draws.scores((tokens, experts), "float32"),
        draws.scores((experts, width, 2 * hidden), dtype),
        draws.scores((experts, hidden, width), dtype),
    )
    ours, theirs = functools.partial(layer, k=k), functools.partial(plain_layer, k=k)
    call = Call(f"{shape} {dtype}", ours, theirs, (operands,))
    return draws.one_of(call, _with_gradients(call, [0]))


OPERATIONS: dict[str, Callable[[Draws], Call]] = {
    draw.__name__: draw
    for draw in (
        *(top_k, merge_top_k, top_k_mask, max_over_ranks, filter_logits, sample, route, dispatch),
        *(reduce_grouped, quantize, dequantize, grouped_matmul, expert_mlp, log_probs, top_k_dot),
        unfused_search,
    )
}
