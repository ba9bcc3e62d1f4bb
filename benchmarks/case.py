"""A case is one row of a table: several ways to do one job, timed side by side."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import timing

Function = Callable[..., Any]
Arguments = Callable[[], tuple[Any, ...]]  # It is traced, so listing the cases makes no array.
Times = dict[str, float | None]  # None for what does not fit in memory.


class Run(NamedTuple):
    function: Function
    arguments: Arguments
    compiler_options: dict[str, Any] | None = None


class Case(NamedTuple):
    label: str
    runs: dict[str, Run]
    floor_bytes: int | None = None  # By default, the arguments and results of "ours".
    has_floor: bool = True
    uses_x64: bool = False


def beside_plain(
    label: str, ours: Function, plain: Function, arguments: Arguments, **more: Any
) -> Case:
    return Case(label, {"plain": Run(plain, arguments), "ours": Run(ours, arguments)}, **more)


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def integers(low: int, end: int, *shape: int) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, low, end, jnp.int32)


def with_gradients(function: Function, *places: int) -> Function:
    """For the arguments at those places. The result serves as its own gradient."""

    def step(*arguments: Any) -> Any:
        def of_moving(moving: dict[int, Any]) -> Any:
            return function(*(moving.get(i, x) for i, x in enumerate(arguments)))

        y, pull_back = jax.vjp(of_moving, {i: arguments[i] for i in places})
        return y, pull_back(y)

    return step


def bytes_moved(run: Run) -> int:
    def bits(dtype: Any) -> int:
        return 4 if dtype == jnp.float4_e2m1fn else 8 * dtype.itemsize

    types = jax.eval_shape(run.arguments)
    arrays = jax.tree.leaves((types, jax.eval_shape(run.function, *types)))
    return sum(array.size * bits(array.dtype) // 8 for array in arrays)


def _if_it_fits(attempt: Callable[[], Any]) -> Any:
    try:
        return attempt()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def _compile(case: Case) -> tuple[dict[Arguments, Any], dict[str, Any]]:
    with jax.enable_x64(case.uses_x64):
        arguments = {run.arguments for run in case.runs.values()}
        makers = {each: timing.compiled_call(each) for each in arguments}
        programs = {}
        for name, run in case.runs.items():
            lowered = jax.jit(run.function).lower(*jax.eval_shape(run.arguments))
            programs[name] = _if_it_fits(functools.partial(lowered.compile, run.compiler_options))
    return makers, programs


def _time(case: Case, makers: dict[Arguments, Any], programs: dict[str, Any]) -> Times:
    with jax.enable_x64(case.uses_x64):
        arrays = {arguments: make() for arguments, make in makers.items()}
        calls = {}
        if case.has_floor:
            calls["floor"] = timing.floor_call(case.floor_bytes or bytes_moved(case.runs["ours"]))
        for name, program in programs.items():
            call = program and functools.partial(program, *arrays[case.runs[name].arguments])
            if call and _if_it_fits(functools.partial(timing.wall_time, call)):
                calls[name] = call
        times = timing.measure(list(calls.values()))
    return dict.fromkeys(case.runs) | dict(zip(calls, times, strict=True))


def measure(cases: Mapping[str, Case]) -> Iterator[tuple[str, Times]]:
    """All are compiled first, in parallel. Then one case's arrays are in memory at a time."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = list(pool.map(_compile, cases.values()))
    for (name, case), parts in zip(cases.items(), compiled, strict=True):
        # XLA tunes a product on arrays of its size, and other threads may have left no room.
        parts = parts if all(parts[1].values()) else _compile(case)
        yield name, _time(case, *parts)
