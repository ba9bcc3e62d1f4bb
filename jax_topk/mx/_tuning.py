"""The numbers that tune the conversions' Triton kernel."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for


class Tuning(NamedTuple):
    # A larger tile keeps more loads in flight, and leaves fewer programs to share out.
    tile_entries: int = 4096
    warps: int = 4
    max_width: int = 1024


_TABLE = {90: Tuning()}  # Measured on an H100.


def tuning() -> Tuning:
    return tuning_for(_TABLE)
