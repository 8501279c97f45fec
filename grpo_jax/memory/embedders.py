"""Embeds texts as unit vectors, with a sentence encoder or by hashing."""

import functools
import re
import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(Protocol):
    """Turns texts into vectors whose inner product is their similarity."""

    name: str  # A store records it, since two embedders' vectors cannot be compared.

    def embed(self, texts: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """Returns float32 vectors of unit length."""

    def embed_words(self, words: Sequence[str]) -> Float[np.ndarray, "n d"]:
        """Returns such vectors for single words, quickly enough for a whole vocabulary."""


class _HashingEmbedder:
    """Hashes counts of words and character trigrams, so it compares spelling and not meaning."""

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
    """Returns a BERT by its Hugging Face name or folder, or "hashing", which needs no download."""
    if name == _HashingEmbedder.name:
        return _HashingEmbedder()
    from grpo_jax.models.encoder import SentenceEncoder  # A store can be read without JAX.

    return SentenceEncoder(name)
