"""The sentence encoder and its application, on a tiny random model."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy.special import erf, softmax
from tokenizers import Tokenizer, models, pre_tokenizers

from experiments.applications import text_adaptation
from experiments.applications.sentence_encoder import TOKENS, Encoder, embed

WIDTH, WORDS = 16, ["[PAD]", "[UNK]", "a", "of", "the", "plant", "who"]


@pytest.fixture
def folder(tmp_path):
    rng, layer = np.random.default_rng(0), "encoder.layer.0"
    rows = {"word": len(WORDS), "position": TOKENS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in rows.items()}
    matrices = ["attention.self.query", "attention.self.key", "attention.self.value"]
    matrices += ["attention.output.dense", "intermediate.dense", "output.dense"]
    for name in matrices:
        shapes |= {f"{layer}.{name}.weight": (WIDTH, WIDTH), f"{layer}.{name}.bias": (WIDTH,)}
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        shapes |= {f"{name}.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
    weights = {name: np.float32(0.5 * rng.normal(size=shape)) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = {"num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({w: k for k, w in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path


def test_the_encoder_is_bert_without_its_padding(folder):
    encoder, ids = Encoder.load(str(folder)), [2, 5, 1]
    w = {k.removeprefix("encoder.layer.0."): np.float64(a) for k, a in encoder.weights.items()}
    down, up = np.random.default_rng(1).normal(size=(2, WIDTH, 2)).astype(np.float32)
    w["output.dense.weight"] += up @ down.T

    def dense(name, h):
        return h @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, h):
        h = (h - h.mean(1, keepdims=True)) / h.std(1, keepdims=True)
        return h * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    tables = {"word": ids, "position": [0, 1, 2], "token_type": [0]}
    h = norm(
        "embeddings", sum(w[f"embeddings.{k}_embeddings.weight"][i] for k, i in tables.items())
    )
    heads = (np.hsplit(dense(f"attention.self.{k}", h), 2) for k in ("query", "key", "value"))
    mixed = [softmax(q @ k.T / 8**0.5, 1) @ v for q, k, v in zip(*heads, strict=True)]
    h = norm("attention.output", h + dense("attention.output.dense", np.hstack(mixed)))
    z = dense("intermediate.dense", h)
    h = norm("output", h + dense("output.dense", z * (1 + erf(z / 2**0.5)) / 2))
    ours = embed(encoder.encode(["a plant grows"]), down, up, encoder.last_norm)
    assert_allclose(ours[0], h.mean(0), atol=1e-4)


def test_the_glosses_are_whole():
    with text_adaptation.GLOSSES.open(encoding="utf-8", newline="") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert list(np.unique_counts(labels).counts) == [400] * text_adaptation.CLASSES


@pytest.mark.slow
def test_every_adapter_beats_chance(folder):
    options = ["--model", str(folder), "--rows", "2000", "--seeds", "1"]
    scores = text_adaptation.main([*options, "--figure", str(folder / "figure.png")])
    assert min(scores.values()) > 1.2 / text_adaptation.CLASSES
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
