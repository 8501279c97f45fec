"""Tags a query's tokens with a small bidirectional LSTM, which all of a partition's tools share.

It reads the embedder's word vectors and the whole query, where a CRF sees a few words at a time and
only one tool's queries. The two therefore err differently, and `tagger` multiplies their odds.
Each training goes on from the last one's weights, so it needs only a few passes.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import expit

from grpo_jax.reuse.priority import paced

MAX_TAGS = 256

_WIDTH, _STATE = 96, 64  # Of a token's input, and of each LSTM.
_BUCKETS = 1024  # Hashed features share this many embeddings. The first is for padding.
_MAX_FEATURES = 10  # For each token.
_ROWS, _LENGTH = 12, 32  # A batch. Short queries share a row, and a long one is cut into several.
_DROPOUT = 0.2
_WORD_DROPOUT = 0.1
_SWAP = 0.2  # The chance that a value is replaced by another of the same argument.
_RATE = 8e-3
_DECAY = 0.05
_FIRST_EPOCHS, _LATER_EPOCHS = 16, 4
_MAX_STEPS = 1500
_OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.98), optax.add_decayed_weights(_DECAY)
)

Params = Any


class Tokens(NamedTuple):
    """Holds the network's input for one query.

    Attributes:
      words: each token's row in a table of word vectors.
      features: the hashes of each token's features, the most telling first.
      tags: the right tags, for training.
      family: the query's row in a table of the tags that are allowed, for training.
    """

    words: Sequence[int]
    features: Sequence[Sequence[int]]
    tags: Sequence[int] = ()
    family: int = 0


class _Batch(NamedTuple):
    vectors: Float[Array, "b t d"]
    features: Int[Array, "b t f"]
    piece: Int[Array, "b t"]  # Equal for the tokens of one query, and 0 for padding.


class _Network(nn.Module):
    @nn.compact
    def __call__(self, batch: _Batch, noise: Array | None = None) -> Float[Array, "b t tags"]:
        """Returns logits. `noise` has random bytes for dropout, which NumPy draws far faster."""

        def drop(x: Array, rate: float, start: int, end: int | None) -> Array:
            return x if noise is None else x * (noise[..., start:end] >= 256 * rate) / (1 - rate)

        # The vectors have unit length, so the usual initialiser would make their part too small.
        words = nn.Dense(_WIDTH, kernel_init=nn.initializers.normal(0.3))(2 * batch.vectors)
        table = nn.Embed(_BUCKETS, _WIDTH, embedding_init=nn.initializers.normal(0.1))
        marks = 2 * table(batch.features).sum(2, where=batch.features[..., None] > 0)
        x = drop(words, _WORD_DROPOUT, 0, 1) + drop(marks, _WORD_DROPOUT, 1, 2)
        x, piece = drop(x, _DROPOUT, 2, 2 + _WIDTH).swapaxes(0, 1), batch.piece.T
        forward = _Lstm()(x, piece)
        backward = _Lstm()(x[::-1], piece[::-1])[::-1]
        both = jnp.concatenate([forward, backward], -1).swapaxes(0, 1)
        both = drop(both, _DROPOUT, 2 + _WIDTH, None)
        return nn.Dense(MAX_TAGS, kernel_init=nn.initializers.zeros)(both)


class _Lstm(nn.Module):
    """Runs an LSTM along packed rows, and starts it afresh at each query."""

    @nn.compact
    def __call__(self, x: Float[Array, "t b d"], piece: Int[Array, "t b"]) -> Float[Array, "t b h"]:
        kernel = self.param("recurrent", nn.initializers.lecun_normal(), (_STATE, 4 * _STATE))

        def step(state: tuple[Array, Array], token: tuple[Array, Array]) -> tuple[Any, Array]:
            inputs, continues = token
            hidden, cell = (part * continues[:, None] for part in state)
            write, keep, show, new = jnp.split(inputs + hidden @ kernel, 4, -1)
            cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * nn.tanh(new)
            hidden = nn.sigmoid(show) * nn.tanh(cell)
            return (hidden, cell), hidden

        zeros = jnp.zeros((x.shape[1], _STATE))
        tokens = (nn.Dense(4 * _STATE)(x), piece == jnp.roll(piece, 1, 0))
        return jax.lax.scan(step, (zeros, zeros), tokens)[1]


@jax.jit
def _start(key: Array, batch: _Batch) -> Params:
    return _Network().init(key, batch)


@jax.jit
def _step(
    params: Params,
    state: Any,
    batch: _Batch,
    tags: Int[Array, "b t"],
    allowed: Bool[Array, "b t tags"],
    rate: float,
    noise: Array,
) -> tuple[Params, Any]:
    def loss(params: Params) -> Float[Array, ""]:
        logits = _Network().apply(params, batch, noise)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            jnp.where(allowed, jnp.asarray(logits), -1e4), tags
        )
        return losses.mean(where=batch.piece > 0)

    updates, state = _OPTIMISER.update(jax.grad(loss)(params), state, params)
    return jax.tree.map(lambda p, u: p - rate * u, params, updates), state


def _features(tokens: Tokens) -> Int[np.ndarray, "t f"]:
    ids = np.zeros((len(tokens.words), _MAX_FEATURES), np.int32)
    for row, found in zip(ids, tokens.features, strict=True):
        row[: len(found)] = [1 + id % (_BUCKETS - 1) for id in found[:_MAX_FEATURES]]
    return ids


def _shuffled(examples: Sequence[Tokens], epochs: int, rng: random.Random) -> Iterator[list[int]]:
    """Yields each query once an epoch, as the numbers of its tokens among all the examples'.

    Some values are swapped for others of the same tag, so that the network learns from the words
    around a value and not from the pairs that it happened to see.
    """
    by_tag: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    queries, number = [], 0
    for example in paced(examples):
        runs: list[tuple[Any, list[int]]] = []
        for tag in example.tags:
            if tag % 2 or not tag:  # An even tag above 0 continues a value.
                runs.append((tag and by_tag[example.family, tag], []))
                by_tag[example.family, tag].append(runs[-1][1])
            runs[-1][1].append(number)
            number += 1
        queries.append(runs)
    for _ in range(epochs):
        for runs in rng.sample(queries, len(queries)):
            swapped = (rng.choice(pool) if pool and rng.random() < _SWAP else r for pool, r in runs)
            yield list(itertools.chain.from_iterable(swapped))


def _packed(queries: Iterable[list[int]]) -> Int[np.ndarray, "rows t 2"]:
    """Packs queries into rows of (a token's number, its piece's number). Padding is (0, 0)."""
    rows: list[tuple[list[int], list[int]]] = []
    for query in paced(queries):
        for start in range(0, len(query), _LENGTH):
            piece = query[start : start + _LENGTH]
            row = next((r for r in rows[-_ROWS:] if len(r[0]) + len(piece) <= _LENGTH), None)
            if row is None:
                rows.append(row := ([], []))
            row[1].extend([len(row[0]) + 1] * len(piece))
            row[0].extend(piece)
    packed = np.zeros((len(rows), 2, _LENGTH), np.int32)
    for target, row in paced(zip(packed, rows, strict=True)):
        target[:, : len(row[0])] = row
    return packed.swapaxes(1, 2)


def fit_network(
    examples: Sequence[Tokens],
    vectors: Float[np.ndarray, "words d"],
    allowed: Bool[np.ndarray, "families tags"],
    params: Params | None,
) -> Params:
    """Returns the network's parameters, trained on from `params` if there are any."""
    words = np.concatenate([example.words for example in examples])
    tags = np.concatenate([example.tags for example in examples], dtype=np.int32)
    features = np.concatenate(list(map(_features, paced(examples))))
    families = np.concatenate([[example.family] * len(example.words) for example in examples])
    epochs = _FIRST_EPOCHS if params is None else _LATER_EPOCHS
    epochs = min(epochs, math.ceil(_MAX_STEPS * _ROWS * _LENGTH / len(words)))
    rows = _packed(_shuffled(examples, epochs, random.Random(len(words))))
    steps, state, rng = min(len(rows) // _ROWS, _MAX_STEPS), None, np.random.default_rng(len(words))
    for step in paced(range(steps)):
        at, piece = np.moveaxis(rows[step * _ROWS : (step + 1) * _ROWS], -1, 0)
        batch = _Batch(vectors[words[at]], features[at], piece)
        params = _start(jax.random.key(0), batch) if params is None else params
        state = state or _OPTIMISER.init(params)
        rate = _RATE * min((step + 1) / 20, 1 - step / steps)
        noise = rng.integers(256, size=(*at.shape, 2 + _WIDTH + 2 * _STATE), dtype=np.uint8)
        params, state = _step(params, state, batch, tags[at], allowed[families[at]], rate, noise)
        jax.block_until_ready(params)  # Or a request's own computation would queue behind these.
    return jax.device_get(params)


def logits(
    params: Params, tokens: Tokens, vectors: Float[np.ndarray, "words d"]
) -> Float[np.ndarray, "t tags"]:
    """Returns the network's logits for each token of a query.

    It applies `_Network` in NumPy, so that a request never waits for a compilation or for XLA.
    """
    layers, ids = params["params"], _features(tokens)
    marks = (layers["Embed_0"]["embedding"][ids] * (ids > 0)[..., None]).sum(1)
    x = _dense(layers["Dense_0"], 2 * vectors[list(tokens.words)]) + 2 * marks
    pieces = (x[start : start + _LENGTH] for start in range(0, len(x), _LENGTH))
    return _dense(layers["Dense_1"], np.concatenate([_both_lstms(layers, p) for p in pieces]))


def _dense(layer: Params, x: np.ndarray) -> np.ndarray:
    return x @ layer["kernel"] + layer["bias"]


def _both_lstms(layers: Params, x: Float[np.ndarray, "t d"]) -> Float[np.ndarray, "t 2*h"]:
    """Runs the forward and the backward `_Lstm` in step."""
    ahead, back = layers["_Lstm_0"], layers["_Lstm_1"]
    inputs = np.stack([_dense(ahead["Dense_0"], x), _dense(back["Dense_0"], x[::-1])], 1)
    inputs[..., _STATE : 2 * _STATE] += 1
    hidden = cell = np.zeros((2, _STATE), np.float32)
    states = np.empty((len(x), 2, _STATE), np.float32)
    for gates, state in zip(inputs, states, strict=True):
        gates[0] += hidden[0] @ ahead["recurrent"]
        gates[1] += hidden[1] @ back["recurrent"]
        write, keep, show = expit(gates[:, : 3 * _STATE]).reshape(2, 3, _STATE).swapaxes(0, 1)
        cell = keep * cell + write * np.tanh(gates[:, 3 * _STATE :])
        hidden = np.multiply(show, np.tanh(cell), out=state)
    return np.concatenate([states[:, 0], states[::-1, 1]], 1)
