"""Times every operation but top_k beside its plain XLA reference and the memory floor."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

import jax_topk
from benchmarks import timing
from jax_topk import mx

# A function that takes `implementation=`, and its arguments.
Case = tuple[Callable[..., Any], tuple[Any, ...]]


def normal(shape: tuple[int, ...], dtype: str = "bfloat16") -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def combine(
    tokens: int, k: int, n: int, *, stored: mx.Format | None = None, **options: Any
) -> Case:
    """The end of a mixture-of-experts layer: every row belongs to one token."""
    x: Any = normal((tokens * k, n))
    x = mx.quantize(x, stored) if stored else x
    indices = jax.random.permutation(jax.random.key(0), tokens * k).reshape(tokens, k)
    arguments = x, indices, normal((tokens, k), "float32")
    return functools.partial(jax_topk.reduce_grouped, **options), arguments


def decode_features(tokens: int, k: int, features: int, n: int) -> Case:
    """A sparse autoencoder's decoder, where a few features are active for most tokens."""
    skewed = features * jax.random.uniform(jax.random.key(0), (tokens, k)) ** 4
    arguments = normal((features, n)), skewed.astype(jnp.int32), normal((tokens, k), "float32")
    return jax_topk.reduce_grouped, arguments


def split_k() -> Case:
    function = functools.partial(
        jax_topk.reduce_grouped,
        split_axis=0,
        activation=jax_topk.swiglu_interleaved(1.702, 7.0, 1.0),
        out_type=mx.Format("e4m3"),
    )
    return function, (normal((4, 4096, 5760), "float32"),)


def backward(case: Case) -> Case:
    function, arguments = case

    def pull_back(x: Any, indices: Any, weights: Any, dy: Any, **options: Any) -> Any:
        return jax.vjp(lambda x, w: function(x, indices, w, **options), x, weights)[1](dy)

    return pull_back, (*arguments, normal(jax.eval_shape(function, *arguments).shape))


def router(tokens: int, experts: int, **options: Any) -> Case:
    def route(logits: jax.Array, bias: jax.Array, **choice: Any) -> Any:
        biased: Any = {"selection_bias": bias} if options else {}
        return jax_topk.route(logits, 8, **biased, **options, **choice)

    return route, (normal((tokens, experts), "float32"), normal((experts,), "float32") / 10)


def deepseek_router(tokens: int) -> Case:
    return router(tokens, 256, score="sigmoid", num_groups=8, top_groups=4)


def dispatch(tokens: int, width: int = 7168) -> Case:
    experts = jax_topk.top_k(normal((tokens, 256), "float32"), 8)[1]
    return functools.partial(jax_topk.dispatch, num_experts=256), (normal((tokens, width)), experts)


def mask(rows: int, n: int, most: int) -> Case:
    k = jax.random.randint(jax.random.key(0), (rows,), 1, most)
    return jax_topk.top_k_mask, (normal((rows, n), "float32"), k)


def sampler(rows: int, *, temperature: float = 1, top_k: int = 0, draws: bool = True) -> Case:
    def run(key: jax.Array, logits: jax.Array, top_k: jax.Array, **choice: Any) -> jax.Array:
        function: Any = functools.partial(jax_topk.sample, key) if draws else jax_topk.filter_logits
        return function(logits, temperature=temperature, top_k=top_k, top_p=0.9, **choice)

    return run, (
        jax.random.PRNGKey(0),
        3 * normal((rows, 151936), "float32"),
        jnp.full(rows, top_k),
    )


CASES: dict[str, Callable[[], Case]] = {
    "combine-decode": lambda: combine(32, 8, 7168),
    "combine-deepseek-v3": lambda: combine(8192, 8, 7168),
    "combine-gpt-oss": lambda: combine(8192, 4, 2880),
    "combine-mxfp8-in": lambda: combine(8192, 8, 7168, stored=mx.Format("e4m3")),
    "combine-mxfp4-in": lambda: combine(8192, 8, 7168, stored=mx.Format("e2m1")),
    "combine-mxfp8-out": lambda: combine(8192, 4, 2880, out_type=mx.Format("e4m3")),
    "split-k-swiglu-mxfp8-out": split_k,
    "backward-decode": lambda: backward(combine(32, 8, 7168)),
    "backward-deepseek-v3": lambda: backward(combine(8192, 8, 7168)),
    "backward-gpt-oss": lambda: backward(combine(8192, 4, 2880)),
    "backward-autoencoder": lambda: backward(decode_features(4096, 32, 16384, 2048)),
    "quantize-mxfp8": lambda: (mx.quantize, (normal((16384, 7168)),)),
    "quantize-mxfp4": lambda: (
        functools.partial(mx.quantize, format=mx.Format("e2m1")),
        (normal((16384, 7168)),),
    ),
    "dequantize-mxfp4": lambda: (
        functools.partial(mx.dequantize, dtype=jnp.bfloat16),
        (mx.quantize(normal((16384, 7168)), mx.Format("e2m1")),),
    ),
    "max-over-8-ranks": lambda: (jax_topk.max_over_ranks, (normal((8, 4096, 4096)),)),
    "max-over-64-ranks": lambda: (jax_topk.max_over_ranks, (normal((64, 2**20), "float32"),)),
    "route-qwen3-decode": lambda: router(128, 128),
    "route-qwen3": lambda: router(65536, 128),
    "route-deepseek-v3-decode": lambda: deepseek_router(128),
    "route-deepseek-v3": lambda: deepseek_router(65536),
    "dispatch-decode": lambda: dispatch(32),
    "dispatch-deepseek-v3": lambda: dispatch(8192),
    "dispatch-narrow": lambda: dispatch(65536, 512),
    "mask-vocabulary": lambda: mask(64, 151936, 1000),
    "mask-autoencoder": lambda: mask(4096, 16384, 128),
    "mask-router": lambda: mask(65536, 256, 16),
    "mask-any-k": lambda: mask(64, 151936, 151936),
    "sample-1-top-k": lambda: sampler(1, top_k=50),
    "sample-256-top-k": lambda: sampler(256, top_k=50),
    "sample-1-top-p": lambda: sampler(1),
    "sample-256-top-p": lambda: sampler(256),
    "sample-256-flat": lambda: sampler(256, temperature=3),
    "filter-256-top-p": lambda: sampler(256, draws=False),
}


def bytes_of(tree: Any) -> int:
    def bits(dtype: Any) -> int:
        return 4 if dtype == jnp.float4_e2m1fn else 8 * dtype.itemsize

    return sum(array.size * bits(array.dtype) // 8 for array in jax.tree.leaves(tree))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help=f"parts of: {', '.join(CASES)}")
    parts = parser.parse_args(arguments).only
    if not (names := [name for name in CASES if any(part in name for part in parts)]):
        parser.error(f"no case matches; choose from {', '.join(CASES)}")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; times in microseconds")
    print(f"{'case':26} {'floor':>9} {'xla':>9} {'default':>9} {'over floor':>10}")
    for name in tqdm(names, leave=False):
        function, operands = CASES[name]()
        calls = [
            timing.compiled_call(functools.partial(function, implementation=choice), *operands)
            for choice in ("xla", None)
        ]
        floor_call = timing.floor_call(bytes_of((operands, calls[1]())))
        floor, xla, ours = timing.measure([floor_call, *calls])
        tqdm.write(f"{name:26} {floor:9.1f} {xla:9.1f} {ours:9.1f} {ours / floor:9.2f}x")


if __name__ == "__main__":
    main()
