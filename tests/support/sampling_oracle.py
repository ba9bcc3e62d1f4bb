"""The right answers for filter_logits, by sorting, in NumPy's float64."""

import numpy as np

from tests.support.oracle import best_indices

ROUNDING = 2e-6


def kept_count(ranked, temperature, top_k, top_p, min_p):
    """For best-first logits that are above -inf."""
    ranked = ranked[: top_k if top_k > 0 else None]
    ratios = np.exp((ranked - ranked[0]) / temperature)
    count = len(ranked)
    if top_p < 1:
        count = 1 + np.searchsorted(np.cumsum(ratios), top_p * ratios.sum())
    return max(1, min(count, len(ranked), np.count_nonzero(~(ratios < min_p))))


@np.errstate(all="ignore")
def check_filtered(got, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The survivors must be a prefix of the ranking, and its length right but for rounding."""
    assert (got.dtype, got.shape) == (np.float32, logits.shape)
    rows = logits.shape[:-1]
    for row in np.ndindex(*rows):
        t, p, m = (
            float(np.broadcast_to(np.float32(x), rows)[row]) for x in (temperature, top_p, min_p)
        )
        k = int(np.broadcast_to(top_k, rows)[row])
        values = np.where(np.isnan(logits[row]), -np.inf, logits[row]).astype(np.float32)
        ranking = best_indices(values, len(values), "largest")
        ranked, divided = values[ranking], (values / np.float32(t))[ranking]
        if not (t > 0 and np.isfinite(divided[0])):
            least, most, divided = 1, 1, ranked
        else:
            finite = ranked[ranked > -np.inf].astype(np.float64)
            least, most = (
                kept_count(finite, t, k, p + slack if p < 1 else p, m * (1 - 20 * slack))
                for slack in (-ROUNDING, ROUNDING)
            )
        count = np.count_nonzero(got[row] != -np.inf)
        visible = np.count_nonzero(divided > -np.inf)
        assert min(least, visible) <= count <= most, (row, least, count, most)
        np.testing.assert_allclose(
            got[row][ranking[:count]], divided[:count], rtol=5e-7, atol=2e-38
        )


@np.errstate(all="ignore")
def check_log_probs(got, logits, tokens, is_kept, temperature):
    """`is_kept` comes from filtered logits that have been checked."""
    rows, n, num_top = logits.shape[:-1], logits.shape[-1], got.top.shape[-1]
    assert [x.dtype for x in (got.chosen, got.rank, got.top, got.top_tokens)] == ["f4", "i4"] * 2
    for row in np.ndindex(*rows):
        values = logits[row].astype(np.float64)
        values[np.isnan(values)] = -np.inf
        ranking, p = best_indices(values, n, "largest"), np.full(n + num_top + 1, -np.inf)
        kept = np.flatnonzero(is_kept[row])
        if len(kept) > 1:
            t = float(np.broadcast_to(np.float32(temperature), rows)[row])
            ratios = (values[kept] - values[kept].max()) / t
            p[kept] = (ratios - np.log(np.exp(ratios).sum())).astype(np.float32)
        else:
            p[ranking[:1]] = 0
        token = tokens[row] if 0 <= tokens[row] < n else -1
        assert got.rank[row] == (-1 if token < 0 else ranking.tolist().index(token)), row
        top_tokens = np.append(ranking, [-1] * num_top)[:num_top].astype(int)
        top_tokens[p[top_tokens] == -np.inf] = -1
        np.testing.assert_array_equal(got.top_tokens[row], top_tokens)
        np.testing.assert_allclose(
            [got.chosen[row], *got.top[row]], p[[token, *top_tokens]], 2e-6, 2e-6
        )
