"""Calls of grouped_matmul and expert_mlp, each with its right answer.

Whatever must not be read is NaN: spare rows, unused matrices, the weights of empty slots.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk import Fused, mx
from tests.support import expert_oracle, float_oracle
from tests.support.expert_oracle import assert_close
from tests.support.reductions import FUNCTIONS, TYPES

ACTIVATIONS = FUNCTIONS | {
    "tanh": (Fused(jnp.tanh), np.tanh),
    "thirds": (
        Fused(lambda z: z[:, ::3] * z[:, 2::3], reduction=3),
        lambda z: z[:, ::3] * z[:, 2::3],
    ),
    "geglu": (
        Fused(lambda z: jnp.tanh(z[:, ::2]) * z[:, 1::2], reduction=2),
        lambda z: np.tanh(z[:, ::2]) * z[:, 1::2],
    ),
}
ROUNDING = {"f32": 2e-6, "f16": 2**-11, "bf16": 2**-8}


def wide(x):
    return np.asarray(x).astype(np.float64)


def reduction_of(name):
    return ACTIVATIONS[name][0].reduction if name else 1


def make_matrices(rng, kind, shape, transposed, is_used):
    """As the functions take them, and as `[E, K, N]` of float64."""
    groups, depth, columns = shape
    stored = (
        rng.normal(size=(groups, columns, depth) if transposed else shape) / max(depth, 1) ** 0.5
    )
    if kind in ROUNDING:
        stored[~is_used] = np.nan
        stored = stored.astype(TYPES[kind])
        values = wide(stored)
    else:
        stored *= np.exp2(rng.integers(-2, 2, (*stored.shape[:2], 1)))
        data, scales = float_oracle.quantize(stored.astype("f4"), kind, "ceil")
        scales[~is_used] = 255
        values = wide(float_oracle.dequantize(data, scales))
        with jax.ensure_compile_time_eval():  # A case may first be made under jit.
            stored = jax.device_get(mx.MXArray(data, scales))
    return stored, values.swapaxes(1, 2) if transposed else values


def make_bias(rng, kind, shape, is_used):
    if kind is None:
        return None, np.zeros(shape)
    bias = np.where(is_used[:, None], rng.normal(size=shape), np.nan).astype(TYPES[kind])
    return bias, wide(bias)


def is_differentiable(operand):
    parts = operand if isinstance(operand, tuple) else [operand]
    return all(part is not None and not isinstance(part, mx.MXArray) for part in parts)


class Case:
    """A subclass has `operands`, `dy`, `exact` and `run(implementation, **operands)`."""

    def __str__(self):
        fields = dataclasses.fields(self)
        values = {
            f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default
        }
        return ",".join(f"{name}={value}" for name, value in values.items()).replace(" ", "")[:120]

    def with_gradients(self, function, operands=None, dy=None):
        """`function(**operands)`, and its gradients by name."""

        @jax.jit
        def both(operands, dy):
            wrt = {name: x for name, x in operands.items() if name in self.exact[1]}
            y, pull_back = jax.vjp(lambda wrt: function(**(operands | wrt)), wrt)
            return y, pull_back(dy)[0]

        return both(self.operands if operands is None else operands, self.dy if dy is None else dy)

    def check_all(self, y, gradients):
        assert y.dtype == self.dy.dtype
        assert_close(y, self.exact[0], self.tolerances[0])
        for name, want in self.exact[1].items():
            like = jax.tree.leaves(self.operands[name])
            parts = zip(jax.tree.leaves(gradients[name]), jax.tree.leaves(want), like, strict=True)
            for got, right, operand in parts:
                assert got.dtype == operand.dtype
                assert_close(got, right, self.tolerances[1], name)

    def check(self, backend):
        self.check_all(*self.with_gradients(functools.partial(self.run, backend.name)))


@dataclasses.dataclass(frozen=True)
class Matmul(Case):
    rows: str = "f32"
    weights: str | None = None  # By default like the rows.
    sizes: tuple = (5, 0, 19, 1)
    spare: int = 3
    depth: int = 24
    width: int = 40  # Of the result.
    transposed: bool = False
    bias: str | None = None
    activation: str | None = None
    out: str | None = None
    seed: int = 0

    @functools.cached_property
    def _made(self):
        rng = np.random.default_rng(self.seed)
        count = sum(max(size, 0) for size in self.sizes) + self.spare
        groups = expert_oracle.group_slices(self.sizes, count)
        is_used = np.array([own.start < own.stop for own in groups], bool)
        rows, dy = rng.normal(size=(count, self.depth)), rng.normal(size=(count, self.width))
        rows[count - max(self.spare, 0) :] = dy[count - max(self.spare, 0) :] = np.nan
        shape = len(groups), self.depth, self.width * reduction_of(self.activation)
        kind = self.weights or self.rows
        weights, matrices = make_matrices(rng, kind, shape, self.transposed, is_used)
        bias, added = make_bias(rng, self.bias, shape[::2], is_used)
        product = self.rows if kind == self.rows or kind not in ROUNDING else "f32"
        rows, dy = rows.astype(TYPES[self.rows]), dy.astype(TYPES[self.out or product])
        y, gradients = expert_oracle.grouped_matmul(
            wide(rows), matrices, self.sizes, added, ACTIVATIONS[self.activation][1], wide(dy)
        )
        if self.transposed:
            gradients["weights"] = gradients["weights"].swapaxes(1, 2)
        operands = {"rows": rows, "weights": weights, "bias": bias}
        gradients = {name: x for name, x in gradients.items() if is_differentiable(operands[name])}
        operands["group_sizes"] = np.array(self.sizes, np.int32)
        coarsest = max(ROUNDING.get(kind, 0) for kind in (self.rows, kind, self.bias, self.out))
        return operands, dy, (y, gradients), (ROUNDING[self.out or product], 2 * coarsest)

    operands = property(lambda self: self._made[0])
    dy = property(lambda self: self._made[1])
    exact = property(lambda self: self._made[2])
    tolerances = property(lambda self: self._made[3])

    def run(self, implementation, **operands):
        return jax_topk.grouped_matmul(
            **{"precision": "highest", **self.operands, **operands},
            transposed=self.transposed,
            activation=ACTIVATIONS[self.activation][0],
            out_type=self.out and TYPES[self.out],
            implementation=implementation,
        )


@dataclasses.dataclass(frozen=True)
class Layer(Case):
    x: str = "f32"
    matrices: str | None = None  # By default like x.
    tokens: int = 24
    k: int = 3
    experts: int = 8
    width: int = 16
    hidden: int = 24
    is_pair: bool = False
    transposed: bool = False
    bias: str | None = None
    residual: str | None = None
    activation: str = "swiglu"
    capacity: int | None = None
    devices: int = 1  # For the oracle, which needs them to apply a capacity.
    seed: int = 0

    @functools.cached_property
    def _made(self):
        rng = np.random.default_rng(self.seed)
        # Some are popular, one of several is never chosen, and some tokens name one twice.
        experts = (rng.random((self.tokens, self.k)) ** 2 * (self.experts - 1)).astype(np.int32)
        experts[experts >= self.experts // 2] += self.experts > 1
        wild = [-1, self.experts, -(2**31), 2**31 - 1]
        experts.flat[5::7] = np.resize(wild, len(experts.flat[5::7]))
        kept = experts
        if self.capacity is not None:
            kept = expert_oracle.within_capacity(experts, self.experts, self.devices, self.capacity)
        is_used = np.isin(np.arange(self.experts), kept)
        weights = np.where((kept >= 0) & (kept < self.experts), rng.random(kept.shape), np.nan)
        x, dy, residual = rng.normal(size=(3, self.tokens, self.width))
        operands = {"x": x.astype(TYPES[self.x]), "weights": weights.astype("f4")}
        operands["residual"] = self.residual and residual.astype(TYPES[self.residual])
        values = {name: 0 * x if part is None else wide(part) for name, part in operands.items()}

        columns = self.hidden * reduction_of(self.activation)
        for name, sides in (("up", (self.width, columns)), ("down", (self.hidden, self.width))):
            shape, kind = (self.experts, *sides), self.matrices or self.x
            operands[name], values[name] = make_matrices(rng, kind, shape, self.transposed, is_used)
            bias = f"{name}_bias"
            operands[bias], values[bias] = make_bias(rng, self.bias, shape[::2], is_used)
        dy, activation = dy.astype(TYPES[self.x]), ACTIVATIONS[self.activation][1]
        y, gradients = expert_oracle.expert_mlp(
            **values, experts=kept, activation=activation, dy=wide(dy), dtype=TYPES[self.x]
        )
        for name in ("up", "down") if self.transposed else ():
            gradients[name] = gradients[name].swapaxes(1, 2)
        for named in (operands, gradients) if self.is_pair else ():
            named["up"] = halves(named["up"], 1 if self.transposed else 2)
            named["up_bias"] = halves(named["up_bias"], 1) if self.bias else None
        gradients = {name: x for name, x in gradients.items() if is_differentiable(operands[name])}
        return operands | {"experts": experts}, dy, (y, gradients)

    operands = property(lambda self: self._made[0])
    dy = property(lambda self: self._made[1])
    exact = property(lambda self: self._made[2])

    @property
    def tolerances(self):
        coarsest = max(ROUNDING.get(kind, 0) for kind in (self.x, self.matrices, self.bias))
        return 2 * ROUNDING[self.x], 3 * coarsest

    def run(self, implementation, **operands):
        is_default = self.is_pair and self.activation == "swiglu"
        return jax_topk.expert_mlp(
            **{"precision": "highest", **self.operands, **operands},
            activation=None if is_default else ACTIVATIONS[self.activation][0],
            transposed=self.transposed,
            capacity=self.capacity,
            implementation=implementation,
        )


def halves(interleaved, axis):
    def half(first):
        return jax.tree.map(
            lambda x: np.asarray(x)[(slice(None),) * axis + (np.s_[first::2],)], interleaved
        )

    return half(0), half(1)


# Its backward pass sums over less than a tile's depth, so some loads are masked in every thread.
MASKED_E4M3 = Matmul("bf16", "e4m3", (1, *[0] * 39), spare=0, depth=352, width=32, transposed=True)
MATMULS = [
    Matmul(),
    Matmul(depth=1, width=1, transposed=True, bias="f32"),
    Matmul(sizes=(140, -3, 70), spare=-9, depth=70, width=131, activation="bend", bias="f16"),
    Matmul("f16", transposed=True, activation="gpt-oss", bias="f32", width=17, depth=130),
    Matmul("f16", "f32", activation="fours", out="f16"),
    Matmul("f32", "f16", activation="thirds", bias="f32", transposed=True),
    Matmul("f16", out="f32", activation="tanh", sizes=(0, 0, 1) * 12),
    Matmul("f32", "e2m1", transposed=True, depth=70, bias="f32", activation="swiglu"),
    Matmul("f16", "e4m3", transposed=True, depth=64, spare=40),
    Matmul("f32", "e5m2", transposed=True, depth=33, sizes=(1,), spare=0),
    Matmul("f16", sizes=(2900, 0, 200), spare=100, depth=8, width=16),  # Its sums are split.
    Matmul("bf16", "f16", bias="bf16"),
    Matmul("bf16", sizes=(300, 0, 7, 145), depth=200, width=328, bias="f32", spare=150),
    Matmul("bf16", "e2m1", transposed=True, depth=320, width=264, bias="bf16"),
    MASKED_E4M3,
]
LAYERS = [
    Layer(),
    Layer(is_pair=True, bias="f32", residual="f32", width=35, hidden=33),
    Layer("f16", transposed=True, bias="f16", activation="gpt-oss", residual="f32", tokens=70),
    Layer("f16", "f32", is_pair=True, activation="geglu", transposed=True, capacity=30),
    Layer(activation="bend", k=1, tokens=1, experts=40),
    Layer(activation="fours", capacity=0, residual="f32"),
    Layer("f32", "e2m1", transposed=True, activation="gpt-oss", bias="f32", width=34, hidden=66),
    Layer("f16", "e4m3", transposed=True, is_pair=True),
    Layer("bf16", tokens=300, width=136, hidden=200, is_pair=True, bias="bf16", residual="bf16"),
    Layer("bf16", "e2m1", transposed=True, width=128, hidden=192, bias="f32", activation="gpt-oss"),
    Layer("bf16", activation="tanh", bias="f32", capacity=40),
    # Both weights' gradients all but cancel, which shows where they are rounded.
    Layer("bf16", tokens=2, k=1, experts=2, width=32, hidden=104, seed=1734629733),
    # One result's terms are large and cancel, which shows that the hidden layer is rounded.
    Layer("bf16", "e2m1", 79, 1, 34, 64, 128, is_pair=True, transposed=True, seed=1069780846),
]
