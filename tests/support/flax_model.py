"""A mixture-of-experts language model as a model library has it, which knows nothing of ours."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Experts(nn.Module):
    count: int = 8
    k: int = 2
    hidden: int = 48

    @nn.compact
    def __call__(self, x):
        tokens, width = x.shape
        initial = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", initial, (self.count, width, self.hidden))
        down = self.param("down", initial, (self.count, self.hidden, width))
        best, experts = jax.lax.top_k(nn.Dense(self.count)(x), self.k)
        order = jnp.argsort(experts.ravel())
        sizes = jnp.bincount(experts.ravel(), length=self.count)
        inner = nn.silu(jax.lax.ragged_dot(x[order // self.k], up, sizes))
        rows = jax.lax.ragged_dot(inner, down, sizes)[jnp.argsort(order)]
        return x + (rows.reshape(tokens, self.k, width) * nn.softmax(best)[..., None]).sum(1)


class Model(nn.Module):
    vocabulary: int = 100

    @nn.compact
    def __call__(self, tokens):
        embedding = nn.Embed(self.vocabulary, 32)
        return embedding.attend(Experts()(Experts()(embedding(tokens))))


def training_step():
    """The compiled function from parameters to the loss and its gradient, and some parameters."""
    tokens, model = jnp.arange(64) * 7 % 100, Model()

    def loss(parameters):
        with jax.default_matmul_precision("highest"):
            chances = nn.log_softmax(model.apply(parameters, tokens[:-1]))
        return -jnp.take_along_axis(chances, tokens[1:, None], -1).mean()

    return jax.jit(jax.value_and_grad(loss)), jax.jit(model.init)(jax.random.key(0), tokens)
