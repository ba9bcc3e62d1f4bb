"""route and dispatch, with 8 choices for each token."""

from typing import Any

import jax

import jax_topk
from benchmarks import plain
from benchmarks.case import Case, beside_plain, normal

K = 8


def _softmax_router(tokens: int, experts: int = 128) -> Case:
    label = f"`route`, softmax, {tokens} × {experts}"
    return beside_plain(label, *plain.pair("route", k=K), lambda: (normal(tokens, experts),))


def grouped_router(tokens: int, experts: int = 256) -> Case:
    groups: dict[str, Any] = {"num_groups": 8, "top_groups": 4}
    return beside_plain(
        f"`route`, DeepSeek-V3's, {tokens} × {experts}",
        lambda x, bias: jax_topk.route(x, K, score="sigmoid", selection_bias=bias, **groups),
        lambda x, bias: plain.route_in_groups(x, K, bias, **groups),
        lambda: (normal(tokens, experts), normal(experts) / 10),
    )


def dispatch_as_plain(x: jax.Array, experts: jax.Array, num_experts: int) -> Any:
    sent = jax_topk.dispatch(x, experts, num_experts)
    return sent.rows, sent.group_sizes, sent.slots


def _dispatch(tokens: int, width: int = 7168, count: int = 256) -> Case:
    return beside_plain(
        f"`dispatch`, {tokens} × {width} bfloat16, {count} experts",
        lambda x, experts: dispatch_as_plain(x, experts, count),
        lambda x, experts: plain.dispatch(x, experts, count),
        lambda: (normal(tokens, width, dtype="bfloat16"), plain.top_k(normal(tokens, count), K)[1]),
    )


CASES = {
    "route-qwen3-decode": _softmax_router(128),
    "route-qwen3": _softmax_router(65536),
    "route-deepseek-v3-decode": grouped_router(128),
    "route-deepseek-v3": grouped_router(65536),
    "dispatch-decode": _dispatch(32),
    "dispatch-deepseek-v3": _dispatch(8192),
    "dispatch-narrow": _dispatch(65536, 512),
}
