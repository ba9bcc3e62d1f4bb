"""Times compiled calls on the default device, in microseconds.

On a GPU, a call's time is the sum of its kernels' durations, from the profiler, plus one
microsecond for each launch after the first, with the L2 cache emptied before it. Elsewhere it is
the wall time. Either way it is the median of several runs.
"""

import concurrent.futures
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Call = Callable[[], Any]

_FLUSH_BYTES = 128 << 20  # More than any GPU's L2 cache.
_RUN_WORDS = 1024


def machine() -> str:
    device = jax.devices()[0]
    kind = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return f"{kind}, jax {jax.__version__}"


def written(time: float | None) -> str:
    return "does not fit" if time is None else f"{time:.{int(time < 100)}f}"


def raft_options() -> dict[str, bool] | None:
    """Those under which lax.top_k uses RAFT for long rows. From jax 0.12 it needs none."""
    if jax.default_backend() == "gpu" and (0, 11, 2) <= jax.__version_info__ < (0, 12):
        return {"xla_gpu_experimental_enable_raft_for_stable_topk": True}
    return None


def compiled_call(function: Callable[..., Any], *arguments: Any, options: Any = None) -> Call:
    return functools.partial(jax.jit(function).lower(*arguments).compile(options), *arguments)


def _words(nbytes: int) -> jax.Array:
    runs = max(1, nbytes // 4 // _RUN_WORDS)
    return jax.device_put(np.arange(runs * _RUN_WORDS, dtype=np.uint32).reshape(runs, _RUN_WORDS))


def floor_call(nbytes: int) -> Call:
    """The memory floor: one kernel that only reads as many bytes as the job must move."""
    if jax.default_backend() != "cpu":
        return compiled_call(lambda words: words.max(1), _words(nbytes))
    # XLA's reductions on a CPU are well short of the memory's speed, and NumPy's are not.
    threads = os.cpu_count() or 1
    parts = np.ones((threads, max(1, nbytes // 4 // threads)), np.uint32)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    return lambda: list(pool.map(np.max, parts))


@functools.cache
def _flush_call() -> Call:
    def flush_cache(words: jax.Array) -> jax.Array:
        return words.min(1)

    return compiled_call(flush_cache, _words(_FLUSH_BYTES))


def wall_time(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return 1e6 * (time.perf_counter() - start)


def kernel_times(calls: Sequence[Call]) -> list[list[float]]:
    """The durations of each call's kernels, on a GPU."""
    flush = _flush_call()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for call in calls:
                jax.block_until_ready(flush())
                jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [
        event
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    runs: list[list[float]] = []
    for event in sorted(events, key=lambda event: event.start_ns):
        if "flush_cache" in str(dict(event.stats).get("hlo_module")):
            runs.append([])
        elif runs:
            runs[-1].append(event.duration_ns / 1000)
    runs = [run for run in runs if run]
    if len(runs) != len(calls):
        raise RuntimeError(f"the profiler saw {len(runs)} of {len(calls)} calls")
    return runs


def measure(calls: Sequence[Call], repeats: int = 5) -> list[float]:
    for call in calls:
        jax.block_until_ready(call())
    runs = [call for call in calls for _ in range(repeats)]
    if jax.default_backend() == "gpu":
        times = [sum(kernels) + len(kernels) - 1 for kernels in kernel_times(runs)]
    else:
        times = list(map(wall_time, runs))
    return [statistics.median(times[i : i + repeats]) for i in range(0, len(times), repeats)]


def top_k_bytes(rows: int, n: int, k: int, dtype: Any) -> int:
    size = jnp.dtype(dtype).itemsize
    return rows * (n * size + k * (size + 4))
