"""Predicts which candidate reads are useful, with a small Flax network.

At each turn that the model wrote, each candidate gets a label. The model made it `NOW` (before the
user spoke again), `LATER` (but before its next write), or `NEVER`. A read that memory went on to
serve gets no label.

One network is trained for each fold of the conversations, and scores the fold that it has not seen.
`calibration.py` sets the thresholds on those scores. Requests are scored by all the networks.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from grpo_jax import seeds
from grpo_jax.reuse.lookups.calibration import (
    MIN_GROUPS,
    MIN_SCORE,
    Audit,
    Scored,
    Thresholds,
    calibrate,
)
from grpo_jax.reuse.lookups.candidates import (
    FIRST_HINT,
    MAX_TRAITS,
    NUM_NUMBERS,
    Candidate,
    Sources,
    State,
    count_copies,
)
from grpo_jax.reuse.lookups.sketch import Read, Sketch
from grpo_jax.reuse.priority import paced

NOW, LATER, NEVER = range(3)

# The networks and their training.
_FOLDS = 4
_WIDTH = 16
_BUCKETS = 4096  # Traits are hashed to this many rows. Row 0 stands for none.
_STEPS = 60
_PRIOR = 1.0  # The weight of the L2 penalty, against the sum of the examples' losses.
_ROWS = 4096  # Examples are padded or sampled to this many, so that one shape is compiled.
# A smaller scale means a stronger prior. These inputs can tell single tasks apart, and so overfit:
# all numbers but the first two, which are the sources' precision, and the hints.
_NUMBER_SCALES = np.where(np.arange(NUM_NUMBERS) < 2, 1, 0.3).astype(np.float32)
_TRAIT_SCALES = np.where(np.arange(MAX_TRAITS) < FIRST_HINT, 1, 0.5).astype(np.float32)
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.1, _STEPS), b1=0.8)

_LATER_WEIGHT = 0.6  # A read that can wait is worth less, since a later turn will know more.
# Conversations that all start with the same few reads may be repeats of a few tasks, which say
# little about new ones. They count as independent only if they have this many of the 64 wordings.
_MIN_WORDINGS = 40


class _Example(NamedTuple):
    """Holds a candidate at one of the model's turns, with what became of it."""

    candidate: Candidate
    outcome: int
    conversation: int
    step: int


