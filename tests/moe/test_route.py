import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_topk
from tests.support import oracle
from tests.support.implementations import (
    CUDA_THROUGH_JAX,
    EMULATED,
    Implementation,
    cuda_anywhere,
    cuda_everywhere,
    cuda_through_jax,
    needs_cuda_kernels,
)
from tests.support.inputs import F32, NATIVE_TYPES, make_rows
from tests.support.moe_oracle import check_route, scores_of

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]


def check(implementation, logits, k, **options):
    got = implementation.run("route", logits, k, **options)
    check_route(got, logits, k, **options)
    return got


def bias_for(experts, size=0.1):
    return np.float32(size) * make_rows("normal", (experts,), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [*CUDA_THROUGH_JAX, *EMULATED[1:3]])
@settings(max_examples=40)
@given(
    data=st.data(),
    groups=st.sampled_from([1, 3, 8, 32]),
    size=st.sampled_from([2, 4, 5, 20, 32]),
    dtype=st.sampled_from(NATIVE_TYPES[:3]),
    kind=st.sampled_from(["normal", "few values", "constant"]),
    score=st.sampled_from([*SCORES, "identity"]),
    normalize=st.booleans(),
)
def test_any_router(implementation, data, groups, size, dtype, kind, score, normalize):
    experts = allowed = groups * size
    options = {"score": score, "normalize": normalize, "scale": 2.5}
    if data.draw(st.booleans()):
        options["selection_bias"] = bias_for(experts)
    if data.draw(st.booleans()):
        options["num_groups"], options["top_groups"] = groups, data.draw(st.integers(1, groups))
        options["group_score"] = data.draw(st.sampled_from(["top2_sum", "max"]))
        allowed = options["top_groups"] * size
    k = min(allowed, data.draw(st.sampled_from([1, 2, 8, 10, 33, 128])))
    logits = make_rows(kind, (37, experts)) / (8 if kind == "few values" else 1)
    check(implementation, logits.astype(dtype), k, **options)


@pytest.mark.parametrize("implementation", [CUDA_THROUGH_JAX[-1], EMULATED[3]])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_row_does_not_depend_on_its_batch(implementation, normalize):
    """A few rows take more lanes each than many do."""
    logits = make_rows("normal", (1400 if implementation.platform == "cpu" else 9000, 200))
    options = {"selection_bias": bias_for(200, 0.001), "normalize": normalize}
    many, few = (implementation.run("route", x, 12, **options) for x in (logits, logits[:9]))
    for in_batch, alone in zip(many, few, strict=True):
        oracle.assert_same_bits(in_batch[:9], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 2])
def test_very_many_tokens_of_two_experts(k):
    check(Implementation(None, "gpu"), make_rows("normal", (2**18 + 1, 2)), k)


def softmax(x):
    return scores_of(x, "softmax")


def deepseek_v3(logits, bias):
    scores = scores_of(logits, "sigmoid")
    groups = (scores + bias).reshape(-1, 8, 32)
    totals = np.sort(groups)[..., -2:].sum(-1)
    is_kept = totals >= np.sort(totals)[:, -4, None]
    experts = np.argsort(-np.where(is_kept[..., None], groups, -np.inf).reshape(-1, 256))[:, :8]
    weights = np.take_along_axis(scores, experts, -1)
    return 2.5 * weights / weights.sum(-1, keepdims=True), experts


def best_of(values, k, then):
    experts = np.argsort(-values, kind="stable")[:, :k]
    return then(np.take_along_axis(values, experts, -1)), experts


def renormalised(weights):
    return weights / weights.sum(-1, keepdims=True)


# The number of experts, the call that the docs give, and the model's own recipe.
MODELS = {
    "mixtral": (8, {"k": 2}, lambda x: best_of(softmax(x), 2, renormalised)),
    "qwen3": (128, {"k": 8}, lambda x: best_of(softmax(x), 8, renormalised)),
    "gpt-oss": (128, {"k": 4}, lambda x: best_of(x, 4, softmax)),
    "llama-4": (
        16,
        {"k": 1, "score": "sigmoid", "normalize": False},
        lambda x: best_of(x, 1, lambda best: scores_of(best, "sigmoid")),
    ),
    "deepseek-v3": (
        256,
        {
            "k": 8,
            "score": "sigmoid",
            "selection_bias": bias_for(256),
            "num_groups": 8,
            "top_groups": 4,
            "scale": 2.5,
        },
        lambda x: deepseek_v3(x, bias_for(256)),
    ),
}


@cuda_anywhere
@pytest.mark.parametrize(("experts", "options", "recipe"), MODELS.values(), ids=MODELS)
def test_the_routers_of_real_models(implementation, experts, options, recipe):
    logits = make_rows("normal", (70, experts))
    got, want = implementation.run("route", logits, **options), recipe(logits)
    np.testing.assert_array_equal(got[1], want[1])
    np.testing.assert_allclose(got[0], want[0], rtol=1e-5)


GROUPED = {"score": "sigmoid", "num_groups": 8, "top_groups": 2}


