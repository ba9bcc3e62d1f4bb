"""reduce_grouped and mx. A shape is tokens × slots × columns, in bfloat16 unless stated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, Function, beside_plain, normal
from jax_topk import mx

FORMATS = {"MXFP8": mx.Format("e4m3"), "MXFP4": mx.Format("e2m1")}
_TYPES = {"MXFP8": jnp.float8_e4m3fn, "MXFP4": jnp.float4_e2m1fn}


def _rows(count: int, n: int, stored: str | None = None) -> Any:
    x = normal(count, n, dtype="bfloat16")
    return mx.quantize(x, FORMATS[stored]) if stored else x


def _floats(x: Any) -> jax.Array:
    if not isinstance(x, mx.MXArray):
        return x
    return plain.dequantize(x.data, x.scales.view(jnp.uint8)).astype(jnp.bfloat16)


def _slots(tokens: int, k: int, rows: int | None = None, skew: int = 1) -> tuple[Any, Any]:
    """By default each row is named once. A larger `skew` gives the first rows more slots."""
    key, weights = jax.random.key(0), normal(tokens, k)
    if rows is None:
        return jax.random.permutation(key, tokens * k).reshape(tokens, k), weights
    return (rows * jax.random.uniform(key, (tokens, k)) ** skew).astype(jnp.int32), weights


def combine(
    tokens: int, k: int, n: int, stored: str | None = None, out: str | None = None, **slots: Any
) -> Case:
    def theirs(x: Any, indices: jax.Array, weights: jax.Array) -> Any:
        y = plain.reduce_grouped(_floats(x), indices, weights)
        return plain.quantize(y, _TYPES[out]) if out else y

    notes = [stored and f"{stored} in", out and f"{out} out", slots and f"{slots['rows']} rows"]
    return beside_plain(
        ", ".join(["`reduce_grouped`", f"{tokens} × {k} × {n}", *map(str, filter(None, notes))]),
        functools.partial(jax_topk.reduce_grouped, out_type=FORMATS[out] if out else None),
        theirs,
        lambda: (_rows(slots.get("rows", tokens * k), n, stored), *_slots(tokens, k, **slots)),
    )


def backward(tokens: int, k: int, n: int, **slots: Any) -> Case:
    forward = combine(tokens, k, n, **slots)

    def pull_back(function: Function, x: Any, indices: Any, weights: Any, dy: Any) -> Any:
        return jax.vjp(lambda x, weights: function(x, indices, weights), x, weights)[1](dy)

    def in_float32(x: Any, indices: Any, weights: Any) -> Any:
        return plain.reduce_grouped(x.astype(jnp.float32), indices, weights).astype(x.dtype)

    ours, theirs = (forward.runs[name].function for name in ("ours", "plain"))
    if "skew" in slots:  # 16-bit atomics that contend take many times as long.
        theirs = in_float32
    return beside_plain(
        forward.label.replace("`reduce_grouped`", "its gradients"),
        functools.partial(pull_back, ours),
        functools.partial(pull_back, theirs),
        lambda: (*forward.runs["ours"].arguments(), _rows(tokens, n)),
    )


def _splits(count: int, rows: int, n: int) -> Case:
    return beside_plain(
        f"`reduce_grouped`, {count} float32 splits of {rows} × {n}",
        functools.partial(jax_topk.reduce_grouped, split_axis=0),
        lambda x: x.sum(0),
        lambda: (normal(count, rows, n),),
    )


def _splits_with_swiglu(count: int, rows: int, n: int) -> Case:
    def theirs(x: jax.Array) -> Any:
        return plain.quantize(plain.swiglu(x.sum(0)))

    return beside_plain(
        f"`reduce_grouped`, {count} float32 splits of {rows} × {n}, SwiGLU, MXFP8 out",
        functools.partial(
            jax_topk.reduce_grouped,
            split_axis=0,
            activation=jax_topk.swiglu_interleaved(),
            out_type=FORMATS["MXFP8"],
        ),
        theirs,
        lambda: (normal(count, rows, n),),
    )


def _quantize(rows: int, n: int, name: str) -> Case:
    return beside_plain(
        f"`mx.quantize` to {name}, {rows} × {n}",
        functools.partial(mx.quantize, format=FORMATS[name]),
        functools.partial(plain.quantize, dtype=_TYPES[name]),
        lambda: (_rows(rows, n),),
    )


def dequantize(rows: int, n: int, name: str) -> Case:
    return beside_plain(
        f"`mx.dequantize` from {name}, {rows} × {n}",
        functools.partial(mx.dequantize, dtype=jnp.bfloat16),
        _floats,
        lambda: (_rows(rows, n, name),),
    )


CASES = {
    "combine-decode": combine(32, 8, 7168),
    "combine-deepseek-v3": combine(8192, 8, 7168),
    "combine-gpt-oss": combine(8192, 4, 2880),
    "combine-long-groups": combine(12, 4096, 384, rows=50_000),
    "combine-mxfp8-in": combine(8192, 8, 7168, "MXFP8"),
    "combine-mxfp4-in": combine(8192, 8, 7168, "MXFP4"),
    "combine-mxfp8-in-and-out": combine(8192, 8, 7168, "MXFP8", "MXFP8"),
    "combine-mxfp8-out": combine(8192, 4, 2880, out="MXFP8"),
    "split-k": _splits(4, 512, 2880),
    "split-k-swiglu-mxfp8-out": _splits_with_swiglu(4, 4096, 5760),
    "backward-decode": backward(32, 8, 7168),
    "backward-deepseek-v3": backward(8192, 8, 7168),
    "backward-gpt-oss": backward(8192, 4, 2880),
    "backward-few-rows-used": backward(2048, 8, 48, rows=800_000),
    "backward-narrow": backward(8192, 8, 8, rows=65536),
    "backward-many-narrow-slots": backward(2**19, 8, 2, rows=2**22),
    "backward-autoencoder": backward(4096, 32, 2048, rows=16384, skew=4),
    "quantize-mxfp8": _quantize(16384, 7168, "MXFP8"),
    "quantize-mxfp4": _quantize(16384, 7168, "MXFP4"),
    "dequantize-mxfp4": dequantize(16384, 7168, "MXFP4"),
}
