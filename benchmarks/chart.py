"""Draws our times beside plain JAX's and the memory floor."""

from typing import NamedTuple

import numpy as np
from matplotlib import figure, ticker


class Times(NamedTuple):
    floor: float | None
    plain: float | None  # None if it does not fit.
    ours: float


def beside_plain(times: dict[str, Times], machine: str, plain_name: str) -> figure.Figure:
    page = figure.Figure(figsize=(9, 1.3 + 0.26 * len(times)), dpi=90, layout="constrained")
    axes, rows = page.subplots(), range(len(times))
    floor, plain, ours = np.array(list(times.values()), float).T
    axes.hlines(rows, ours, plain, color="0.8", zorder=1)
    if np.isfinite(floor).any():
        label = "only reading the data"
        axes.scatter(floor, rows, marker="|", s=90, color="black", label=label, zorder=3)
    axes.scatter(ours, rows, color="tab:blue", label="jax_topk")
    axes.scatter(plain, rows, color="tab:orange", label=plain_name)
    for row, each in enumerate(times.values()):
        note = f"{each.plain / each.ours:.1f}x" if each.plain else f"{plain_name} does not fit"
        place = max(each.plain or 0, each.ours), row
        axes.annotate(note, place, (8, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlabel=f"microseconds on {machine}", ylim=(len(times) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.margins(x=0.1)
    axes.set_yticks(rows, list(times))
    axes.spines[["top", "right"]].set_visible(False)
    page.legend(loc="outside upper center", ncols=3, frameon=False)
    return page
