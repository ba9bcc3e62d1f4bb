"""Times whole mixture-of-experts layers, router included, on jax_topk and in plain JAX."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk
from benchmarks import timing
from jax_topk import mx


class Shape(NamedTuple):
    tokens: int
    experts: int
    k: int
    width: int
    hidden: int


class Case(NamedTuple):
    shape: Shape
    trains: bool = False
    is_mxfp4: bool = False


QWEN3, GPT_OSS = Shape(8192, 128, 8, 2048, 768), Shape(8192, 32, 4, 2880, 2880)
CASES = {
    "qwen3": Case(QWEN3, trains=True),
    "mixtral": Case(Shape(4096, 8, 2, 4096, 14336), trains=True),
    "gpt-oss": Case(GPT_OSS, trains=True),
    "qwen3-64": Case(QWEN3._replace(tokens=64)),
    "qwen3-1": Case(QWEN3._replace(tokens=1)),
    "gpt-oss-mxfp4": Case(GPT_OSS, is_mxfp4=True),
    "gpt-oss-mxfp4-16": Case(GPT_OSS._replace(tokens=16), is_mxfp4=True),
}


class Operands(NamedTuple):
    x: jax.Array  # [T, D]
    logits: jax.Array  # [T, E]
    up: Any  # [E, D, 2 I], with the gate in the even columns.
    down: Any  # [E, I, D]


def make_operands(shape: Shape, dtype: str) -> Operands:
    tokens, experts, _, width, hidden = shape
    keys = jax.random.split(jax.random.key(1), 4)
    return Operands(
        jax.random.normal(keys[0], (tokens, width), dtype),
        jax.random.normal(keys[1], (tokens, experts)),
        jax.random.normal(keys[2], (experts, width, 2 * hidden), dtype) * width**-0.5,
        jax.random.normal(keys[3], (experts, hidden, width), dtype) * hidden**-0.5,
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
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(up))
    inner = lax.ragged_dot(x[order // k], up, sizes)
    rows = lax.ragged_dot(jax.nn.silu(inner[:, ::2]) * inner[:, 1::2], down, sizes)
    rows = rows[jnp.argsort(order).reshape(experts.shape)]
    return (rows * jax.nn.softmax(best)[..., None]).sum(1).astype(x.dtype)


def products(factors: Any) -> list[jax.Array]:
    return [rows @ matrices for rows, matrices in factors]


def equal_groups(operands: Operands, shape: Shape) -> Any:
    """The factors of the two products alone, with the rows shared evenly."""
    used = min(shape.experts, shape.tokens * shape.k)
    rows = used, shape.tokens * shape.k // used
    return [
        (jax.random.normal(jax.random.key(2), (*rows, w.shape[1]), w.dtype), w[:used])
        for w in (operands.up, operands.down)
    ]


def _time(function: Callable[[Any], Any], operands: Any, trains: bool) -> str:
    def both(operands: Any) -> Any:
        output, pull_back = jax.vjp(function, operands)
        return output, pull_back(output)

    try:
        (time,) = timing.measure([timing.compiled_call(both if trains else function, operands)], 3)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return "no room"
    return f"{time:.0f}"


def time_case(case: Case, dtype: str, names: Sequence[str], trains: bool) -> list[str]:
    dense = stored = make_operands(case.shape, dtype)
    if case.is_mxfp4:
        up, down = (mx.quantize(w.mT, mx.Format("e2m1")) for w in (dense.up, dense.down))
        stored = dense._replace(up=up, down=down)

    def time_one(name: str) -> str:
        if name == "products":
            return _time(products, equal_groups(dense, case.shape), trains)
        if name == "plain":
            return _time(functools.partial(plain_layer, k=case.shape.k), dense, trains)
        implementation = None if name == "default" else name
        ours = functools.partial(layer, k=case.shape.k, implementation=implementation)
        return _time(ours, stored, trains)

    return list(map(time_one, names))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--shape", type=int, nargs=5, metavar=tuple(map(str.upper, Shape._fields)), help="your own"
    )
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--time",
        nargs="+",
        choices=["products", "plain", "default", "cuda", "triton", "xla"],
        default=["products", "plain", "default"],
        help="the products alone on equal groups, plain JAX, or an implementation of expert_mlp",
    )
    options = parser.parse_args(arguments)
    cases = {name: CASES[name] for name in options.only}
    if options.shape:
        cases = {"x".join(map(str, options.shape)): Case(Shape(*options.shape), trains=True)}
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; times in microseconds")
    print(" " * 48, *(f"{name:>9}" for name in options.time))
    for name, case in cases.items():
        for trains in (False, True)[: 1 + case.trains]:
            times = time_case(case, options.dtype, options.time, trains)
            passes = "forward and backward" if trains else "forward"
            print(f"{name:27} {passes:20}", *(f"{time:>9}" for time in times), flush=True)


if __name__ == "__main__":
    main()
