"""Embeds sentences with a BERT, such as MiniLM, as mean-pooled token states of unit length."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import transformers
from flax import traverse_util
from jaxtyping import Array, Bool, Float, Int

from grpo_jax.models.hub import find_tensors, model_folder
from grpo_jax.types import InputError

# Inputs are padded to these shapes, so that few are compiled.
_LENGTHS = (16, 20, 24, 32, 64, 256)
_ROWS = 16

# Our modules, by their names in a Hugging Face checkpoint.
_EMBEDDINGS = {"words": "word_embeddings", "positions": "position_embeddings"}
_DENSE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}


@dataclass(frozen=True)
class _Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    layer_norm_eps: float


class _Block(nn.Module):
    config: _Config

    @nn.compact
    def __call__(self, x: Float[Array, "b t d"], mask: Bool[Array, "b t"]) -> Float[Array, "b t d"]:
        c = self.config
        q, k, v = (
            nn.Dense(c.hidden_size, name=name)(x).reshape(*mask.shape, c.num_attention_heads, -1)
            for name in ("query", "key", "value")
        )
        attended = nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :])
        x += nn.Dense(c.hidden_size, name="out")(attended.reshape(x.shape))
        x = nn.LayerNorm(c.layer_norm_eps, name="attention_norm")(x)
        hidden = nn.gelu(nn.Dense(c.intermediate_size, name="up")(x), approximate=False)
        x += nn.Dense(c.hidden_size, name="down")(hidden)
        return nn.LayerNorm(c.layer_norm_eps, name="mlp_norm")(x)


class _Bert(nn.Module):
    config: _Config

    @nn.compact
    def __call__(self, ids: Int[Array, "b t"], mask: Bool[Array, "b t"]) -> Float[Array, "b d"]:
        c = self.config
        positions = jnp.arange(ids.shape[1])
        x = nn.Embed(c.vocab_size, c.hidden_size, name="words")(ids)
        x += nn.Embed(c.max_position_embeddings, c.hidden_size, name="positions")(positions)
        x += self.param("segment", nn.initializers.zeros, (c.hidden_size,))
        x = nn.LayerNorm(c.layer_norm_eps, name="norm")(x)
        for layer in range(c.num_hidden_layers):
            x = _Block(c, name=f"block_{layer}")(x, mask)
        pooled = x.mean(axis=1, where=mask[..., None])
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def _import_weights(stored: Mapping[str, np.ndarray], layers: int) -> dict[str, Any]:
    weights = {name.removeprefix("bert."): w.astype(np.float32) for name, w in stored.items()}
    flat = {
        "segment": weights["embeddings.token_type_embeddings.weight"][0],
        "norm/scale": weights["embeddings.LayerNorm.weight"],
        "norm/bias": weights["embeddings.LayerNorm.bias"],
    }
    for ours, theirs in _EMBEDDINGS.items():
        flat[f"{ours}/embedding"] = weights[f"embeddings.{theirs}.weight"]
    for layer in range(layers):
        for ours, theirs in (_DENSE | _NORMS).items():
            target, source = f"block_{layer}/{ours}", f"encoder.layer.{layer}.{theirs}"
            leaf = "kernel" if ours in _DENSE else "scale"
            flat[f"{target}/{leaf}"] = weights[f"{source}.weight"].T
            flat[f"{target}/bias"] = weights[f"{source}.bias"]
    return {"params": traverse_util.unflatten_dict(flat, sep="/")}


class SentenceEncoder:
    """Embeds texts with the BERT that a Hugging Face name or folder holds."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = model_folder(name)
        described = json.loads((folder / "config.json").read_bytes())
        family, activation = described.get("model_type"), described.get("hidden_act")
        if (family, activation) != ("bert", "gelu"):
            raise InputError(
                f"An embedder must be a BERT with gelu, but {name} is {family} with {activation}."
            )
        stored = find_tensors(folder, prefix="bert.")
        files = {
            file: safetensors.numpy.load_file(file) for file in {s.file for s in stored.values()}
        }
        weights = {name: files[file][stored_as] for name, (file, stored_as) in stored.items()}
        self._config = _Config(**{field.name: described[field.name] for field in fields(_Config)})
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._lock = threading.Lock()
        self._variables = jax.device_put(_import_weights(weights, self._config.num_hidden_layers))
        self._apply = jax.jit(_Bert(self._config).apply)

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """Returns a unit vector for each text, from its first 256 tokens."""
        vectors = np.empty((len(texts), self._config.hidden_size), np.float32)
        for start in range(0, len(texts), _ROWS):
            vectors[start : start + _ROWS] = self._embed_rows(texts[start : start + _ROWS])
        return vectors

    def embed_words(self, words: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """Returns a unit vector for each word: the sum of its pieces' input embeddings."""
        table = np.asarray(self._variables["params"]["words"]["embedding"])
        pieces = self._tokenize(words, add_special_tokens=False)
        sums = np.stack([table[ids].sum(0) for ids in pieces])
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)

    def _tokenize(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        with self._lock:  # The tokenizer fails if two threads enter it.
            return self._tokenizer(list(texts), **options)["input_ids"]

    def _embed_rows(self, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
        limit = min(_LENGTHS[-1], self._config.max_position_embeddings)
        rows = self._tokenize(texts, truncation=True, max_length=limit)
        length = min(limit, *(n for n in _LENGTHS if n >= max(map(len, rows))))
        ids = np.zeros((1 if len(rows) == 1 else _ROWS, length), np.int32)
        mask = np.ones(ids.shape, bool)
        for i, row in enumerate(rows):
            ids[i, : len(row)] = row
            mask[i, len(row) :] = False
        return np.asarray(self._apply(self._variables, ids, mask))[: len(rows)]