@dataclass(frozen=True)
class LookupPolicy:
    """Holds all that look-ups have learned about one partition.

    Attributes:
      sources: where arguments come from.
      params: the networks' parameters, stacked by fold.
      thresholds: the lowest scores that are served. They are infinite if the budget cannot be kept.
      evidence: in how many conversations without memory's turns it would have served a read.
      has_dialogue: whether most conversations go on after their first answer.
    """

    sources: Sources
    params: Any
    thresholds: Thresholds
    evidence: int
    has_dialogue: bool

    def predict(self, candidates: Sequence[Candidate]) -> Float[np.ndarray, "n 3"]:
        """Returns each candidate's chances of `NOW`, `LATER` and `NEVER`, averaged over folds."""
        return _chances(self.params, *_arrays(candidates, len(candidates))).mean(0)

    def to_json(self) -> dict[str, Any]:
        """Returns the policy as JSON data with arrays, for `LearnedModels.save`."""
        return vars(self) | {"sources": self.sources.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "LookupPolicy":
        """Returns the policy that `to_json` wrote."""
        sources, thresholds = Sources.from_json(data["sources"]), Thresholds(*data["thresholds"])
        return cls(sources, data["params"], thresholds, data["evidence"], data["has_dialogue"])


def score(chances: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " n"]:
    """Returns what serving each read would gain, as a share of its gain and its waste together."""
    gain = chances[:, NOW] + _LATER_WEIGHT * chances[:, LATER]
    return gain / (gain + chances[:, NEVER] + 1e-9)


def fit_lookups(sketches: Sequence[Sketch], waste_budget: float, seed: int) -> LookupPolicy | None:
    """Returns a calibrated policy for sketches, oldest first, or None if they show no read."""
    groups = np.array([sketch.group for sketch in sketches])
    wordings = np.array([sketch.wording for sketch in sketches])
    if len(set(groups)) < MIN_GROUPS and len(set(wordings)) >= _MIN_WORDINGS:
        groups = wordings
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    counts, examples = list(map(count_copies, paced(sketches))), list[_Example]()
    for fold in range(_FOLDS):
        others = Sources.of(c for c, f in zip(counts, folds, strict=True) if f != fold)
        for index in paced(np.flatnonzero(folds == fold).tolist()):
            examples += _examples(sketches[index], others, index)
    if not any(example.outcome == NOW for example in examples):
        return None

    conversation = np.array([example.conversation for example in examples])
    labels = np.array([example.outcome for example in examples])
    numbers, traits = _arrays([example.candidate for example in examples], len(examples))
    rows, weights = _sample(labels, seed)
    weights *= _independence(examples, groups)[rows]
    seen = weights * (folds[conversation[rows]] != np.arange(_FOLDS)[:, None])
    key = jax.random.key(seeds.derive("look-ups", seed) % 2**31)
    params = jax.device_get(_train(key, numbers[rows], traits[rows], labels[rows], seen))

    unseen = _chances(params, numbers, traits)[folds[conversation], np.arange(len(examples))]
    audits = {i: Audit(s, groups[i], []) for i, s in enumerate(sketches) if not s.is_served}
    for (candidate, outcome, index, step), value in zip(examples, score(unseen), strict=True):
        if index in audits and value >= MIN_SCORE:
            audits[index].scored.append(Scored(step, candidate, value, outcome != NEVER))
    thresholds, evidence = calibrate(list(audits.values()), waste_budget)
    users = [sum(step.speaker == "user" for step in sketch.steps) for sketch in sketches]
    return LookupPolicy(
        Sources.of(counts), params, thresholds, evidence, bool(np.median(users) > 1)
    )


def _examples(sketch: Sketch, sources: Sources, conversation: int) -> Iterator[_Example]:
    """Yields the candidates at each turn that the model wrote, with what became of them.

    A conversation has no known end, so a read that has not been made yet counts as never made.
    """
    made: dict[Read, int | None] = {}  # None if memory made it, which is no label.
    outcomes_at = {}
    for index, step in reversed(list(enumerate(sketch.steps))):
        if step.writes:
            made = {}
        elif step.speaker == "user":
            made = {read: LATER if o == NOW else o for read, o in made.items()}
        outcome = NOW if step.speaker == "model" else None
        made = made | dict.fromkeys(step.reads, outcome)
        if step.speaker == "model":
            outcomes_at[index] = made
    state = State(sketch, sources)
    for index, outcomes in reversed(outcomes_at.items()):
        state.advance(index)
        for candidate in state.candidates():
            if (outcome := outcomes.get(candidate.read, NEVER)) is not None:
                yield _Example(candidate, outcome, conversation, index)


def _independence(examples: Sequence[_Example], groups: np.ndarray) -> Float[np.ndarray, " n"]:
    """Returns a weight for each example, which is lower the more others share its fate.

    Those are its siblings at that turn, and the same in other conversations of its group.
    """
    families = [(e.conversation, e.step, e.candidate.family) for e in examples]
    siblings, sizes = collections.Counter(families), np.bincount(groups)
    return np.array([(siblings[f] * sizes[groups[f[0]]]) ** -0.5 for f in families])


def _sample(labels: Int[np.ndarray, " n"], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to train on, padded to `_ROWS`, and their weights.

    Most candidates are never made. If there are too many rows, a sample of those stands for all.
    """
    rows, weights = np.zeros(_ROWS, int), np.zeros(_ROWS, np.float32)
    random, is_never = np.random.default_rng(seed), labels == NEVER
    start = 0
    for kind, reserved in ((~is_never, min(is_never.sum(), _ROWS // 2)), (is_never, 0)):
        kept = random.permutation(np.flatnonzero(kind))[: _ROWS - reserved - start]
        rows[start : start + len(kept)] = kept
        weights[start : start + len(kept)] = kind.sum() / max(len(kept), 1)
        start += len(kept)
    return rows, weights


def _arrays(candidates: Sequence[Candidate], size: int) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.array([c.numbers for c in candidates], np.float32).reshape(size, NUM_NUMBERS)
    traits = np.zeros((size, MAX_TRAITS), np.int32)
    for row, candidate in zip(traits, candidates, strict=True):
        row[: len(candidate.traits)] = [t and 1 + t % (_BUCKETS - 1) for t in candidate.traits]
    return numbers * _NUMBER_SCALES, traits


class Network(nn.Module):
    """Maps a candidate to the logits of `NOW`, `LATER` and `NEVER`."""

    @nn.compact
    def __call__(
        self, numbers: Float[Array, "n f"], traits: Int[Array, "n t"]
    ) -> Float[Array, "n 3"]:
        """Adds an MLP of the numbers, which has a skip connection, to each trait's own term."""
        hidden = nn.relu(nn.Dense(_WIDTH, name="hidden")(numbers))
        logits = nn.Dense(3, name="out")(jnp.concatenate([hidden, numbers], -1))
        terms = nn.Embed(_BUCKETS, 3, embedding_init=nn.initializers.zeros, name="traits")(traits)
        return logits + (terms * ((traits > 0) * _TRAIT_SCALES)[..., None]).sum(-2)


def _chances(
    params: Any, numbers: np.ndarray, traits: np.ndarray
) -> Float[np.ndarray, "folds n 3"]:
    """Applies each fold's `Network` in NumPy, so that a request never waits for a compilation."""
    hidden, out, table = (params["params"][name] for name in ("hidden", "out", "traits"))
    inner = np.maximum(numbers @ hidden["kernel"] + hidden["bias"][:, None], 0)
    logits = inner @ out["kernel"][:, :_WIDTH] + numbers @ out["kernel"][:, _WIDTH:]
    terms = (table["embedding"][:, traits] * ((traits > 0) * _TRAIT_SCALES)[..., None]).sum(-2)
    return softmax(logits + out["bias"][:, None] + terms, -1)


@jax.jit
def _train(
    key: Array,
    numbers: Float[Array, "n f"],
    traits: Int[Array, "n t"],
    labels: Int[Array, " n"],
    seen: Float[Array, "folds n"],
) -> Any:
    """Returns the stacked parameters of each fold's network. `seen` weighs its training rows."""

    def train_fold(weights: Float[Array, " n"]) -> Any:
        def loss(params: Any) -> Float[Array, ""]:
            logits = jnp.asarray(Network().apply(params, numbers, traits))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            penalty = _PRIOR * optax.tree.norm(params, squared=True)
            return (losses @ weights + penalty) / jnp.maximum(weights.sum(), 1)

        def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            params, state = carry
            updates, state = _OPTIMISER.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        params = Network().init(key, numbers[:1], traits[:1])
        return jax.lax.fori_loop(0, _STEPS, step, (params, _OPTIMISER.init(params)))[0]

    return jax.vmap(train_fold)(seen)
