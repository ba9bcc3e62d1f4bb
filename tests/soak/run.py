"""Compiles each shape once, and judges its answers on one draw of data after another.

The NumPy oracle is too slow to see them all. It judges a shape's first draw, and any later one on
which the device finds that the default and `implementation="xla"` disagree.
"""

import argparse
import collections
import concurrent.futures
import faulthandler
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.soak.shapes import MAKERS

STALL_SECONDS = 120
MAX_GROWTH_BYTES = 16 << 20
REPEATED_SHAPES = 100


class Outcome(NamedTuple):
    operation: str
    right: int  # Draws, up to the first that is wrong.
    by_oracle: int
    last_call: Callable
    fault: str | None


def note_progress():
    faulthandler.dump_traceback_later(STALL_SECONDS, exit=True, file=sys.__stderr__)


def agree(ours, theirs, tolerance):
    if ours.dtype == np.float32 and tolerance:
        return jnp.isclose(ours, theirs, tolerance, tolerance, equal_nan=True).all()
    if jnp.issubdtype(ours.dtype, jnp.floating):
        bits = f"uint{jax.dtypes.itemsize_bits(ours.dtype)}"
        ours, theirs = (lax.bitcast_convert_type(x, jnp.dtype(bits)) for x in (ours, theirs))
    return (ours == theirs).all()


def run_shape(makers, draws, seed):
    make, rng = makers[seed % len(makers)], np.random.default_rng(seed)
    shape, right, judged, fault = make(rng), 0, 0, None
    default = jax.jit(functools.partial(shape.function, implementation=None))

    @jax.jit
    def xla_agrees(got, arrays):
        in_xla = shape.function(**arrays, implementation="xla")
        verdicts = jax.tree.map(functools.partial(agree, tolerance=shape.tolerance), got, in_xla)
        return jnp.array(jax.tree.leaves(verdicts)).all()

    for draw in range(draws):
        note_progress()
        arrays, check = shape.draw(rng)
        arrays = jax.device_put(arrays)
        got = default(**arrays)
        if draw == 0 or shape.tolerance is None or not xla_agrees(got, arrays):
            try:
                check(jax.device_get(got))
            except AssertionError as error:
                fault = (
                    f"{make.__name__} is wrong on draw {draw}; repeat it with --first-seed {seed}"
                )
                error.add_note(fault)
                traceback.print_exception(error)
                break
            judged += 1
        right += 1
    return Outcome(make.__name__, right, judged, functools.partial(default, **arrays), fault)


def memory_in_use():
    """Bytes of this process on the host, and in XLA's pool on the device."""
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return np.array([resident_pages * os.sysconf("SC_PAGE_SIZE"), on_device])


def growth_over_repeats(pool, calls, repeats):
    def repeat(count, call):
        note_progress()
        for _ in range(count):
            jax.block_until_ready(call())

    list(pool.map(functools.partial(repeat, 20), calls))
    before = memory_in_use()
    list(pool.map(functools.partial(repeat, repeats), calls))
    return memory_in_use() - before


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=100, help="of data, for each shape")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument(
        "--repeats", type=int, default=500, help=f"of the first {REPEATED_SHAPES} shapes' calls"
    )
    names = sorted({make.__name__ for make in MAKERS})
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    makers = [make for make in MAKERS if make.__name__ in options.only]
    run = functools.partial(run_shape, makers, options.draws)
    seeds = range(options.first_seed, options.first_seed + options.shapes)
    counts, by_oracle, kept, faults = collections.Counter(), 0, [], []
    try:
        with concurrent.futures.ThreadPoolExecutor(options.threads) as pool:
            for outcome in pool.map(run, seeds):
                counts[outcome.operation] += outcome.right
                by_oracle += outcome.by_oracle
                if outcome.fault:
                    faults.append(outcome.fault)
                if len(kept) < REPEATED_SHAPES:
                    kept.append(outcome.last_call)
            print(
                f"{jax.devices()[0].device_kind}: {counts.total()} cases from {options.threads} "
                f"threads are right, {by_oracle} of them by the oracle: {dict(counts)}"
            )
            host, device = growth_over_repeats(pool, kept, options.repeats)
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(
        f"over {len(kept) * options.repeats} more calls, memory grew by {host} bytes on the "
        f"host and {device} on the device"
    )
    if faults:
        raise AssertionError("\n".join(faults))
    return int(host > MAX_GROWTH_BYTES or device > 0)
