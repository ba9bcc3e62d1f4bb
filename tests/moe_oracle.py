"""The right answers for route and dispatch, in NumPy alone."""

import numpy as np
from oracle import assert_same_bits, top_k

ROUNDING = 1e-6


@np.errstate(all="ignore")
def scores_of(logits, score):
    x = logits.astype(np.float64)
    if score == "softmax":
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    return 1 / (1 + np.exp(-x)) if score == "sigmoid" else np.sqrt(np.logaddexp(x, 0))


def _check_choice(chosen, scores, k, groups, top_groups, group_score):
    """Returns whether it could judge: groups within rounding of each other may go either way."""
    if groups:
        ranked = -np.sort(-scores.reshape(groups, -1))
        totals = ranked[:, : 2 if group_score == "top2_sum" else 1].sum(-1)
        order = np.argsort(-totals, kind="stable")
        if (
            top_groups < groups
            and 0 < totals[order[top_groups - 1]] - totals[order[top_groups]] < 4 * ROUNDING
        ):
            return False
        is_in = np.isin(np.arange(len(scores)) // ranked.shape[1], order[:top_groups])
        scores = np.where(is_in, scores, -np.inf)
    want = np.argsort(-scores, kind="stable")[:k]
    np.testing.assert_allclose(scores[chosen], scores[want], rtol=ROUNDING, atol=ROUNDING)
    assert all(
        a == b or scores[a] != scores[b] or gaps_near(scores, scores[a])
        for a, b in zip(chosen, want, strict=True)
    )
    return True


def gaps_near(scores, value):
    """Whether another score is so near that rounding could move the ties at `value`."""
    return (np.abs(scores[scores != value] - value) < 4 * ROUNDING).any()


def check_route(
    got,
    logits,
    k,
    *,
    score="softmax",
    selection_bias=None,
    num_groups=None,
    top_groups=None,
    group_score="top2_sum",
    normalize=True,
    scale=1.0,
):
    """For logits with no NaN."""
    weights, experts = got
    assert (weights.dtype, experts.dtype) == (np.float32, np.int32)
    assert weights.shape == experts.shape == (*logits.shape[:-1], k)
    scores = scores_of(logits, score)
    if selection_bias is None and num_groups is None:
        assert_same_bits(experts, top_k(logits, k)[1])
    else:
        biased = scores + (0 if selection_bias is None else selection_bias)
        assert (np.diff(np.sort(experts)) > 0).all()
        judged = [
            _check_choice(experts[row], biased[row], k, num_groups, top_groups, group_score)
            for row in np.ndindex(*logits.shape[:-1])
        ]
        assert np.mean(judged) > 0.5
    want = np.take_along_axis(scores, experts, -1)
    want = want / want.sum(-1, keepdims=True) if normalize else want
    np.testing.assert_allclose(weights, scale * want, rtol=1e-5, atol=1e-30)


def check_dispatch(got, x, experts, num_experts, capacity=None):
    flat = experts.ravel()
    capacity = flat.size if capacity is None else capacity
    real = np.flatnonzero((flat >= 0) & (flat < num_experts))
    sources = real[np.argsort(flat[real], kind="stable")][:capacity]
    used = len(sources)
    rows = np.zeros((capacity, x.shape[-1]), x.dtype)
    if used:
        rows[:used] = x.reshape(flat.size // experts.shape[-1], x.shape[-1])[
            sources // experts.shape[-1]
        ]
    slots, maps = np.full(flat.size, -1, np.int32), np.full((2, capacity), -1, np.int32)
    slots[sources], maps[:, :used] = np.arange(used), (flat[sources], sources)
    assert_same_bits(got.rows, rows)
    assert_same_bits(
        got.group_sizes, np.bincount(flat[sources], minlength=num_experts).astype("i4")
    )
    assert_same_bits(got.slots, slots.reshape(experts.shape))
    assert_same_bits(got.row_experts, maps[0])
    assert_same_bits(got.row_sources, maps[1])
