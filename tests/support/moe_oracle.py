"""The right answers for route and dispatch, in NumPy alone."""

import numpy as np

from tests.support.oracle import assert_same_bits, top_k

ROUNDING = 1e-6


@np.errstate(all="ignore")
def scores_of(logits, score):
    x = logits.astype(np.float64)
    if score == "identity":
        return x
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
    if selection_bias is None and num_groups == top_groups:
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
    if normalize and score == "identity":
        # Both signs can cancel, so the rounding of a float32 sum in order is part of the answer.
        total = want.astype(np.float32).cumsum(-1)[..., -1:]
        want = np.divide(want, total, out=np.zeros_like(want), where=total != 0)
    elif normalize:
        want = want / want.sum(-1, keepdims=True)
    np.testing.assert_allclose(weights, scale * want, rtol=1e-5, atol=1e-30)


def _row_sources(flat, num_experts, capacity, expert_capacity):
    def padded(sources, size):
        return np.concatenate([sources, np.full(size, -1)])[:size].astype(np.int32)

    if expert_capacity is not None:
        lists = [padded(np.flatnonzero(flat == e), expert_capacity) for e in range(num_experts)]
        return np.array(lists, np.int32).ravel()
    real = np.flatnonzero((flat >= 0) & (flat < num_experts))
    capacity = flat.size if capacity is None else capacity
    return padded(real[np.argsort(flat[real], kind="stable")], capacity)


def check_dispatch(got, x, experts, num_experts, capacity=None, expert_capacity=None):
    flat = experts.ravel()
    row_sources = _row_sources(flat, num_experts, capacity, expert_capacity)
    used = np.flatnonzero(row_sources >= 0)
    sources = row_sources[used]
    is_mx = hasattr(x, "scales")
    pairs = [(got.rows.data, x.data), (got.rows.scales, x.scales)] if is_mx else [(got.rows, x)]
    for got_rows, tokens in pairs:
        tokens = np.asarray(tokens)
        # Zero bytes, which for scales are not the number zero.
        rows = np.zeros((len(row_sources), tokens.shape[-1]), f"u{tokens.itemsize}")
        rows = rows.view(tokens.dtype)
        if len(used):
            pooled = tokens.reshape(flat.size // experts.shape[-1], tokens.shape[-1])
            rows[used] = pooled[sources // experts.shape[-1]]
        assert_same_bits(got_rows, rows)
    slots, row_experts = np.full(flat.size, -1, np.int32), np.full_like(row_sources, -1)
    slots[sources], row_experts[used] = used, flat[sources]
    sizes = np.bincount(flat[sources], minlength=num_experts).astype(np.int32)
    if expert_capacity is not None:
        sizes[:] = expert_capacity
    assert_same_bits(got.group_sizes, sizes)
    assert_same_bits(got.slots, slots.reshape(experts.shape))
    assert_same_bits(got.row_experts, row_experts)
    assert_same_bits(got.row_sources, row_sources)
