"""Texts as unit vectors."""

import functools
import re
import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(Protocol):
    name: str  # A store records it, since two embedders' vectors cannot be compared.

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """Returns float32 vectors of unit length."""

    def embed_words(self, words: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """The same for single words, and quick enough for a whole vocabulary."""


class _HashingEmbedder:
    """Counts of words and character trigrams. It knows spelling, not meaning."""

    name = "hashing"
    _WIDTH = 384

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
        vectors = np.zeros((len(texts), self._WIDTH), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            padded = f"  {text.casefold()} "  # So that even an empty text has a trigram.
            trigrams = [padded[i : i + 3] for i in range(len(padded) - 2)]
            for gram in re.findall(r"\w+", padded) + trigrams:
                vector[zlib.crc32(gram.encode()) % self._WIDTH] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def embed_words(self, words: Sequence[str]) -> Float[np.ndarray, "n d"]:
        return self.embed(words)


@functools.lru_cache(maxsize=1)  # A run's stores and its retriever share one.
def load_embedder(name: str) -> Embedder:
    """`name` is a BERT's Hugging Face name or folder, or "hashing", which needs no download."""
    if name == _HashingEmbedder.name:
        return _HashingEmbedder()
    from grpo_jax.models.encoder import SentenceEncoder  # A store can be read without JAX.

    return SentenceEncoder(name)
