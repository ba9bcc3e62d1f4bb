"""The right answers for grouped_matmul and expert_mlp, and their gradients, in float64 NumPy.

Matrices are `[E, K, N]` here, and an activation is a function of a block.
"""

import itertools

import numpy as np

NOT_QUITE_ZERO = 1e-100


def product(left, right, added=0):
    """A zero must be exact only if every term is. Where terms cancel, float32 may leave a trace."""
    sums = left @ right + added
    if sums.all():
        return sums
    has_terms = np.abs(left) @ np.abs(right) + np.abs(added) != 0
    return np.where((sums == 0) & has_terms, NOT_QUITE_ZERO, sums)


def group_slices(sizes, rows):
    ends = np.minimum(np.cumsum([0, *(min(max(int(size), 0), rows) for size in sizes)]), rows)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def pull_back(activation, sums, dy):
    """By central differences, since a column depends only on its own neighbours."""
    step, reduction = 1e-7, sums.shape[1] // dy.shape[1]
    dsums = np.empty_like(sums)
    for offset in range(reduction):
        nudge = step * (np.arange(sums.shape[1]) % reduction == offset)
        slope = (activation(sums + nudge) - activation(sums - nudge)) / (2 * step)
        dsums[:, offset::reduction] = dy * slope
    return dsums


def grouped_matmul(rows, weights, sizes, bias, activation, dy):
    """The result, and the gradients by name."""
    y = np.zeros(dy.shape)
    gradients = {"rows": np.zeros(rows.shape), "weights": np.zeros(weights.shape)}
    gradients["bias"] = np.zeros(bias.shape)
    for e, own in enumerate(group_slices(sizes, len(rows))):
        if own.start < own.stop:
            sums = product(rows[own], weights[e], bias[e])
            y[own], dsums = activation(sums), pull_back(activation, sums, dy[own])
            gradients["rows"][own] = dsums @ weights[e].T
            gradients["weights"][e], gradients["bias"][e] = rows[own].T @ dsums, dsums.sum(0)
    return y, gradients


def within_capacity(experts, count, devices, capacity):
    """`experts [T, k]`, split evenly over `devices`, with -1 for the choices that are dropped."""
    kept = experts.reshape(devices, -1).copy()
    for own in kept:
        owners = np.where((own >= 0) & (own < count), own // (count // devices), -1)
        for owner in range(devices):
            own[np.flatnonzero(owners == owner)[capacity:]] = -1
    return kept.reshape(experts.shape)


def expert_mlp(x, experts, weights, up, down, up_bias, down_bias, residual, activation, dy, dtype):
    """The result, and the gradients by name.

    What the layer stores between its products is rounded to `dtype` here too.
    """

    def stored(array):
        return array.astype(dtype).astype(np.float64)

    y = residual.copy()
    named = {"x": x, "weights": weights, "up": up, "down": down}
    named |= {"up_bias": up_bias, "down_bias": down_bias}
    gradients = {name: np.zeros(array.shape) for name, array in named.items()} | {"residual": dy}
    for e in np.intersect1d(experts, np.arange(len(up))):
        tokens, slots = np.nonzero(experts == e)
        sums = stored(x[tokens] @ up[e] + up_bias[e])
        hidden, weight = activation(sums), weights[tokens, slots, None]
        outputs = stored(hidden) @ down[e] + down_bias[e]
        np.add.at(y, tokens, weight * outputs)
        dhidden = stored(dy[tokens] @ down[e].T)
        dsums = stored(pull_back(activation, sums, weight * dhidden))
        np.add.at(gradients["x"], tokens, dsums @ up[e].T)
        gradients["weights"][tokens, slots] = (dhidden * hidden).sum(1) + dy[tokens] @ down_bias[e]
        gradients["up"][e] = product(x[tokens].T, dsums)
        gradients["up_bias"][e] = product(np.ones(len(dsums)), dsums)
        gradients["down"][e] = product(stored(weight * hidden).T, dy[tokens])
        gradients["down_bias"][e] = (weight * dy[tokens]).sum(0)
    return y, gradients


def assert_close(got, want, tolerance, name="the result"):
    """Every entry, against its own size and the array's usual one. A zero must be exact."""
    got = np.asarray(got).astype(np.float64)
    assert got.shape == want.shape, name
    usual = np.sqrt(np.mean(want[want != 0] ** 2)) if want.any() else 0
    is_right = np.abs(got - want) <= tolerance * (np.abs(want) + 4 * usual * (want != 0))
    assert is_right.all(), (
        f"{name}: {(~is_right).sum()} of {want.size} are wrong, first at "
        f"{np.argwhere(~is_right)[0]}: {got[~is_right][0]} for {want[~is_right][0]}"
    )
