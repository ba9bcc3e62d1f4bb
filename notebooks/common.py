"""What the notebooks share: the device's name, the plots' style, and timing."""

import os
import time
from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np


def begin() -> str:
    """Returns the device's name, for the plots' titles."""
    plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
    device = jax.devices()[0]
    name = f"a CPU with {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
    print(f"These outputs were made on {name}, with jax {jax.__version__}.")
    return name


def microseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Wall time for a call. Calls are queued in runs, so that a GPU need not wait for Python."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([function(*arguments) for _ in range(calls)])
        return (time.perf_counter() - start) / calls

    run(1)  # Compiles.
    calls = int(np.clip(0.05 / run(1), 1, 100))
    return 1e6 * min(run(calls) for _ in range(3))


def plot_times(times: dict[str, float], title: str) -> None:
    _, ax = plt.subplots(figsize=(8, 0.9 + 0.35 * len(times)))
    ax.bar_label(ax.barh(list(times), list(times.values())), fmt="{:,.0f}", padding=4)
    ax.set(xlim=(0, 1.15 * max(times.values())), xlabel="wall time, µs", title=title)
    ax.invert_yaxis()
    plt.show()
