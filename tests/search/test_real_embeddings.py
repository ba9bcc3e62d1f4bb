"""top_k_dot on GPT-2's token embeddings, where neighbours cluster and repeat."""

import numpy as np
import pytest

from jax_topk import top_k_dot
from tests.support import real_data, search_oracle

K, COPIES = 20, 300
# The first eight are control bytes, whose 20 nearest all have cosines within 0.0003 of each other.
QUERIES = [*range(188, 196), 0, 11, 262, 290, 1175, 3598, 3277, 3505]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [768, 64])
@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
def test_no_neighbour_is_missed(search_backend, metric, depth):
    table = real_data.embeddings()[:, :depth]
    if metric == "cosine":
        table = table / np.linalg.norm(table, axis=1, keepdims=True)
    queries, table = table[QUERIES], table[: 1200 if search_backend.is_interpreted else None]
    keys = np.concatenate([table, table[:COPIES]])
    bias = -(keys**2).sum(1) / 2 if metric == "euclidean" else np.zeros(len(keys), "f4")
    found = top_k_dot(
        queries, keys, K, bias=bias, precision="highest", implementation=search_backend.name
    )
    scores, indices = map(np.asarray, found)

    exact = search_oracle.scores(queries, keys, bias)
    # Rounding errors add up like a random walk, over the terms' sizes.
    sizes = search_oracle.scores(abs(queries), abs(keys), abs(bias))
    rounding = np.sqrt(depth) * np.finfo("f4").eps * sizes
    for row, chosen in enumerate(indices):
        assert (abs(scores[row] - exact[row, chosen]) <= rounding[row, chosen]).all()
        assert (np.delete(exact[row] - rounding[row], chosen) <= scores[row, -1]).all()
        assert np.lexsort((chosen, -scores[row])).tolist() == list(range(K))
        assert len(set(chosen)) == K
    assert (indices >= len(table)).any()
