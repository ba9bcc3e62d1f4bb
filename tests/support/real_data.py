"""GPT-2's embeddings and logits, from the notebooks' loader."""

import functools

import numpy as np
import pytest

TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal."
)


def _loader():
    return pytest.importorskip("notebooks.gpt2", reason="install the notebooks extra")


@functools.cache
def embeddings():
    return np.asarray(_loader().load_weights(("wte",))["wte.weight"])


@functools.cache
def logits_and_next_tokens():
    """One row for each place in `TEXT`. Some are flat, and some all but certain."""
    gpt2 = _loader()
    tokens = np.array([gpt2.load_tokenizer().encode(TEXT).ids], np.int32)
    logits, _ = gpt2.forward(gpt2.load_weights(), gpt2.empty_cache(*tokens.shape), tokens)
    return np.asarray(logits)[0, :-1], tokens[0, 1:]
