"""Fits and evaluates log-linear models on sparse features: a classifier, and a linear-chain CRF.

Features are known by their hashes, so a model holds no text. A feature has a weight only for the
classes that it was seen with, which keeps a model with hundreds of classes small.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse
import threadpoolctl
from jaxtyping import Float, Int

from grpo_jax.reuse import priority

_ITERATIONS = 25
_CURVATURE = 0.03  # A guess at the loss's second derivative for each use of a feature.
_CHUNK = 2048  # NumPy holds the GIL while it joins rows, so requests get it between chunks.
_BLAS = threadpoolctl.ThreadpoolController()

Scores = Float[np.ndarray, "rows classes"]
# (scores, other parameters) -> the loss, and its gradients in both.
Loss = Callable[[Scores, np.ndarray], tuple[float, Scores, np.ndarray]]


def hashed(names: Iterable[str]) -> list[int]:
    """Returns a 32-bit hash of each name, which is the same in every process."""
    return [zlib.crc32(name.encode("utf-8", "replace")) for name in names]


class Linear(NamedTuple):
    """Holds a fitted model.

    Attributes:
      features: the features' hashes, sorted.
      starts: where each feature's entries begin in `classes` and `values`, and where the last ends.
      classes: the class of each weight.
      values: the weights.
      extra: a CRF's transition scores, or a classifier's weights for its dense inputs. It has a
        column for each class.
    """

    features: Int[np.ndarray, " f"]
    starts: Int[np.ndarray, " f+1"]
    classes: Int[np.ndarray, " weights"]
    values: Float[np.ndarray, " weights"]
    extra: Float[np.ndarray, "_ classes"]

    def scores(self, rows: Sequence[Sequence[int]]) -> Scores:
        """Returns the summed weights of each row's features. Unknown features count for nothing."""
        ids = np.fromiter(itertools.chain.from_iterable(rows), self.features.dtype)
        at = np.minimum(np.searchsorted(self.features, ids), len(self.features) - 1)
        sizes = (self.starts[at + 1] - self.starts[at]) * (self.features[at] == ids)
        entries = np.repeat(self.starts[at] - np.cumsum(sizes) + sizes, sizes)
        entries += np.arange(len(entries))
        row = np.repeat(np.repeat(np.arange(len(rows)), list(map(len, rows))), sizes)
        shape = (len(rows), self.extra.shape[1])
        cells = row * shape[1] + self.classes[entries]
        return np.bincount(cells, self.values[entries], shape[0] * shape[1]).reshape(shape)


def fit_classifier(
    rows: Sequence[Sequence[int]],
    vectors: Float[np.ndarray, "rows d"],
    targets: Int[np.ndarray, " rows"],
    penalty: float,
) -> Linear:
    """Returns a logistic regression whose logits are `scores(rows) + vectors @ extra`."""

    def loss(scores: Scores, weights: np.ndarray) -> tuple[float, Scores, np.ndarray]:
        logits = scores + vectors @ weights
        logits -= logits.max(1, keepdims=True)
        odds = np.exp(logits)
        totals = odds.sum(1, keepdims=True)
        errors = odds / totals
        errors[np.arange(len(rows)), targets] -= 1
        value = np.log(totals).sum(dtype=float) - logits[np.arange(len(rows)), targets].sum()
        return value, errors, vectors.T @ errors

    classes = targets.max() + 1
    uses = np.outer(np.square(vectors).sum(0), np.ones(classes))
    return _fit(rows, targets, uses, loss, penalty)


def fit_crf(
    sequences: Sequence[Sequence[Sequence[int]]],
    tags: Sequence[Sequence[int]],
    size: int,
    penalty: float,
) -> Linear:
    """Returns a CRF with `size` tags. Each sequence holds the features of each of its tokens.

    Tokens are laid out by position, longest sequence first. Each step of the forward-backward
    algorithm is then one matrix product over a slice, with no padding.
    """
    order = sorted(range(len(tags)), key=lambda i: -len(tags[i]))
    steps = [[i for i in order if len(tags[i]) > t] for t in range(len(tags[order[0]]))]
    rows = [sequences[i][t] for t, step in enumerate(steps) for i in step]
    targets = np.array([tags[i][t] for t, step in enumerate(steps) for i in step])
    starts = np.cumsum([0, *map(len, steps)])
    # For each position after the first: the rows of its tokens, and of the tokens before them.
    links = [
        (slice(starts[t - 1], starts[t - 1] + len(steps[t])), slice(starts[t], starts[t + 1]))
        for t in range(1, len(steps))
    ]
    pairs = np.zeros((size, size), np.float32)
    for before, here in links:
        np.add.at(pairs, (targets[before], targets[here]), 1)

    def loss(scores: Scores, transitions: np.ndarray) -> tuple[float, Scores, np.ndarray]:
        scores -= scores.max(1, keepdims=True)
        emit, move = np.exp(np.maximum(scores, -30)), np.exp(np.clip(transitions, -20, 20))
        forward, totals = emit.copy(), emit.sum(1, keepdims=True)
        forward[: starts[1]] /= totals[: starts[1]]
        for before, here in links:
            forward[here] *= forward[before] @ move
            totals[here] = forward[here].sum(1, keepdims=True)
            forward[here] /= totals[here]
        backward, expected = np.ones_like(emit), np.zeros_like(move)
        for before, here in reversed(links):
            ahead = backward[here] * emit[here] / totals[here]
            backward[before] = ahead @ move.T
            expected += forward[before].T @ ahead
        errors, right = forward * backward, (np.arange(len(rows)), targets)
        errors[right] -= 1
        gold = scores[right].sum(dtype=float) + (pairs * transitions).sum(dtype=float)
        return np.log(totals).sum(dtype=float) - gold, errors, expected * move - pairs

    return _fit(rows, targets, 4 * pairs + len(rows) / size / 10, loss, penalty)


