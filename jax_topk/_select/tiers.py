"""How far to rank a row, where its k is data and only XLA's top-k of a static k is at hand."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_topk._core.bits import ceil_power_of_two
from jax_topk._select.tuning import FIRST_TIER, MIN_EAGER_BOUND, MIN_TIER_STEP, ROW_OVER_LAST_TIER


def static_bound(counts: jax.Array | np.ndarray, operand: jax.Array, n: int) -> int:
    """A bound on counts that are cut to `n`. Eager calls round it up, to share compilations."""
    if not isinstance(counts, np.ndarray):
        return n
    max_k = int(counts.max(initial=0))
    if max_k > 1 and not isinstance(operand, jax.core.Tracer):
        max_k = ceil_power_of_two(max(max_k, MIN_EAGER_BOUND))
    return min(max_k, n)


def tiers_for(n: int, is_split: bool) -> list[int]:
    """Ascending bounds, ending in `n`. Devices would have to talk to agree on any but that one."""
    tiers = [n]
    for tier in () if is_split else (n // ROW_OVER_LAST_TIER, FIRST_TIER):
        if FIRST_TIER <= tier <= tiers[0] // MIN_TIER_STEP:
            tiers.insert(0, tier)
    return tiers


def in_lowest_tier(counts: jax.Array, tiers: list[int], function: Callable[[int], Any]) -> Any:
    """`function(max_k)`, for the least of `tiers` that no count exceeds, or else the last."""
    if len(tiers) == 1:
        return function(tiers[0])
    place = (counts.max(initial=0) > np.array(tiers[:-1], np.int32)).sum()
    return lax.switch(place, [lambda tier=tier: function(tier) for tier in tiers])