@pytest.mark.sweep
@cuda_anywhere
@pytest.mark.parametrize("dtype", NATIVE_TYPES[:3], ids=str)
def test_any_bits_give_distinct_experts(implementation, dtype):
    logits = make_rows("bits", (20, 64), dtype)
    logits[0], logits[1], logits[2, ::2] = np.nan, -np.inf, np.nan
    oracle.assert_same_bits(implementation.run("route", logits, 8)[1], oracle.top_k(logits, 8)[1])
    for options in (GROUPED, {"selection_bias": bias_for(64)}):
        experts = np.sort(implementation.run("route", logits, 8, **options)[1])
        assert experts[0].tolist() == list(range(8))
        assert (np.diff(experts, prepend=-1, append=64) > 0).all()


@cuda_anywhere
def test_nan_scores_rank_last_but_ahead_of_groups_that_lost(implementation):
    logits = np.array([[0, 0, 0, 0, np.nan, 5, -np.nan, -np.inf]], F32)
    options = {"score": "sigmoid", "num_groups": 2, "top_groups": 1, "group_score": "max"}
    assert implementation.run("route", logits, 4, **options)[1].tolist() == [[5, 7, 4, 6]]


@cuda_anywhere
def test_groups_that_lost_stay_out_under_a_negative_bias(implementation):
    bias = np.full(64, -5, F32)
    _, experts = check(
        implementation, make_rows("normal", (9, 64)), 8, selection_bias=bias, **GROUPED
    )
    assert all(len(set(row // 8)) <= 2 for row in experts)


@cuda_anywhere
@pytest.mark.parametrize("score", SCORES)
def test_normalising_scores_that_underflow(implementation, score):
    logits = np.full((4, 16), [[-100], [-1000], [-np.inf], [-1000]], F32)
    logits[3, 5] += 2
    weights, _ = implementation.run("route", logits, 8, score=score)
    np.testing.assert_allclose(weights[:3], 1 / 8, rtol=1e-6)
    ratio = np.exp(1 if score == "sqrt_softplus" else 2)
    np.testing.assert_allclose(weights[3, 0], ratio / (ratio + 7), rtol=1e-5)


@cuda_anywhere
def test_square_roots_of_scores_that_underflow(implementation):
    logits = np.array([[-150, -140, -130, -120, -115, -110, -108, -106]], F32)
    options = {"score": "sqrt_softplus", "num_groups": 2, "top_groups": 1, "normalize": False}
    weights, experts = implementation.run("route", logits, 2, **options)
    assert experts.tolist() == [[7, 6]]
    np.testing.assert_allclose(weights, np.exp([[-53, -54]]), rtol=1e-5)


@cuda_anywhere
@pytest.mark.parametrize("groups", [1, 2])
def test_experts_compete_on_the_logits_if_every_group_stays(implementation, groups):
    logits = np.array([[20, 21, 22, 23, 24, 25, 0, 0]], F32)  # Six scores round to 1.
    options = {"score": "sigmoid", "num_groups": groups, "top_groups": groups}
    assert implementation.run("route", logits, 2, **options)[1].tolist() == [[5, 4]]


@cuda_anywhere
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"selection_bias": bias_for(40)}, {"num_groups": 8, "top_groups": 3}],
    ids=["plain", "bias", "groups"],
)
def test_given_scores_of_either_sign(implementation, options, normalize):
    scores = make_rows("normal", (30, 40)) - np.linspace(-3, 5, 30, dtype=F32)[:, None]
    check(implementation, scores, 11, score="identity", normalize=normalize, scale=2.5, **options)


@cuda_anywhere
def test_the_zeros_tie_as_scores_but_not_as_logits(implementation):
    scores = np.array([[-0.0, -0.0, 0.0, 0.0, -1, -1]], F32)
    for options, want in [
        ({}, [2, 3]),
        ({"selection_bias": np.full(6, -0.0, F32)}, [0, 1]),
        ({"num_groups": 3, "top_groups": 2}, [0, 1]),
        ({"num_groups": 3, "top_groups": 1}, [0, 1]),
        ({"num_groups": 3, "top_groups": 1, "group_score": "max"}, [0, 1]),
    ]:
        got = implementation.run("route", scores, 2, score="identity", normalize=False, **options)
        assert got[1].tolist() == [want]
        oracle.assert_same_bits(got[0], scores[:, want])


# In float32 and in order, the last row's ones are lost.
CANCELLING = np.array(
    [[0, 0, 0, 0, -9], [3, -9, -1, 1, -3], [2**25, 1, 1, -(2**25), -(2**26)]], F32
)


@cuda_anywhere
def test_given_scores_that_sum_to_zero(implementation):
    weights, _ = implementation.run("route", CANCELLING, 4, score="identity")
    np.testing.assert_array_equal(weights, np.zeros((3, 4)))


