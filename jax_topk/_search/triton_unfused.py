"""A search by XLA's product and top_k, for where XLA has better tiles. The operands are stacked.

top_k puts -0 behind +0. To mend the scores first would take a pass, so a kernel mends the winners,
and reads scores only for a query that has a zero among those. A GPU's arithmetic makes every NaN
0x7FFFFFFF, so NaNs are in order already.
"""

import dataclasses
import math

import jax
import triton
import triton.language as tl

from jax_topk._core import triton as runtime
from jax_topk._core.bits import ceil_power_of_two
from jax_topk._core.stacked import over_stack
from jax_topk._search.groups import select_best
from jax_topk._search.problem import Options, Search, Selection
from jax_topk._search.ranking import with_one_zero_and_one_nan
from jax_topk._search.reference import scores_of
from jax_topk._search.triton_tiles import ranked_bits, store_bits
from jax_topk._search.tuning import mends_winners, tuning


@dataclasses.dataclass(frozen=True)
class Spec:
    rows: int
    n: int
    k: int
    is_sorted: bool
    reads_ends: bool  # Of each query's winners, before the rest.
    height: int
    width: int
    glanced: int  # Winners in a step of the first look at them.


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _are_all_in_order(values: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Whether none of this program's winners is a zero or a NaN."""
    start = tl.program_id(0).to(tl.int64) * (spec.height * spec.k)
    count = tl.minimum(spec.rows * spec.k - start, spec.height * spec.k).to(tl.int32)
    lanes, is_plain = tl.arange(0, spec.glanced), tl.full((spec.glanced,), True, tl.int1)
    for first in range(0, spec.height * spec.k, spec.glanced):
        winners = tl.load(values + start + first + lanes, first + lanes < count, other=1.0)
        is_plain &= tl.abs(winners) > 0
    return tl.min(is_plain.to(tl.int32)) == 1


@triton.jit
def jax_topk_mend_zeros(
    scores: tl.tensor,
    found_values: tl.tensor,  # These become the next two, and are reached through those.
    found_indices: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """The right number of zeros have won. They must be the first ones, whatever their signs."""
    rows = tl.program_id(0).to(tl.int64) * spec.height + tl.arange(0, spec.height)[:, None]
    lanes, is_doubtful = tl.arange(0, spec.width)[None, :], rows < spec.rows
    if spec.reads_ends:
        best = tl.load(values + rows * spec.k, is_doubtful)
        last = tl.load(values + rows * spec.k + (spec.k - 1), is_doubtful)
        is_doubtful &= (best != best) | (last <= 0)
        if tl.max(is_doubtful.to(tl.int32)) == 0:
            return
    if _are_all_in_order(values, spec):
        return
    ahead, zeros = tl.zeros(rows.shape, tl.int32), tl.zeros(rows.shape, tl.int32)
    for first in range(0, spec.k, spec.width):
        places, live = rows * spec.k + first + lanes, is_doubtful & (first + lanes < spec.k)
        winners = tl.load(values + places, live, other=-1.0)
        store_bits(values + places, ranked_bits(winners), (winners == 0) | (winners != winners))
        ahead, zeros = ahead + _count(~(winners <= 0)), zeros + _count(winners == 0)
    place, end = ahead, ahead + zeros
    if not spec.is_sorted:  # The others lie among the zeros, unless every zero has won.
        place = tl.where((zeros > 0) & (end == spec.k), 0, end)
        tl.debug_barrier()
    while (tl.max(end - place) > 0) & (tl.min(lanes) < spec.n):
        own = tl.load(scores + rows * spec.n + lanes, (place < end) & (lanes < spec.n), other=-1.0)
        wins = (own == 0) & (tl.cumsum((own == 0).to(tl.int32), 1) <= zeros)
        zeros -= _count(wins)
        if not spec.is_sorted:
            wins |= ~(own <= 0)
        slots = rows * spec.k + place + tl.cumsum(wins.to(tl.int32), 1) - 1
        tl.store(indices + slots, lanes, wins)
        if not spec.is_sorted:
            store_bits(values + slots, ranked_bits(own), wins)
        place, lanes = place + _count(wins), lanes + spec.width


def mended(scores: jax.Array, found: Selection, is_sorted: bool) -> Selection:
    """`found` is top_k of `scores`."""
    (values, indices), tuned = found, tuning()
    n, k = scores.shape[-1], values.shape[-1]
    width = min(ceil_power_of_two(-(-n // tuned.mending_steps)), tuned.mended_entries)
    height = tuned.mended_entries // width
    glanced = min(ceil_power_of_two(height * k), tuned.glanced_winners)
    reads_ends = is_sorted and k > tuned.max_winners_at_a_glance
    spec = Spec(values.size // k, n, k, is_sorted, reads_ends, height, width, glanced)
    values, indices = runtime.launch(
        jax_topk_mend_zeros,
        [scores, values, indices],
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in found],
        programs=-(-spec.rows // spec.height),
        warps=4,
        spec=spec,
        in_place=2,
    )
    return values, indices


def search_unfused(search: Search, options: Options) -> Selection:
    """Of one chunk with no heads, windows or bias."""
    scores = over_stack(lambda one: scores_of(one, options.precision), search)
    if not mends_winners(math.prod(scores.shape[:-1]), scores.shape[-1]):
        return select_best(with_one_zero_and_one_nan(scores), options)
    return mended(scores, select_best(scores, options), options.is_sorted)
