"""Times whole mixture-of-experts layers, router included, on jax_topk and in plain JAX."""

import argparse
from collections.abc import Sequence

from benchmarks import case, timing
from benchmarks.cases.experts import MODELS, Model, Shape, layer_cases


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layer", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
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
    models = {name: MODELS[name] for name in options.only}
    if options.shape:
        models = {"yours": Model("yours", Shape(*options.shape), trains=True)}
    runs = ["ours" if name == "default" else name for name in options.time]
    cases = layer_cases(models, runs, options.dtype)
    print(f"{timing.machine()}; times in microseconds")
    print(" " * 40, *(f"{name:>12}" for name in options.time))
    for name, times in case.measure(cases):
        cells = (f"{timing.written(times[run]):>12}" for run in runs)
        print(f"{cases[name].label:40}", *cells, flush=True)


if __name__ == "__main__":
    main()