def _fit(
    rows: Sequence[Sequence[int]],
    targets: Int[np.ndarray, " rows"],
    extra_uses: Float[np.ndarray, "_ classes"],
    loss: Loss,
    penalty: float,
) -> Linear:
    """Minimises `loss` plus `penalty` times the squared weights, by L-BFGS.

    Each parameter is scaled by how much it is used, so that rare features converge as soon as
    common ones. `extra_uses` says that for the model's other parameters, and gives their shape.
    """
    size, lengths = extra_uses.shape[1], list(map(len, rows))
    chunks = [
        np.concatenate(rows[i : i + _CHUNK]) for i in priority.paced(range(0, len(rows), _CHUNK))
    ]
    features, columns = np.unique(np.concatenate(chunks), return_inverse=True)
    present = (np.ones(len(columns), np.float32), columns, np.cumsum([0, *lengths]))
    matrix = scipy.sparse.csr_array(present, (len(rows), len(features)))
    cells, uses = np.unique(columns * size + np.repeat(targets, lengths), return_counts=True)
    scale = (2 * penalty + _CURVATURE * np.append(uses, extra_uses)) ** -0.5
    table = np.zeros((len(features), size), np.float32)

    def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        priority.give_way()
        weights = scaled * scale
        table.ravel()[cells] = weights[: len(cells)]
        extra = weights[len(cells) :].reshape(extra_uses.shape).astype(np.float32)
        value, errors, extra_gradient = loss(matrix @ table, extra)
        gradient = np.append((matrix.T @ errors).ravel()[cells], extra_gradient)
        return value + penalty * weights @ weights, (gradient + 2 * penalty * weights) * scale

    options = {"maxiter": _ITERATIONS, "maxcor": 5, "ftol": 1e-4}
    with _BLAS.limit(limits=1, user_api="blas"):  # On a busy machine, more threads only spin.
        found = scipy.optimize.minimize(
            objective, np.zeros(len(scale)), method="L-BFGS-B", jac=True, options=options
        )
    weights = (found.x * scale).astype(np.float32)
    return Linear(
        features.astype(np.uint32),
        np.searchsorted(cells // size, np.arange(len(features) + 1)).astype(np.int32),
        (cells % size).astype(np.int32),
        weights[: len(cells)],
        weights[len(cells) :].reshape(extra_uses.shape),
    )


class Chain:
    """Holds a distribution over the taggings of one sequence, from its CRF scores."""

    def __init__(self, scores: Scores, transitions: Float[np.ndarray, "tags tags"]) -> None:
        self._scores = scores - scores.max(1, keepdims=True)
        self._transitions, self._move = transitions, np.exp(transitions, dtype=float)
        self._emit = np.exp(self._scores)
        self._forward, self._totals = self._emit.copy(), np.ones(len(scores))
        for t, row in enumerate(self._forward):
            row *= self._forward[t - 1] @ self._move if t else 1
            self._totals[t] = row.sum()
            row /= self._totals[t]

    def best(self) -> list[int]:
        """Returns the most probable tagging, by the Viterbi algorithm."""
        totals, pointers = self._scores[0], []
        for scores in self._scores[1:]:
            paths = totals[:, None] + self._transitions
            pointers.append(paths.argmax(0))
            totals = paths.max(0) + scores
        tags = [int(totals.argmax())]
        for pointer in reversed(pointers):
            tags.append(int(pointer[tags[-1]]))
        return tags[::-1]

    def probability(self, tags: Sequence[int]) -> float:
        """Returns the probability of a whole tagging."""
        score = self._scores[np.arange(len(tags)), tags].sum()
        score += self._transitions[list(tags[:-1]), list(tags[1:])].sum()
        return float(np.exp(score - np.log(self._totals).sum()))

    def least_marginal(self, tags: Sequence[int]) -> float:
        """Returns the lowest probability that any one token has its tag."""
        backward, least = np.ones(len(self._move)), 1.0
        for t in reversed(range(len(tags))):
            least = min(least, self._forward[t, tags[t]] * backward[tags[t]])
            backward = self._move @ (backward * self._emit[t]) / self._totals[t]
        return float(least)
