"""Times random calls of every operation beside plain JAX, and lists those that are slower.

On a GPU a call may take 1.1 times as long, plus 3 microseconds. A CPU's times vary much more.
"""

import argparse
import concurrent.futures
import functools
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
from tqdm import tqdm

from benchmarks import timing
from benchmarks.random_calls import OPERATIONS, Draws


class Allowance(NamedTuple):
    factor: float
    microseconds: float


ON_A_GPU, ON_A_CPU = Allowance(1.1, 3), Allowance(1.5, 100)
CALLS_AT_ONCE = 32  # They are compiled in parallel, and their arrays are all in memory.
TURNS = 7  # A suspect is timed again, by turns with plain JAX, so that a busy moment slows both.


class Timed(NamedTuple):
    description: str
    ours: float
    plain: float

    def is_cliff(self, allowed: Allowance) -> bool:
        return self.ours > allowed.factor * self.plain + allowed.microseconds


def prepare(name: str, number: int, seed: int, most_entries: int) -> tuple[str, list[timing.Call]]:
    call = OPERATIONS[name](Draws([seed, number, *name.encode()], most_entries))
    with jax.enable_x64(any(x.itemsize == 8 for x in jax.tree.leaves(call.arguments))):
        arguments = jax.device_put(call.arguments)
        calls = [timing.compiled_call(function, *arguments) for function in (call.ours, call.plain)]
    return f"{name} {number}: {call.description}", calls


def _in_turns(description: str, pair: list[timing.Call]) -> Timed:
    times = timing.measure(pair * TURNS)
    return Timed(description, statistics.median(times[::2]), statistics.median(times[1::2]))


def measure(
    name: str, numbers: Sequence[int], seed: int, most_entries: int, allowed: Allowance
) -> list[Timed]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        one = functools.partial(prepare, name, seed=seed, most_entries=most_entries)
        descriptions, pairs = zip(*pool.map(one, numbers), strict=True)
    with jax.enable_x64():  # Or else 64-bit arguments would be narrowed.
        times = timing.measure([call for pair in pairs for call in pair])
        first = map(Timed, descriptions, times[::2], times[1::2])
        return [
            _in_turns(timed.description, pair) if timed.is_cliff(allowed) else timed
            for timed, pair in zip(first, pairs, strict=True)
        ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=CALLS_AT_ONCE, help="for each operation")
    parser.add_argument("--most-entries", type=int, help="in one array (default: by the device)")
    parser.add_argument("--all", action="store_true", help="list every call")
    options = parser.parse_args(arguments)
    is_cpu = jax.default_backend() == "cpu"
    allowed = ON_A_CPU if is_cpu else ON_A_GPU
    most_entries = options.most_entries or 2 ** (21 if is_cpu else 25)
    print(f"{timing.machine()}; times in microseconds")
    cliffs, numbers = 0, range(options.calls)
    for name in tqdm(options.only, leave=False, disable=None):
        timed = [
            each
            for first in numbers[::CALLS_AT_ONCE]
            for each in measure(
                name, numbers[first:][:CALLS_AT_ONCE], options.seed, most_entries, allowed
            )
        ]
        for each in timed:
            cliffs += (is_cliff := each.is_cliff(allowed))
            if is_cliff or options.all:
                verdict = "CLIFF" if is_cliff else "fine "
                tqdm.write(
                    f"{verdict} {each.ours:9.1f} against {each.plain:9.1f}  {each.description}"
                )
        lead = statistics.geometric_mean(each.plain / each.ours for each in timed)
        tqdm.write(f"{name}: {lead:.1f} times as fast as plain JAX, in geometric mean")
    print(f"{cliffs} cliffs among {len(options.only) * options.calls} calls")
    return 1 if cliffs else 0


if __name__ == "__main__":
    sys.exit(main())
