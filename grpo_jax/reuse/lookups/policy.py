"""Predicts which candidate reads are useful, and keeps the wasted ones within the budget.

Labels: at each turn that the model wrote, each candidate was made now, later (but before the next
write), or never. A read that memory went on to serve says only that it was not made now.

Network: a small MLP over the candidate's numbers, plus a learned term for each of its traits.

Threshold: one network is trained for each fold of the conversations, and scores the fold that it
has not seen. The conversations in which memory served nothing then show what any threshold would
have served and wasted. The lowest one is taken at which an upper bound on the waste is within the
budget. If there is none, nothing is served.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import softmax

from grpo_jax import seeds
from grpo_jax.reuse.lookups.candidates import MAX_TRAITS, NUM_NUMBERS, Candidate, Sources, State
from grpo_jax.reuse.lookups.sketch import Read, Sketch

NOW, LATER, NEVER = range(3)

# The networks and their training.
_FOLDS = 4
_WIDTH = 16
_BUCKETS = 4096  # Traits are hashed to this many rows. Row 0 stands for none.
_STEPS = 100
_PRIOR = 1.0  # The weight of the L2 penalty, against the sum of the examples' losses.
_SIZES = (2048, 8192)  # Examples are padded to these, so that few shapes are compiled.
_OPTIMISER = optax.adam(optax.cosine_decay_schedule(0.1, _STEPS), b1=0.8)

# Calibration.
_LATER_WEIGHT = 0.5  # A read that can wait is worth less, since the next turn will know more.
_MIN_SCORE = 0.3
_Z = 1.28  # The bound on the waste is one-sided, at 90%.
_MIN_GROUPS = 5
_RECENT = (4, 8, 16, 32)  # The waste of the latest so many conversations is tested for a rise.
_Z_OF_RISE = 2.5


class _Example(NamedTuple):
    """Holds a candidate at one of the model's turns, with the outcomes that it may have had."""

    candidate: Candidate
    outcomes: tuple[int, ...]
    conversation: int
    writes: int  # How many turns with a write came before it.


@dataclass(frozen=True)
class LookupPolicy:
    """Holds all that look-ups have learned about one partition.

    Attributes:
      sources: where arguments come from.
      params: the networks' parameters, stacked by fold.
      threshold: the lowest score that is served. It is infinite if the budget cannot be kept.
      evidence: in how many conversations without memory's turns it would have served a read.
      has_dialogue: whether most conversations go on after their first answer.
    """

    sources: Sources
    params: Any
    threshold: float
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
        return cls(**data | {"sources": Sources.from_json(data["sources"])})


def score(chances: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " n"]:
    """Returns what serving each read would gain, as a share of its gain and its waste together."""
    gain = chances[:, NOW] + _LATER_WEIGHT * chances[:, LATER]
    return gain / (gain + chances[:, NEVER] + 1e-9)


def fit_lookups(sketches: Sequence[Sketch], waste_budget: float, seed: int) -> LookupPolicy | None:
    """Trains and calibrates a policy on sketches, oldest first. Returns None if none has a label."""
    groups = np.array([sketch.group for sketch in sketches])
    if len(set(groups)) < 2 * _FOLDS:  # They all look up the same few things.
        groups = np.arange(len(sketches))
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    examples: list[_Example] = []
    for fold in range(_FOLDS):
        others = Sources.count(s for s, f in zip(sketches, folds, strict=True) if f != fold)
        for index in np.flatnonzero(folds == fold).tolist():
            examples += _examples(sketches[index], others, index)
    if not any(example.outcomes == (NOW,) for example in examples):
        return None

    conversation = np.array([example.conversation for example in examples])
    allowed = np.array([[o in e.outcomes for o in (NOW, LATER, NEVER)] for e in examples])
    numbers, traits = _arrays([example.candidate for example in examples], len(examples))
    rows, weights = _sample(allowed, seed)
    seen = weights * (folds[conversation[rows]] != np.arange(_FOLDS)[:, None])
    key = jax.random.key(seeds.derive("look-ups", seed) % 2**31)
    params = jax.device_get(_train(key, numbers[rows], traits[rows], allowed[rows], seen))

    unseen = _chances(params, numbers, traits)[folds[conversation], np.arange(len(examples))]
    is_served = [sketch.is_served for sketch in sketches]
    reads: dict[tuple[int, int, Read], tuple[float, bool]] = {}
    for example, value in zip(examples, score(unseen).tolist(), strict=True):
        if not is_served[example.conversation]:
            read = (example.conversation, example.writes, example.candidate.read)
            reads[read] = max(reads.get(read, (0, False)), (value, example.outcomes == (NEVER,)))
    where = np.array([read[0] for read in reads], int)
    scores, wasted = np.array(list(reads.values())).reshape(-1, 2).T
    threshold = calibrate(scores, wasted > 0, where, groups[where], waste_budget)
    users = [sum(step.speaker == "user" for step in sketch.steps) for sketch in sketches]
    evidence = len(set(where[scores >= threshold]))
    return LookupPolicy(
        Sources.count(sketches), params, threshold, evidence, bool(np.median(users) > 1)
    )


