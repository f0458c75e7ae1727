"""A BERT encoder in JAX, frozen but for a low-rank update of its last matrix."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

TOKENS = 24
_CHUNK = 200


class Encoded(NamedTuple):
    """What the frozen layers make of each token, so that they need run only once."""

    inner: Array
    """The input of the last matrix."""
    outer: Array
    """Its output plus the residual, before the last normalisation."""
    shares: Array
    """The token's weight in the mean over its text."""


class Encoder(NamedTuple):
    weights: dict[str, Array]
    tokenizer: Tokenizer
    layers: int
    heads: int

    @classmethod
    def load(cls, model: str) -> Encoder:
        """From a folder, or by name from the Hugging Face hub."""
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = Path(
            model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
        )
        config = json.loads((folder / files[0]).read_bytes())
        tokenizer = Tokenizer.from_file(folder / files[1])
        tokenizer.padding, tokenizer.truncation = (
            Padding(length=TOKENS),
            Truncation(max_length=TOKENS),
        )
        weights = jax.device_put(load_file(folder / files[2]))
        return cls(weights, tokenizer, config["num_hidden_layers"], config["num_attention_heads"])

    def encode(self, texts: Sequence[str]) -> Encoded:
        tokenizer = self.tokenizer.compile()
        encodings = [tokenizer.encode(text) for text in texts]
        ids, mask = np.array([[e.ids, e.attention_mask] for e in encodings]).swapaxes(0, 1)
        run = jax.jit(_encode, static_argnums=(3, 4))
        chunks = [
            run(
                self.weights, ids[k : k + _CHUNK], mask[k : k + _CHUNK] > 0, self.layers, self.heads
            )
            for k in range(0, len(ids), _CHUNK)
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *chunks)

    @property
    def last_norm(self) -> tuple[Array, Array]:
        name = f"encoder.layer.{self.layers - 1}.output.LayerNorm"
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def embed(tokens: Encoded, down: Array, up: Array, last_norm: tuple[Array, Array]) -> Array:
    """The mean over each text's tokens, with `down @ up.T` added to the last matrix."""
    outputs = jax.nn.standardize(tokens.outer + (tokens.inner @ down) @ up.T, epsilon=1e-12)
    return (tokens.shares[..., None] * outputs).sum(1) * last_norm[0] + last_norm[1]


def _encode(weights: dict[str, Array], ids: Array, mask: Array, layers: int, heads: int) -> Encoded:
    def dense(name: str, inputs: Array) -> Array:
        return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalised(name: str, inputs: Array) -> Array:
        scale, shift = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return jax.nn.standardize(inputs, epsilon=1e-12) * scale + shift

    words, places, kinds = (
        weights[f"embeddings.{table}_embeddings.weight"]
        for table in ("word", "position", "token_type")
    )
    hidden = normalised("embeddings", words[ids] + places[:TOKENS] + kinds[0])
    for layer in (f"encoder.layer.{k}" for k in range(layers)):
        query, key, value = (
            dense(f"{layer}.attention.self.{part}", hidden).reshape(*ids.shape, heads, -1)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None])
        name = f"{layer}.attention.output"
        hidden = normalised(name, hidden + dense(f"{name}.dense", mixed.reshape(hidden.shape)))
        inner = jax.nn.gelu(dense(f"{layer}.intermediate.dense", hidden), approximate=False)
        outer = hidden + dense(f"{layer}.output.dense", inner)
        hidden = normalised(f"{layer}.output", outer)
    return Encoded(inner, outer, (mask / mask.sum(1, keepdims=True)).astype(outer.dtype))
