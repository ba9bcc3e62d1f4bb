"""Calls of reduce_grouped, described once for the kernels and for the oracle."""

import dataclasses
import functools
import itertools
import random

import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk import Flexpoint, Fused, mx
from tests.support import float_oracle
from tests.support.float_oracle import ELEMENTS, wide
from tests.support.inputs import BF16, F32
from tests.support.triton_backends import HAS_TRITON

bend_kernel = sum_fours_kernel = None
if HAS_TRITON:
    import triton
    import triton.language as tl

    @triton.jit
    def bend_kernel(block, shift):
        return block * block / 8 + block + shift

    @triton.jit
    def sum_fours_kernel(block):
        return tl.sum(tl.reshape(block * block, (block.shape[0], block.shape[1] // 4, 4)), 2) / 4


def bend(block, shift):
    return block * block / 8 + block + shift


def sum_fours(block):
    return (block * block).reshape(len(block), block.shape[1] // 4, 4).sum(2) / 4


# Each is a Fused and its twin for the oracle. bend(0) is not 0, which shows up any padding.
FUNCTIONS = {
    None: (None, float_oracle.identity),
    "bend": (Fused(bend, bend_kernel, (9.5,)), lambda z: bend(z, 9.5)),
    "fours": (Fused(sum_fours, sum_fours_kernel, reduction=4), sum_fours),
    "gpt-oss": (
        jax_topk.swiglu_interleaved(1.702, 1.1, 1.0),
        lambda z: float_oracle.swiglu(z, 1.702, 1.1, 1),
    ),
    "swiglu": (jax_topk.swiglu_interleaved(), lambda z: float_oracle.swiglu(z, 1, np.inf, 0)),
}
TYPES = {
    "f32": F32,
    "bf16": BF16,
    "f16": np.dtype("f2"),
    "e4m3": ELEMENTS["e4m3"],
    "e5m2": ELEMENTS["e5m2"],
}


@dataclasses.dataclass(frozen=True)
class Reduction:
    x: str = "f32"
    splits: int | None = None
    rows: int = 23
    width: int = 50  # Of the result.
    tokens: int = 11
    slots: int | None = 3
    weights: str | None = "f32"
    scale: float | None = None
    activation: str | None = None
    residual: str | None = None
    epilogue: str | None = None
    out: str = "f32"
    seed: int | None = None

    def __str__(self):
        return "-".join(str(value) for value in dataclasses.astuple(self) if value is not None)

    @functools.cached_property
    def operands(self):
        rng, activation = np.random.default_rng(self.seed or 0), FUNCTIONS[self.activation][0]
        shape = (
            self.splits or 1,
            self.rows,
            self.width * (activation.reduction if activation else 1),
        )
        x = rng.standard_normal(shape, F32) / np.sqrt(shape[0], dtype=F32)
        x = x[0] if self.splits is None else x
        made = dict.fromkeys(["indices", "weights", "residual"])
        made["scale"] = None if self.scale is None else F32.type(self.scale)
        if self.x.startswith("mx-"):
            made["x"] = mx.MXArray(*float_oracle.quantize(x, self.x[3:]))
        else:
            made["x"] = x.astype(TYPES[self.x])
        if self.slots is not None:
            # Skewed, so that some rows are named very often and some never.
            draws = rng.random((self.tokens, self.slots)) ** 4
            made["indices"] = (
                (self.rows + 2) * draws - (rng.random(draws.shape) < 0.1) * 99
            ).astype("i4")
            if self.weights:
                made["weights"] = (rng.standard_normal(draws.shape) / self.slots).astype(
                    TYPES[self.weights]
                )
        if self.residual:
            shape = self.rows if self.slots is None else self.tokens, self.width
            made["residual"] = rng.standard_normal(shape).astype(TYPES[self.residual])
        return made

    @property
    def out_type(self):
        if self.out.startswith("mx-"):
            return mx.Format(self.out[3:], "floor" if self.width % 4 else "ceil")
        if self.out.startswith("flex-"):
            return Flexpoint(TYPES[self.out[5:]], jnp.float32(0.25), checksum=True)
        return TYPES[self.out]

    def run(self, implementation, **changes):
        options = {
            "split_axis": None if self.splits is None else 0,
            "activation": FUNCTIONS[self.activation][0],
            "epilogue": FUNCTIONS[self.epilogue][0],
            "out_type": self.out_type,
        }
        return jax_topk.reduce_grouped(
            **self.operands | options | changes, implementation=implementation
        )

    def exact(self, **changes):
        given = self.operands | changes
        x = given["x"]
        x = float_oracle.dequantize(x.data, x.scales) if isinstance(x, mx.MXArray) else wide(x)
        floats = [
            None if given[n] is None else wide(given[n]) for n in ("weights", "scale", "residual")
        ]
        functions = FUNCTIONS[self.activation][1], FUNCTIONS[self.epilogue][1]
        return float_oracle.reduce_grouped(
            x if self.splits else x[None], given["indices"], *floats, *functions
        )


CHOICES = {
    "x": [*TYPES, "mx-e4m3", "mx-e5m2", "mx-e2m1"],
    "splits": [None, 1, 3, 10],
    "width": [2, 34, 64, 1100],
    "slots": [None, 1, 3, 11],
    "weights": [None, "f32", "bf16"],
    "scale": [None, 0.75],
    "activation": list(FUNCTIONS),
    "residual": [None, "f32", "f16"],
    "epilogue": [None, "bend"],
    "out": [*TYPES, "mx-e4m3", "mx-e5m2", "mx-e2m1", "flex-e4m3", "flex-f16"],
}


def covering(**overrides):
    """Reductions among which every two choices meet at least once."""
    choices, rng, chosen = CHOICES | overrides, random.Random(0), []

    def pairs(case):
        return set(itertools.combinations(case.items(), 2))

    options = [(name, value) for name, values in choices.items() for value in values]
    unmet = {(a, b) for a, b in itertools.combinations(options, 2) if a[0] != b[0]}
    while unmet:
        tries = [{name: rng.choice(values) for name, values in choices.items()} for _ in range(60)]
        best = max(tries, key=lambda case: len(pairs(case) & unmet))
        if pairs(best) & unmet:
            unmet -= pairs(best)
            chosen.append(Reduction(**best))
    return chosen


def differentiable(case):
    names = ["weights", "scale", "residual"] + ["x"] * (not case.x.startswith("mx-"))
    return {name: case.operands[name] for name in names if case.operands[name] is not None}


_FOR_GRADIENTS = covering(
    x=["f32", "bf16", "e4m3", "mx-e2m1"],
    splits=[None, 3],
    width=[34, 600],
    slots=[None, 1, 5],
    weights=[None, "f32"],
    residual=[None, "f32"],
    out=["f32", "f16"],
)


GRADIENT_CASES = [case for case in _FOR_GRADIENTS if differentiable(case)]
