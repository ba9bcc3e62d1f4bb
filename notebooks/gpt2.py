"""GPT-2 in plain JAX, as a source of real logits, scores and embeddings. It is a 550 MB download.

The environment variable GPT2_MODEL names another GPT-2, or a folder with the same three files.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors import safe_open
from tokenizers import Tokenizer

Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values.


def _fetch(name: str) -> str:
    model = os.environ.get("GPT2_MODEL", "openai-community/gpt2")
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


@functools.cache
def config() -> dict[str, Any]:
    return json.loads(Path(_fetch("config.json")).read_text())


def load_tokenizer() -> Any:
    tokenizer: Any = Tokenizer.from_file(_fetch("tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.


def load_weights(prefixes: tuple[str, ...] = ("wte", "wpe", "h.", "ln_f")) -> Weights:
    with safe_open(_fetch("model.safetensors"), "numpy") as file:
        names = {name.removeprefix("transformer."): name for name in file.offset_keys()}
        return {
            name: jnp.asarray(file.get_tensor(stored), jnp.float32)
            for name, stored in names.items()
            if name.startswith(prefixes) and not name.endswith(".attn.bias")  # A causal mask.
        }


def _linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"][None, None]


def _norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = jax.nn.standardize(x, epsilon=config()["layer_norm_epsilon"])
    return x * weights[f"{name}.weight"][None, None] + weights[f"{name}.bias"][None, None]


def embed(weights: Weights, tokens: jax.Array, first: Any = 0) -> jax.Array:
    """Of `tokens [batch, count]`, from position `first`."""
    positions = first + jnp.arange(tokens.shape[1])
    return weights["wte.weight"][tokens] + weights["wpe.weight"][positions[None]]


def project(weights: Weights, layer: int, x: jax.Array) -> tuple[jax.Array, ...]:
    """A layer's queries, keys and values, each `[batch, count, heads, size]`."""
    x = _linear(weights, f"h.{layer}.attn.c_attn", _norm(weights, f"h.{layer}.ln_1", x))
    return jnp.unstack(x.reshape(*x.shape[:2], 3, config()["n_head"], -1), axis=2)


def empty_cache(batch: int, length: int) -> Cache:
    shape = batch, length, config()["n_head"], config()["n_embd"] // config()["n_head"]
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config()["n_layer"])]


@functools.partial(jax.jit, donate_argnames="cache")
def forward(
    weights: Weights, cache: Cache, tokens: jax.Array, first: Any = 0
) -> tuple[jax.Array, Cache]:
    """The logits that follow each of `tokens [batch, count]`, and the cache with those in it."""
    x, updated = embed(weights, tokens, first), []
    positions = first + jnp.arange(tokens.shape[1])
    for i, (keys, values) in enumerate(cache):
        q, k, v = project(weights, i, x)
        keys = lax.dynamic_update_slice_in_dim(keys, k, first, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, v, first, axis=1)
        updated.append((keys, values))
        visible = jnp.arange(keys.shape[1])[None] <= positions[:, None]
        mixed = jax.nn.dot_product_attention(q, keys, values, mask=visible[None, None])
        x += _linear(weights, f"h.{i}.attn.c_proj", mixed.reshape(x.shape))
        hidden = _linear(weights, f"h.{i}.mlp.c_fc", _norm(weights, f"h.{i}.ln_2", x))
        x += _linear(weights, f"h.{i}.mlp.c_proj", jax.nn.gelu(hidden))
    return jnp.einsum("btd,vd->btv", _norm(weights, "ln_f", x), weights["wte.weight"]), updated
