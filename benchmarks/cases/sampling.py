"""sample, filter_logits and log_probs, on logits that are normal with a deviation of 3."""

import functools
from typing import Any

import jax

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, beside_plain, integers, normal

VOCABULARY = 151936


def call(name: str, rows: int, n: int = VOCABULARY, **settings: Any) -> Case:
    def arguments() -> tuple[Any, ...]:
        logits = 3 * normal(rows, n)
        if name == "sample":
            return jax.random.PRNGKey(0), logits
        return (logits, integers(0, n, rows)) if name == "log_probs" else (logits,)

    written = "".join(f", `{setting}={value}`" for setting, value in settings.items())
    ours, theirs = plain.pair(name, **settings)
    return beside_plain(f"`{name}`, {rows} × {n}{written}", ours, theirs, arguments)


def decode_step(rows: int, n: int = VOCABULARY) -> Case:
    """A draw, its log-probability, and the best five."""
    settings: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}

    def step(library: Any, key: jax.Array, logits: jax.Array) -> Any:
        tokens = library.sample(key, logits, **settings)
        return tokens, library.log_probs(logits, tokens, num_top=5, **settings)

    return beside_plain(
        f"a decode step with log-probabilities, {rows} × {n}",
        functools.partial(step, jax_topk),
        functools.partial(step, plain),
        lambda: (jax.random.PRNGKey(0), 3 * normal(rows, n)),
    )


CASES = {
    "sample-1-top-k": call("sample", 1, top_k=50, top_p=0.9),
    "sample-256-top-k": call("sample", 256, top_k=50, top_p=0.9),
    "sample-1-top-p": call("sample", 1, top_p=0.9),
    "sample-256-top-p": call("sample", 256, top_p=0.9),
    "sample-256-flat": call("sample", 256, temperature=3.0, top_p=0.9),
    "sample-1-unfiltered": call("sample", 1, temperature=0.7),
    "sample-256-unfiltered": call("sample", 256, temperature=0.7),
    "sample-few-choices": call("sample", 500_000, 18, temperature=0.7),
    "filter-256-top-p": call("filter_logits", 256, top_p=0.9),
    "filter-giant-row": call("filter_logits", 1, 2 * 10**6, top_p=0.9),
    "log-probs-1": call("log_probs", 1, num_top=5),
    "log-probs-256": call("log_probs", 256, num_top=5),
    "log-probs-256-top-p": call("log_probs", 256, num_top=5, top_p=0.95),
}
