"""route and expert_mlp against the blocks of real models, as transformers runs them in float32."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_topk import expert_mlp, route, swiglu_interleaved
from tests.support.expert_oracle import assert_close

BATCH, LENGTH, WIDTH, HIDDEN, EXPERTS, K = 2, 75, 192, 128, 8, 3
LIMIT = 7.0
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


@pytest.fixture(params=TOLERANCES)
def dtype(request):
    return jnp.dtype(request.param)


def run_in_torch(model, block_name, settings, arrays, dy):
    """The block's result, and the gradients of "x" and of every parameter by name."""
    # Only here, so that a warning of our own is still an error.
    with warnings.catch_warnings(action="ignore"):
        torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers", minversion="5")
        modeling = getattr(getattr(transformers.models, model), f"modeling_{model}")
        config = transformers.AutoConfig.for_model(
            model,
            hidden_size=WIDTH,
            num_experts_per_tok=K,
            experts_implementation="eager",
            **settings,
        )
        block = getattr(modeling, block_name)(config)
        tensors = {name: torch.tensor(array.astype("f4")) for name, array in arrays.items()}
        x = tensors.pop("x").requires_grad_()
        block.load_state_dict(tensors)
        y = block(x)
        y = y[0] if isinstance(y, tuple) else y
        y.backward(torch.tensor(dy.astype("f4")))
        leaves = {"x": x, **dict(block.named_parameters())}
        return y.detach().numpy(), {name: leaf.grad.numpy() for name, leaf in leaves.items()}


def check(layer, oracle, arrays, dtype, implementation):
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    dy = np.random.default_rng(1).normal(size=arrays["x"].shape).astype(dtype)
    want, wanted_gradients = oracle(arrays, dy)
    precision = "highest" if dtype == "float32" else None
    layer = functools.partial(layer, precision=precision, implementation=implementation)

    @jax.jit
    def with_gradients(arrays, dy):
        y, pull_back = jax.vjp(layer, arrays)
        return y, *pull_back(dy)

    y, gradients = with_gradients(arrays, dy)
    tolerance = TOLERANCES[dtype.name]
    assert_close(jax.jit(layer)(arrays), want, tolerance)
    assert_close(y, want, tolerance, "the result in training")
    for name, wanted in wanted_gradients.items():
        assert_close(gradients[name], wanted, tolerance, name)


def router_logits(x, weight):
    """In float32 whatever the operands, so that both sides choose the same experts."""
    return jnp.matmul(x.astype("f4"), weight.astype("f4").T, precision="highest")


@pytest.mark.parametrize("normalize", [True, False], ids=["normalized", "unnormalized"])
def test_qwen3_moe(expert_backend, dtype, normalize):
    def layer(arrays, **options):
        x, down = arrays["x"], arrays["experts.down_proj"]
        weights, experts = route(router_logits(x, arrays["gate.weight"]), K, normalize=normalize)
        gate, linear = jnp.split(arrays["experts.gate_up_proj"], 2, axis=1)
        return expert_mlp(x, experts, weights, (gate, linear), down, transposed=True, **options)

    rng = np.random.default_rng(0)
    arrays = {
        "x": rng.normal(0, 1, (BATCH, LENGTH, WIDTH)),
        "gate.weight": rng.normal(0, WIDTH**-0.5, (EXPERTS, WIDTH)),
        "experts.gate_up_proj": rng.normal(0, WIDTH**-0.5, (EXPERTS, 2 * HIDDEN, WIDTH)),
        "experts.down_proj": rng.normal(0, HIDDEN**-0.5, (EXPERTS, WIDTH, HIDDEN)),
    }
    settings = {
        "num_experts": EXPERTS,
        "moe_intermediate_size": HIDDEN,
        "norm_topk_prob": normalize,
    }
    oracle = functools.partial(run_in_torch, "qwen3_moe", "Qwen3MoeSparseMoeBlock", settings)
    check(layer, oracle, arrays, dtype, expert_backend.name)


def test_gpt_oss(expert_backend, dtype):
    def layer(arrays, **options):
        logits = router_logits(arrays["x"], arrays["router.weight"])
        weights, experts = route(logits + arrays["router.bias"][None, None], K)
        return expert_mlp(
            arrays["x"],
            experts,
            weights,
            arrays["experts.gate_up_proj"],
            arrays["experts.down_proj"],
            activation=swiglu_interleaved(1.702, LIMIT, 1.0),
            up_bias=arrays["experts.gate_up_proj_bias"],
            down_bias=arrays["experts.down_proj_bias"],
            **options,
        )

    rng = np.random.default_rng(0)
    # Rounding a sum across the limit would flip the clamp's derivative. These sums are odd
    # multiples of 1/32: never at the limit, and exact near it even in bfloat16.
    x = rng.integers(-2, 3, (BATCH, LENGTH, WIDTH))
    up = rng.integers(-7, 8, (EXPERTS, WIDTH, 2 * HIDDEN)) / 16
    up_bias = (2 * rng.integers(-32, 32, (EXPERTS, 2 * HIDDEN)) + 1) / 32
    sums = x.reshape(-1, WIDTH) @ up + up_bias[:, None]
    assert min(np.mean(sums > LIMIT), np.mean(sums < -LIMIT)) > 0.05
    arrays = {
        "x": x,
        "router.weight": rng.normal(0, WIDTH**-0.5, (EXPERTS, WIDTH)),
        "router.bias": rng.normal(0, 0.5, EXPERTS),
        "experts.gate_up_proj": up,
        "experts.gate_up_proj_bias": up_bias,
        "experts.down_proj": rng.normal(0, 0.1 * HIDDEN**-0.5, (EXPERTS, HIDDEN, WIDTH)),
        "experts.down_proj_bias": rng.normal(0, 1, (EXPERTS, WIDTH)),
    }
    settings = {"num_local_experts": EXPERTS, "intermediate_size": HIDDEN}
    oracle = functools.partial(run_in_torch, "gpt_oss", "GptOssMLP", settings)
    check(layer, oracle, arrays, dtype, expert_backend.name)
