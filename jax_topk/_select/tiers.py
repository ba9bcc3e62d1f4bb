"""How far to rank a row, where its k is data and only XLA's top-k of a static k is at hand."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_topk._core.bits import ceil_power_of_two

# Each tier is one more top-k to compile, so there are two below the whole row, and none is kept
# within `_MIN_STEP` times of the next.
_FIRST_TIER, _ROW_OVER_LAST_TIER, _MIN_STEP = 128, 16, 4
# A larger bound shares more compilations among eager calls, and ranks more than they need.
_MIN_EAGER_BOUND = 8


def static_bound(counts: jax.Array | np.ndarray, operand: jax.Array, n: int) -> int:
    """A bound on counts that are cut to `n`. Eager calls round it up, to share compilations."""
    if not isinstance(counts, np.ndarray):
        return n
    most = int(counts.max(initial=0))
    if most > 1 and not isinstance(operand, jax.core.Tracer):
        most = ceil_power_of_two(max(most, _MIN_EAGER_BOUND))
    return min(most, n)


def tiers_for(n: int, is_split: bool) -> list[int]:
    """Ascending bounds, ending in `n`. Devices would have to talk to agree on any but that one."""
    tiers = [n]
    for tier in () if is_split else (n // _ROW_OVER_LAST_TIER, _FIRST_TIER):
        if _FIRST_TIER <= tier <= tiers[0] // _MIN_STEP:
            tiers.insert(0, tier)
    return tiers


def in_lowest_tier(counts: jax.Array, tiers: list[int], function: Callable[[int], Any]) -> Any:
    """`function(most)`, for the least of `tiers` that no count exceeds, or else the last."""
    if len(tiers) == 1:
        return function(tiers[0])
    place = (counts.max(initial=0) > np.array(tiers[:-1], np.int32)).sum()
    return lax.switch(place, [lambda tier=tier: function(tier) for tier in tiers])
