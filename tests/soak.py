"""Runs random shapes and kinds of data against the oracles, from several threads: `make soak`.

It fails on a wrong answer, on a hang, or if memory grows while compiled calls are repeated.
"""

import argparse
import collections
import concurrent.futures
import faulthandler
import functools
import gc
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import jax_topk
from tests.support import oracle, search_oracle
from tests.support.expert_cases import Layer, Matmul
from tests.support.inputs import BF16, KINDS, NATIVE_TYPES, make_rows
from tests.support.moe_oracle import check_dispatch, check_route
from tests.support.sampling_oracle import check_filtered, check_log_probs

STALL_SECONDS = 120
MAX_GROWTH_BYTES = 16 << 20


def spread(rng, most):
    """From 1 to `most`, with each power of two as likely as the next."""
    return int(np.exp(rng.random() * np.log(most + 1)))


def random_rows(rng, max_n, types=NATIVE_TYPES, kinds=KINDS):
    n = spread(rng, max_n)
    shape = spread(rng, min(300, max_n // n + 3)), n
    return make_rows(rng.choice(kinds), shape, types[rng.integers(len(types))], rng.integers(2**31))


def random_windows(rng, x):
    bounds = rng.integers(-x.shape[1] // 4 - 1, x.shape[1] + 2, (2, len(x)), np.int32)
    return {
        name: b
        for name, b in zip(("starts", "lengths"), bounds, strict=True)
        if rng.random() < 0.25
    }


# Each case is a function, its array arguments by name, and a check of its result.


def top_k_case(rng):
    x = random_rows(rng, 2**22 if rng.random() < 0.1 else 2**18)
    mode, is_sorted = rng.choice(["largest", "smallest"]), bool(rng.integers(2))
    static = {"k": spread(rng, x.shape[1]), "mode": str(mode), "sorted": is_sorted}
    windows = random_windows(rng, x)
    want = oracle.top_k(x, **static, **windows)
    check = functools.partial(
        jax.tree.map, lambda want, got: oracle.assert_same_bits(got, want), want
    )
    return functools.partial(jax_topk.top_k, **static), {"operand": x, **windows}, check


def mask_case(rng):
    x = random_rows(rng, 2**18)
    arrays = {
        "k": np.array([spread(rng, x.shape[1]) for _ in x], np.int32),
        **random_windows(rng, x),
    }
    check = functools.partial(oracle.assert_same_bits, want=oracle.top_k_mask(x, **arrays))
    return jax_topk.top_k_mask, {"operand": x, **arrays}, check


def random_request(rng):
    x = random_rows(rng, 2**18, NATIVE_TYPES[:3], KINDS[2:])
    choices = {"top_k": [0, 50, spread(rng, x.shape[1])], "top_p": [0.2, 0.9, 1], "min_p": [0, 0.1]}
    choices = {name: values for name, values in choices.items() if rng.integers(2)}
    choices["temperature"] = [0, 0.3, 0.3, 1, 1, 2]
    shape = [(), len(x)][rng.integers(2)]
    return x, {
        name: np.array(rng.choice(values, shape), "i4" if name == "top_k" else "f4")
        for name, values in choices.items()
    }


def filter_case(rng):
    x, settings = random_request(rng)
    return (
        jax_topk.filter_logits,
        {"logits": x, **settings},
        lambda got: check_filtered(got, x, **settings),
    )


def log_probs_case(rng):
    (x, settings), num_top = random_request(rng), spread(rng, 40)
    tokens = rng.integers(-1, x.shape[1] + 1, len(x), np.int32)

    def function(logits, tokens, **settings):
        chances = jax_topk.log_probs(logits, tokens, num_top=num_top, **settings)
        return chances, jax_topk.filter_logits(logits, **settings)

    def check(got):
        check_filtered(got[1], x, **settings)
        check_log_probs(got[0], x, tokens, got[1] > -np.inf, settings["temperature"])

    return function, {"logits": x, "tokens": tokens, **settings}, check


def search_case(rng):
    n, heads = spread(rng, 2**17), rng.choice([None, None, spread(rng, 8)])
    count, depth = spread(rng, 300 // (heads or 1)), 8 * spread(rng, 20)
    arrays = search_oracle.make_search(count, n, depth, heads, rng.random() < 0.5, BF16)
    arrays |= random_windows(rng, np.broadcast_to(0, (count, n)))
    static = {"k": spread(rng, min(n, 3000)), "sorted": bool(rng.integers(2))}
    want = search_oracle.top_k_dot(**arrays, **static)
    return (
        functools.partial(jax_topk.top_k_dot, **static),
        arrays,
        lambda got: jax.tree.map(oracle.assert_same_bits, got, want),
    )


def route_case(rng):
    x = random_rows(rng, 1024, NATIVE_TYPES[:3], ["normal", "few values", "mostly zero"])
    k, score = spread(rng, min(128, x.shape[1])), str(rng.choice(["softmax", "sigmoid"]))
    function = functools.partial(jax_topk.route, k=k, score=score)
    return function, {"logits": x}, lambda got: check_route(got, x, k, score=score)


def dispatch_case(rng):
    x, count = random_rows(rng, 2**12), spread(rng, 512)
    experts = rng.integers(-1, count + 1, (len(x), spread(rng, 12)), np.int32)
    function = functools.partial(jax_topk.dispatch, num_experts=count)
    return (
        function,
        {"x": x, "experts": experts},
        lambda got: check_dispatch(got, x, experts, count),
    )


def expert_case(case):
    def check(got):
        case.check_all(*got)

    def function(operands):
        return case.with_gradients(functools.partial(case.run, None), operands)

    return function, {"operands": case.operands}, check


def random_weights(rng):
    """The rows' type, the weights', whether they are transposed, and what their sides divide by."""
    kind = str(rng.choice(["bf16", "bf16", "f16", "f32", "e2m1", "e4m3"]))
    if kind in ("e2m1", "e4m3"):
        return "bf16", kind, True, 64
    return kind, None, bool(rng.integers(2)), int(rng.choice([1, 8, 8, 8]))


def matmul_case(rng):
    rows, weights, transposed, unit = random_weights(rng)
    groups = spread(rng, 80)
    sizes = (*(spread(rng, 6000 // groups) - 2 for _ in range(groups - 1)), spread(rng, 300))
    depth, width = (unit * spread(rng, 640 // unit) for _ in range(2))
    bias = rng.choice([None, "f32", rows])
    spare = spread(rng, 200) - 1
    return expert_case(Matmul(rows, weights, sizes, spare, depth, width, transposed, bias))


def layer_case(rng):
    x, matrices, transposed, unit = random_weights(rng)
    sizes = spread(rng, 700), spread(rng, 8), 1 + spread(rng, 40)
    sides = (unit * (15 // unit + spread(rng, 384 // unit)) for _ in range(2))
    is_pair, bias = bool(rng.integers(2)), rng.choice([None, "f32", x])
    return expert_case(Layer(x, matrices, *sizes, *sides, is_pair, transposed, bias))


CASES = [top_k_case] * 12 + [mask_case] * 4 + [filter_case, route_case, route_case, dispatch_case]
CASES += [matmul_case, layer_case, log_probs_case, search_case]


def name_of(make):
    return make.__name__.removesuffix("_case")


def run_case(cases, seed):
    """Returns the case's name, and the call, compiled and checked."""
    faulthandler.dump_traceback_later(STALL_SECONDS, exit=True, file=sys.__stderr__)
    make = cases[seed % len(cases)]
    function, arrays, check = make(np.random.default_rng(seed))
    call = functools.partial(jax.jit(function), **jax.device_put(arrays))
    try:
        check(jax.device_get(call()))
    except AssertionError as error:
        raise AssertionError(
            f"seed {seed} gives a wrong answer; repeat it with --first-seed"
        ) from error
    return name_of(make), call


def memory_in_use():
    """Bytes of this process on the host, and in XLA's pool on the device."""
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return np.array([resident_pages * os.sysconf("SC_PAGE_SIZE"), on_device])


def growth_over_repeats(pool, calls, repeats):
    def repeat(count, call):
        faulthandler.dump_traceback_later(STALL_SECONDS, exit=True, file=sys.__stderr__)
        for _ in range(count):
            jax.block_until_ready(call())

    list(pool.map(functools.partial(repeat, 20), calls))
    before = memory_in_use()
    list(pool.map(functools.partial(repeat, repeats), calls))
    return memory_in_use() - before


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=500, help="of each of the first 100 cases")
    names = sorted(set(map(name_of, CASES)))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args(arguments)
    run = functools.partial(run_case, [make for make in CASES if name_of(make) in options.only])
    counts, kept = collections.Counter(), []
    try:
        with concurrent.futures.ThreadPoolExecutor(options.threads) as pool:
            for name, call in pool.map(
                run, range(options.first_seed, options.first_seed + options.cases)
            ):
                counts[name] += 1
                if len(kept) < 100:
                    kept.append(call)
            print(
                f"{jax.devices()[0].device_kind}: {options.cases} cases from {options.threads} "
                f"threads are right: {dict(counts)}"
            )
            host, device = growth_over_repeats(pool, kept, options.repeats)
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(
        f"over {len(kept) * options.repeats} more calls, memory grew by {host} bytes on the "
        f"host and {device} on the device"
    )
    return int(host > MAX_GROWTH_BYTES or device > 0)


if __name__ == "__main__":
    sys.exit(main())
