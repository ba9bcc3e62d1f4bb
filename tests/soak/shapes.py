"""A random shape of each operation, with data to fill it and the oracle's check of the answer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jax_topk
from jax_topk import mx
from tests.moe import test_reduce_grouped
from tests.selection import test_max_over_ranks
from tests.support import float_oracle, oracle, reductions, search_oracle
from tests.support.expert_cases import Layer, Matmul
from tests.support.inputs import BF16, F32, KINDS, NATIVE_TYPES, make_rows
from tests.support.moe_oracle import check_dispatch, check_route
from tests.support.sampling_oracle import check_filtered, check_log_probs

FLOATS = NATIVE_TYPES[:3]
FINITE_KINDS = ["normal", "few values", "mostly zero"]
ROUNDING = 1e-6


class Shape(NamedTuple):
    function: Callable  # Of `implementation` and the arrays, by name.
    draw: Callable  # From a generator to the arrays, and a check of the answer.
    tolerance: float | None = 0  # Between float32 results. With None, the oracle judges every draw.


def spread(rng, most):
    """From 1 to `most`, with each power of two as likely as the next."""
    return int(np.exp(rng.random() * np.log(most + 1)))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def new_seed(rng):
    return int(rng.integers(2**31))


class Rows(NamedTuple):
    count: int
    n: int
    dtype: np.dtype

    def draw(self, rng, kinds=KINDS):
        return make_rows(pick(rng, kinds), self[:2], self.dtype, new_seed(rng))


def random_rows(rng, max_n, types=NATIVE_TYPES):
    n = spread(rng, max_n)
    return Rows(spread(rng, min(300, max_n // n + 3)), n, pick(rng, types))


def random_windows(rng, count, n):
    """A function that draws them."""
    names = [name for name in ("starts", "lengths") if rng.random() < 0.25]
    return lambda rng: {name: rng.integers(-n // 4 - 1, n + 2, count, np.int32) for name in names}


def exactly(function, right_answer, draw_arrays, **static):
    def draw(rng):
        arrays = draw_arrays(rng)

        def check(got):
            jax.tree.map(oracle.assert_same_bits, got, right_answer(**arrays, **static))

        return arrays, check

    return Shape(functools.partial(function, **static), draw)


def top_k(rng):
    rows = random_rows(rng, 2**22 if rng.random() < 0.1 else 2**18)
    windows = random_windows(rng, *rows[:2])
    return exactly(
        lambda x, **options: jax_topk.top_k(x, **options),
        oracle.top_k,
        lambda rng: {"x": rows.draw(rng), **windows(rng)},
        k=spread(rng, rows.n),
        mode=pick(rng, ["largest", "smallest"]),
        sorted=pick(rng, [True, False]),
    )


def top_k_mask(rng):
    rows = random_rows(rng, 2**18)
    windows = random_windows(rng, *rows[:2])

    def draw(rng):
        k = np.array([spread(rng, rows.n) for _ in range(rows.count)], np.int32)
        return {"x": rows.draw(rng), "k": k, **windows(rng)}

    return exactly(lambda x, **options: jax_topk.top_k_mask(x, **options), oracle.top_k_mask, draw)


def merge_top_k(rng):
    first = random_rows(rng, 2**15)
    second = first._replace(n=spread(rng, 2 * first.n))

    def draw(rng):
        end = spread(rng, 2**31 - 1)
        return {
            name: (rows.draw(rng), rng.integers(-end // 9, end, rows[:2], np.int32))
            for name, rows in (("a", first), ("b", second))
        }

    k, mode = spread(rng, first.n + second.n), pick(rng, ["largest", "smallest"])
    return exactly(jax_topk.merge_top_k, oracle.merge_top_k, draw, k=k, mode=mode)


def max_over_ranks(rng):
    rows = random_rows(rng, 2**18)
    return exactly(
        lambda x, **options: jax_topk.max_over_ranks(x, **options),
        test_max_over_ranks.expected,
        lambda rng: {"x": rows.draw(rng)},
        axis=pick(rng, [0, 1]),
    )


def random_requests(rng):
    """A function that draws logits and their settings."""
    rows = random_rows(rng, 2**18, FLOATS)
    names = ["temperature", *(name for name in ("top_k", "top_p", "min_p") if rng.integers(2))]
    shape = pick(rng, [(), rows.count])

    def draw(rng):
        choices = {
            "temperature": np.array([0, 0.3, 0.3, 1, 1, 2], F32),
            "top_k": np.array([0, 50, spread(rng, rows.n)], np.int32),
            "top_p": np.array([0.2, 0.9, 1], F32),
            "min_p": np.array([0, 0.1], F32),
        }
        return rows.draw(rng, KINDS[2:]), {name: rng.choice(choices[name], shape) for name in names}

    return draw


def sample(rng):
    requests = random_requests(rng)

    def function(key, logits, **options):
        filtered = jax_topk.filter_logits(logits, **options)
        noisy = filtered + jax.random.gumbel(key, logits.shape)
        tokens = jax_topk.sample(key, logits, **options)
        return filtered, noisy.max(1), noisy[np.arange(len(tokens)), tokens]

    def draw(rng):
        x, settings = requests(rng)

        def check(got):
            filtered, luckiest, drawn = got
            check_filtered(filtered, x, **settings)
            np.testing.assert_allclose(drawn, luckiest, ROUNDING, ROUNDING)

        return {"key": rng.integers(2**32, size=2, dtype="u4"), "logits": x, **settings}, check

    return Shape(function, draw, ROUNDING)


def log_probs(rng):
    requests, num_top = random_requests(rng), spread(rng, 40)

    def function(logits, tokens, **options):
        chances = jax_topk.log_probs(logits, tokens, num_top=num_top, **options)
        return chances, jax_topk.filter_logits(logits, **options)

    def draw(rng):
        x, settings = requests(rng)
        tokens = rng.integers(-1, x.shape[1] + 1, len(x), np.int32)

        def check(got):
            check_filtered(got[1], x, **settings)
            check_log_probs(got[0], x, tokens, got[1] > -np.inf, settings["temperature"])

        return {"logits": x, "tokens": tokens, **settings}, check

    return Shape(function, draw, ROUNDING)


def top_k_dot(rng):
    n, heads = spread(rng, 2**17), pick(rng, [None, None, spread(rng, 8)])
    count, depth = spread(rng, 300 // (heads or 1)), 8 * spread(rng, 20)
    has_bias, windows = rng.random() < 0.5, random_windows(rng, count, n)
    dtype, precision = pick(rng, [BF16, BF16, np.float32]), "highest"
    if rng.random() < 0.2:  # Enough for Hopper's CUDA kernel. TF32 holds these entries exactly.
        count, depth = 1000 + spread(rng, 4000), 8 * (64 + spread(rng, 64))
        n, heads, precision, windows = 7_000_000 // count, None, None, lambda _: {}

    def draw(rng):
        data = {"seed": new_seed(rng), "most": spread(rng, 30)}
        arrays = search_oracle.make_search(count, n, depth, heads, has_bias, dtype, **data)
        return arrays | windows(rng)

    static = {"k": spread(rng, min(n, 3000)), "sorted": pick(rng, [True, False])}
    search = functools.partial(jax_topk.top_k_dot, precision=precision)
    return exactly(search, search_oracle.top_k_dot, draw, **static)


def route(rng):
    rows = random_rows(rng, 1024, FLOATS)
    static = {"k": spread(rng, min(128, rows.n)), "score": pick(rng, ["softmax", "sigmoid"])}

    def draw(rng):
        x = rows.draw(rng, FINITE_KINDS)
        return {"logits": x}, lambda got: check_route(got, x, **static)

    return Shape(functools.partial(jax_topk.route, **static), draw, ROUNDING)


def dispatch(rng):
    rows, count, k = random_rows(rng, 2**12), spread(rng, 512), spread(rng, 12)

    def draw(rng):
        x = rows.draw(rng)
        experts = rng.integers(-1, spread(rng, count + 1), (len(x), k), np.int32)
        return {"x": x, "experts": experts}, lambda got: check_dispatch(got, x, experts, count)

    return Shape(functools.partial(jax_topk.dispatch, num_experts=count), draw)


def quantize(rng):
    rows = random_rows(rng, 2**13, FLOATS)
    element, rounding = pick(rng, list(float_oracle.ELEMENTS)), pick(rng, ["ceil", "floor"])
    if element == "e2m1":  # Two share a byte.
        rows = rows._replace(n=rows.n + rows.n % 2)

    def function(x, **options):
        quantised = mx.quantize(x, mx.Format(element, rounding), **options)
        return quantised, mx.dequantize(quantised, **options)

    def draw(rng):
        x = rows.draw(rng, KINDS[2:])

        def check(got):
            data, scales = float_oracle.quantize(x, element, rounding)
            oracle.assert_same_bits(got[0].data, data)
            oracle.assert_same_bits(oracle.raw(got[0].scales), scales)
            np.testing.assert_array_equal(got[1], float_oracle.dequantize(data, scales))

        return {"x": x}, check

    return Shape(function, draw)


def reduce_grouped(rng):
    options = {name: pick(rng, values) for name, values in reductions.CHOICES.items()}
    sizes = {"rows": spread(rng, 300), "tokens": spread(rng, 300), "width": 2 * spread(rng, 600)}
    first = reductions.Reduction(**options | sizes)

    def draw(rng):
        case = dataclasses.replace(first, seed=new_seed(rng))
        return case.operands, functools.partial(test_reduce_grouped.check_result, case)

    return Shape(first.run, draw, ROUNDING)


def reduction_gradients(rng):
    """Of small whole numbers, whose sums are exact in any order."""
    rows, tokens, slots, width = (spread(rng, most) for most in (2**12, 300, 12, 600))

    def function(x, indices, weights, dy, **options):
        def reduce(x, weights):
            return jax_topk.reduce_grouped(x, indices, weights, **options)

        return jax.vjp(reduce, x, weights)[1](dy)

    def right_answer(x, indices, weights, dy):
        is_named, by_x = indices >= 0, np.zeros_like(x)
        np.add.at(by_x, indices[is_named], (weights[..., None] * dy[:, None])[is_named])
        return by_x, np.where(is_named, (x[indices] * dy[:, None]).sum(2), 0)

    def draw(rng):
        shapes = {"x": (rows, width), "weights": (tokens, slots), "dy": (tokens, width)}
        arrays = {name: rng.integers(1, 5, shape).astype(F32) for name, shape in shapes.items()}
        return arrays | {"indices": rng.integers(-1, spread(rng, rows), (tokens, slots), np.int32)}

    return exactly(function, right_answer, draw)


def with_gradients(first, draw_case):
    """The right answer comes with a case's data, so XLA's would save nothing."""

    def function(implementation, operands, dy):
        return first.with_gradients(functools.partial(first.run, implementation), operands, dy)

    def draw(rng):
        case = dataclasses.replace(draw_case(rng), seed=new_seed(rng))
        return {"operands": case.operands, "dy": case.dy}, lambda got: case.check_all(*got)

    return Shape(function, draw, None)


def random_weights(rng):
    """The rows' type, the weights', whether they are transposed, and what their sides divide by."""
    kind = pick(rng, ["bf16", "bf16", "f16", "f32", "e2m1", "e4m3"])
    if kind in ("e2m1", "e4m3"):
        return "bf16", kind, True, 64
    return kind, None, pick(rng, [True, False]), pick(rng, [1, 8, 8, 8])


def grouped_matmul(rng):
    rows, weights, transposed, unit = random_weights(rng)
    groups, count, bias = spread(rng, 80), spread(rng, 6000), pick(rng, [None, "f32", rows])
    depth, width = (unit * spread(rng, 640 // unit) for _ in range(2))

    def draw_case(rng):
        spare = spread(rng, count) - 1
        sizes = rng.multinomial(count - spare, rng.dirichlet([pick(rng, [0.1, 1, 9])] * groups))
        sizes[sizes == 0] = pick(rng, [0, -1])
        return Matmul(rows, weights, tuple(sizes.tolist()), spare, depth, width, transposed, bias)

    return with_gradients(draw_case(rng), draw_case)


def expert_mlp(rng):
    x, matrices, transposed, unit = random_weights(rng)
    sizes = spread(rng, 700), spread(rng, 8), 1 + spread(rng, 40)
    sides = (unit * (15 // unit + spread(rng, 384 // unit)) for _ in range(2))
    is_pair, bias = pick(rng, [True, False]), pick(rng, [None, "f32", x])
    layer = Layer(x, matrices, *sizes, *sides, is_pair, transposed, bias)
    return with_gradients(layer, lambda _: layer)


MAKERS = [top_k] * 12 + [top_k_mask, sample] * 3 + [merge_top_k, max_over_ranks, route] * 2
MAKERS += [log_probs, top_k_dot, dispatch, quantize, reduce_grouped] * 2
MAKERS += [reduction_gradients, grouped_matmul, expert_mlp]
