"""The checks of arguments that filter_logits, sample and log_probs share."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_topk._core import arguments
from jax_topk._core.choice import CUDA_IMPLEMENTATIONS
from jax_topk._sampling.problem import Options
from jax_topk._sampling.reference import Request
from jax_topk._sampling.vocabulary import Vocabulary
from jax_topk._select.tiers import static_bound
from jax_topk._select.top_k.split import whole_length
from jax_topk._select.windows import as_int32_counts


def checked_request(
    logits: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    axis_name: Hashable | None,
    implementation: str | None,
) -> tuple[jax.Array, Request, Options, Vocabulary]:
    logits = arguments.float_array("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must be [..., n], got a scalar")
    n = whole_length(logits.shape[arguments.axis_of("logits", logits, -1)], axis_name)
    rows = logits.shape[:-1]
    arguments.one_of("implementation", implementation, CUDA_IMPLEMENTATIONS)

    def per_row(name: str, array: Any) -> Any:
        if array.ndim == logits.ndim and array.shape[-1] == 1:
            array = array[..., 0]
        arguments.check_broadcasts(name, array.shape, rows)
        return array

    def floats(name: str, value: Any) -> jax.Array:
        value = float(value) if isinstance(value, int) else value  # It may not fit int32.
        if isinstance(value, list | tuple):
            try:
                value = arguments.from_host(value, jnp.float32)
            except (TypeError, ValueError) as error:
                raise TypeError(f"{name} must be an array of numbers, got {value!r}") from error
        return per_row(name, arguments.real_array(name, value).astype(jnp.float32))

    counts = per_row("top_k", arguments.counts("top_k", 0 if top_k is None else top_k))
    request = Request(
        floats("temperature", temperature),
        arguments.from_host(as_int32_counts(counts)),
        floats("top_p", 1.0 if top_p is None else top_p),
        floats("min_p", 0.0 if min_p is None else min_p),
    )
    options = Options(
        _max_k(logits, n, temperature, counts, top_p),
        has_min_p=min_p is not None,
        has_both_cuts=top_k is not None and top_p is not None,
        implementation=implementation,
    )
    return logits, request, options, Vocabulary(n, axis_name)


def _max_k(logits: jax.Array, n: int, temperature: Any, counts: Any, top_p: Any) -> int | None:
    if isinstance(temperature, int | float) and temperature <= 0:
        return 1
    if not isinstance(counts, np.ndarray) or counts.size == 0:
        return n
    if counts.max() <= 0 and (top_p is None or (isinstance(top_p, int | float) and top_p >= 1)):
        return None
    return static_bound(counts, logits, n) if counts.min() > 0 else n
