"""Draws top_k's times beside lax.top_k's and the memory floor."""

from pathlib import Path
from typing import NamedTuple

from matplotlib import figure, ticker


class Times(NamedTuple):
    floor: float
    lax: float
    ours: float


def draw(times: dict[str, Times], device: str, path: Path) -> None:
    page = figure.Figure(figsize=(9, 1.3 + 0.26 * len(times)), layout="constrained")
    axes, rows = page.subplots(), range(len(times))
    floor, lax, ours = zip(*times.values(), strict=True)
    axes.hlines(rows, ours, lax, color="0.8", zorder=1)
    axes.scatter(
        floor, rows, marker="|", s=90, color="black", label="only reading the data", zorder=3
    )
    axes.scatter(ours, rows, color="tab:blue", label="jax_topk.top_k")
    axes.scatter(lax, rows, color="tab:orange", label="lax.top_k")
    for row, each in enumerate(times.values()):
        axes.annotate(
            f"{each.lax / each.ours:.0f}x",
            (each.lax, row),
            (8, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set(xscale="log", xlabel=f"microseconds on {device}", ylim=(len(times) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.margins(x=0.08)
    axes.set_yticks(rows, list(times))
    axes.spines[["top", "right"]].set_visible(False)
    page.legend(loc="outside upper center", ncols=3, frameon=False)
    page.savefig(path, dpi=90)
