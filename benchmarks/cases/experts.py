"""Whole mixture-of-experts layers, router included, and their first products."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, Function, Run, beside_plain, integers, normal, with_gradients
from jax_topk import mx


class Shape(NamedTuple):
    tokens: int
    experts: int
    k: int
    width: int
    hidden: int


class Model(NamedTuple):
    title: str
    shape: Shape
    trains: bool = False
    is_mxfp4: bool = False


QWEN3, GPT_OSS = Shape(8192, 128, 8, 2048, 768), Shape(8192, 32, 4, 2880, 2880)
MODELS = {
    "qwen3": Model("Qwen3", QWEN3, trains=True),
    "qwen3-64": Model("Qwen3", QWEN3._replace(tokens=64)),
    "qwen3-1": Model("Qwen3", QWEN3._replace(tokens=1)),
    "mixtral": Model("Mixtral", Shape(4096, 8, 2, 4096, 14336), trains=True),
    "gpt-oss": Model("gpt-oss", GPT_OSS, trains=True),
    "gpt-oss-mxfp4": Model("gpt-oss in MXFP4", GPT_OSS, is_mxfp4=True),
    "gpt-oss-mxfp4-16": Model("gpt-oss in MXFP4", GPT_OSS._replace(tokens=16), is_mxfp4=True),
}


class Operands(NamedTuple):
    x: jax.Array  # [T, D]
    logits: jax.Array  # [T, E]
    up: Any  # [E, D, 2 I], with the gate in the even columns.
    down: Any  # [E, I, D]


def make_operands(shape: Shape, dtype: str) -> Operands:
    tokens, experts, _, width, hidden = shape
    return Operands(
        normal(tokens, width, dtype=dtype, seed=1),
        normal(tokens, experts, seed=2),
        normal(experts, width, 2 * hidden, dtype=dtype, seed=3) * width**-0.5,
        normal(experts, hidden, width, dtype=dtype, seed=4) * hidden**-0.5,
    )


def layer(operands: Operands, k: int, implementation: str | None = None) -> jax.Array:
    x, logits, up, down = operands
    weights, experts = jax_topk.route(logits, k)
    return jax_topk.expert_mlp(
        x,
        experts,
        weights,
        up,
        down,
        activation=jax_topk.swiglu_interleaved(),
        transposed=isinstance(up, mx.MXArray),
        implementation=implementation,
    )


def plain_layer(operands: Operands, k: int) -> jax.Array:
    x, logits, up, down = operands
    best, experts = lax.top_k(logits, k)
    rows, sizes, slots = plain.dispatch(x, experts, len(up))
    rows = lax.ragged_dot(plain.swiglu(lax.ragged_dot(rows, up, sizes)), down, sizes)
    return plain.reduce_grouped(rows, slots, jax.nn.softmax(best))


def _products_alone(shape: Shape, dtype: str) -> Run:
    """With the rows shared evenly."""
    used = min(shape.experts, shape.tokens * shape.k)

    def factors() -> tuple[Any]:
        rows, matrices = shape.tokens * shape.k // used, make_operands(shape, dtype)[2:]
        return ([(normal(used, rows, w.shape[1], dtype=dtype), w[:used]) for w in matrices],)

    return Run(lambda factors: [rows @ matrices for rows, matrices in factors], factors)


def _label(model: Model, trains: bool) -> str:
    tokens = model.shape.tokens
    return f"{model.title}, {tokens} token{'s' * (tokens > 1)}{', with gradients' * trains}"


def _layer_case(model: Model, names: Sequence[str], dtype: str, trains: bool) -> Case:
    def dense() -> tuple[Operands]:
        return (make_operands(model.shape, dtype),)

    def in_mxfp4() -> tuple[Operands]:
        ((x, logits, *matrices),) = dense()
        return (Operands(x, logits, *(mx.quantize(w.mT, mx.Format("e2m1")) for w in matrices)),)

    def run(name: str) -> Run:
        if name == "products":
            return _products_alone(model.shape, dtype)
        if name == "plain":
            return Run(functools.partial(plain_layer, k=model.shape.k), dense)
        implementation = None if name == "ours" else name
        ours = functools.partial(layer, k=model.shape.k, implementation=implementation)
        return Run(ours, in_mxfp4 if model.is_mxfp4 else dense)

    runs = {name: run(name) for name in names}
    if trains:
        runs = {
            name: Run(with_gradients(f, 0), arguments) for name, (f, arguments, _) in runs.items()
        }
    return Case(_label(model, trains), runs, has_floor=False)


def layer_cases(
    models: dict[str, Model], names: Sequence[str], dtype: str = "bfloat16"
) -> dict[str, Case]:
    """Each of `names` is "products", "plain", "ours", or an implementation of expert_mlp."""
    return {
        name + "-training" * trains: _layer_case(model, names, dtype, trains)
        for name, model in models.items()
        for trains in (False, True)[: 1 + model.trains]
    }


def training_step(shape: Shape) -> Case:
    case = _layer_case(Model("", shape), ("plain", "ours"), "bfloat16", trains=True)
    return case._replace(label=f"an expert layer's training step, {shape.tokens} tokens")


def _product_case(model: Model, trains: bool) -> Case:
    tokens, experts, k, width, _ = model.shape

    def arguments() -> tuple[Any, ...]:
        sizes = jnp.bincount(integers(0, experts, tokens * k), length=experts)
        rows = normal(tokens * k, width, dtype="bfloat16")
        return rows, make_operands(model.shape, "bfloat16").up, sizes

    functions: list[Function] = [jax_topk.grouped_matmul, lax.ragged_dot]
    ours, theirs = (with_gradients(f, 0, 1) if trains else f for f in functions)
    return beside_plain(_label(model, trains), ours, theirs, arguments, has_floor=False)


def product_cases() -> dict[str, Case]:
    return {
        name + "-training" * trains: _product_case(model, trains)
        for name, model in MODELS.items()
        for trains in (False, True) * model.trains
    }