@cuda_through_jax
def test_gradients_of_given_scores_with_no_sum_or_a_tiny_one(implementation):
    def best(scores):
        weights, _ = jax_topk.route(scores, 4, score="identity", implementation=implementation.name)
        return weights[:, 0].sum()

    np.testing.assert_array_equal(jax.grad(best)(implementation.put(CANCELLING)), 0)
    tiny = implementation.put(np.array([[4e-30, 3e-30, 2e-30, 1e-30, 0]], F32))
    np.testing.assert_allclose(jax.grad(best)(tiny), [[6e28, -4e28, -4e28, -4e28, 0]], rtol=1e-5)


@pytest.mark.sweep
@cuda_through_jax
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("score", [*SCORES, "identity"])
def test_gradients(implementation, score, normalize):
    logits, pull = make_rows("normal", (3, 16)), make_rows("normal", (3, 4), seed=2)
    logits[2] -= 200
    options = {"score": score, "normalize": normalize, "implementation": implementation.name}

    def loss(logits, bias):
        weights, experts = jax_topk.route(logits, 4, selection_bias=bias, scale=3, **options)
        return (weights * pull).sum(), experts

    (got, by_bias), experts = jax.grad(loss, (0, 1), has_aux=True)(
        implementation.put(logits), bias_for(16)
    )

    def exact(logits):
        weights = np.take_along_axis(scores_of(logits, score), np.asarray(experts), -1)
        return (3 * (renormalised(weights) if normalize else weights) * pull).sum(-1)

    steps = 1e-5 * np.eye(16)
    want = np.stack([(exact(logits + step) - exact(logits - step)) / 2e-5 for step in steps], -1)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)
    assert not by_bias.any()


@cuda_through_jax
@pytest.mark.parametrize("in_axes", [(1, None), (None, 0), (1, 0)], ids=str)
def test_vmap(implementation, in_axes):
    logits, bias = make_rows("normal", (5, 3, 16)), make_rows("normal", (3, 16), seed=3)

    def route(logits, bias):
        return jax_topk.route(logits, 4, selection_bias=bias, implementation=implementation.name)

    if in_axes[0] is None:
        logits[:] = logits[:, :1]
    if in_axes[1] is None:
        bias[:] = bias[0]
    operands = logits if in_axes[0] else logits[:, 0], bias[0] if in_axes[1] is None else bias
    got = jax.vmap(route, in_axes)(*implementation.put(operands))
    for i in range(3):
        check_route([np.asarray(part[i]) for part in got], logits[:, i], 4, selection_bias=bias[i])


@cuda_through_jax
def test_other_shapes_types_and_a_traced_scale(implementation):
    check(
        implementation,
        make_rows("normal", (16,)),
        3,
        selection_bias=bias_for(16),
        scale=np.array(2.0),
    )
    check(implementation, make_rows("normal", (2, 3, 16), jnp.float8_e5m2), 3)
    assert implementation.run("route", np.ones((0, 8), F32), 2)[1].shape == (0, 2)
    assert implementation.run("route", np.ones((3, 8), F32), 0)[0].shape == (3, 0)


@needs_cuda_kernels
def test_more_experts_than_the_kernel_takes():
    def lowered(**options):
        route = jax.jit(lambda x: jax_topk.route(x, 8, **options))
        return route.trace(np.ones((2, 2048), F32)).lower(lowering_platforms=("cuda",)).as_text()

    assert "@jax_topk_route" not in lowered()
    with pytest.raises(ValueError, match="it takes E <= 1024 and k <= 128, got E=2048"):
        lowered(implementation="cuda")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": np.ones(8, int)}, TypeError, "logits must hold floats"),
        ({"k": 9}, ValueError, "k=9 exceeds the 8 experts"),
        ({"score": "tanh"}, ValueError, "score must be one of"),
        ({"selection_bias": np.ones(4)}, ValueError, r"selection_bias must have shape \(8,\)"),
        ({"num_groups": 2}, ValueError, "num_groups and top_groups go together"),
        ({"num_groups": 3, "top_groups": 1}, ValueError, "num_groups=3 does not divide"),
        ({"num_groups": 2, "top_groups": 3}, ValueError, "top_groups must be from 1"),
        ({"num_groups": 4, "top_groups": 1}, ValueError, "k=3 exceeds the 2 experts of top_groups"),
        ({"num_groups": 8, "top_groups": 4}, ValueError, "use group_score='max'"),
        ({"normalize": 1}, TypeError, "normalize must be True or False"),
        ({"scale": np.ones(2)}, ValueError, "scale must be a scalar"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_topk.route(**{"logits": np.ones((2, 8)), "k": 3, **arguments})


@cuda_everywhere
def test_weights_are_divided_as_ieee_says(implementation):
    scores = np.abs(make_rows("normal", (500, 2)))
    weights, _ = implementation.run("route", scores, 2, score="identity")
    want = -np.sort(-scores) / scores.sum(1, keepdims=True)
    # XLA multiplies by a reciprocal.
    is_kernel = implementation.platform == "gpu" or hasattr(implementation, "device")
    np.testing.assert_allclose(weights, want, rtol=0 if is_kernel else 2e-7)