def calibrate(
    scores: Float[np.ndarray, " n"],
    wasted: Bool[np.ndarray, " n"],
    conversations: Int[np.ndarray, " n"],
    groups: Int[np.ndarray, " n"],
    waste_budget: float,
) -> float:
    """Returns the lowest threshold whose waste is within the budget, or infinity.

    Each row is one read that the policy could have served, with the highest score that it reached.
    Conversations are numbered by age. A threshold also fails if the latest of them clearly break
    the budget, as they do after a change of model.
    """
    threshold = math.inf
    for level in np.arange(0.98, _MIN_SCORE, -0.01):
        served = scores >= level
        share, error = _waste(wasted[served], groups[served])
        if len(set(groups[served])) >= _MIN_GROUPS and share + _Z * error <= waste_budget:
            latest = np.unique(conversations[served])[::-1]
            recent = (served & np.isin(conversations, latest[:n]) for n in _RECENT)
            tests = (_waste(wasted[mask], conversations[mask]) for mask in recent)
            if all(share - _Z_OF_RISE * error <= waste_budget for share, error in tests):
                threshold = float(level)
    return threshold


def _waste(wasted: Bool[np.ndarray, " n"], groups: Int[np.ndarray, " n"]) -> tuple[float, float]:
    """Returns the share of reads that are wasted, and its standard error.

    Reads of one group go wrong together, so the error is that of a cluster sample, and at least the
    binomial one. One wasted and one useful read are added, so that a few reads prove nothing.
    """
    total = len(wasted) + 2
    share = (wasted.sum() + 1) / total
    residuals = np.bincount(groups, wasted - share)
    return share, math.sqrt(max(residuals @ residuals, total * share * (1 - share))) / total


def _examples(sketch: Sketch, sources: Sources, conversation: int) -> Iterator[_Example]:
    """Yields the candidates at each turn that the model wrote, with what became of them.

    A conversation has no known end, so a read that has not been made yet counts as never made.
    """
    made: dict[Read, tuple[int, ...]] = {}
    outcomes_at = {}
    for index, step in reversed(list(enumerate(sketch.steps))):
        made = {} if step.writes else made
        if step.speaker == "model":
            outcomes_at[index] = made | dict.fromkeys(step.reads, (NOW,))
        later = (LATER,) if step.speaker == "model" else (LATER, NEVER)
        made = made | dict.fromkeys(step.reads, later)
    state, writes = State(sketch, sources), 0
    for index, outcomes in reversed(outcomes_at.items()):
        state.advance(index)
        for candidate in state.candidates():
            yield _Example(candidate, outcomes.get(candidate.read, (NEVER,)), conversation, writes)
        writes += sketch.steps[index].writes


def _sample(allowed: Bool[np.ndarray, "n 3"], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to train on, padded to one of `_SIZES`, and their weights.

    Most candidates are never made. If there are too many rows, a sample of those stands for all.
    """
    size = next((size for size in _SIZES if size >= len(allowed)), _SIZES[-1])
    rows, weights = np.zeros(size, int), np.zeros(size, np.float32)
    random, is_never = np.random.default_rng(seed), ~allowed[:, [NOW, LATER]].any(1)
    start = 0
    for kind, reserved in ((~is_never, min(is_never.sum(), size // 2)), (is_never, 0)):
        kept = random.permutation(np.flatnonzero(kind))[: size - reserved - start]
        rows[start : start + len(kept)] = kept
        weights[start : start + len(kept)] = kind.sum() / max(len(kept), 1)
        start += len(kept)
    return rows, weights


def _arrays(candidates: Sequence[Candidate], size: int) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.array([c.numbers for c in candidates], np.float32).reshape(size, NUM_NUMBERS)
    traits = np.zeros((size, MAX_TRAITS), np.int32)
    for row, candidate in zip(traits, candidates, strict=True):
        row[: len(candidate.traits)] = [1 + trait % (_BUCKETS - 1) for trait in candidate.traits]
    return numbers, traits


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
        return logits + (terms * (traits > 0)[..., None]).sum(-2)


def _chances(
    params: Any, numbers: np.ndarray, traits: np.ndarray
) -> Float[np.ndarray, "folds n 3"]:
    """Applies each fold's `Network` in NumPy, so that a request never waits for a compilation."""
    hidden, out, table = (params["params"][name] for name in ("hidden", "out", "traits"))
    inner = np.maximum(numbers @ hidden["kernel"] + hidden["bias"][:, None], 0)
    logits = inner @ out["kernel"][:, :_WIDTH] + numbers @ out["kernel"][:, _WIDTH:]
    terms = (table["embedding"][:, traits] * (traits > 0)[..., None]).sum(-2)
    return softmax(logits + out["bias"][:, None] + terms, -1)


@jax.jit
def _train(
    key: Array,
    numbers: Float[Array, "n f"],
    traits: Int[Array, "n t"],
    allowed: Bool[Array, "n 3"],
    seen: Float[Array, "folds n"],
) -> Any:
    """Returns the stacked parameters of each fold's network. `seen` weighs its training rows."""

    def train_fold(weights: Float[Array, " n"]) -> Any:
        def loss(params: Any) -> Float[Array, ""]:
            logprobs = jax.nn.log_softmax(jnp.asarray(Network().apply(params, numbers, traits)))
            losses = -jax.nn.logsumexp(jnp.where(allowed, logprobs, -1e9), -1)
            penalty = _PRIOR * optax.tree.norm(params, squared=True)
            return (losses @ weights + penalty) / jnp.maximum(weights.sum(), 1)

        def step(_: int, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            params, state = carry
            updates, state = _OPTIMISER.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        params = Network().init(key, numbers[:1], traits[:1])
        return jax.lax.fori_loop(0, _STEPS, step, (params, _OPTIMISER.init(params)))[0]

    return jax.vmap(train_fold)(seen)
