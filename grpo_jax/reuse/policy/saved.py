"""Saves a partition's training in the store, and reads it back in any process.

It is made of numbers, entries' ids and the names of tools and arguments. Words are only hashes in
it, and nothing in it is code. A forget deletes it (see `memory.learned`).
"""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_jax.memory.records import digest
from grpo_jax.reuse.adapter import ACTIONS, Features, Weights
from grpo_jax.reuse.adapter.linear import Linear
from grpo_jax.reuse.adapter.tagger import FamilyCrf, TaggerWeights
from grpo_jax.reuse.adapter.wording import Router
from grpo_jax.reuse.corpus import Trusted
from grpo_jax.reuse.episodes import Schemas
from grpo_jax.reuse.policy import Outcome, PolicyInput, ReusePolicy
from grpo_jax.reuse.policy.calibration import Thresholds
from grpo_jax.reuse.priority import paced

_VERSION = 1  # Raise it when a feature or a network changes, so that older weights are not used.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """Holds what a learner needs to serve, and to go on learning, without training again.

    Attributes:
      weights: the adapter's.
      policy: the policy, with its thresholds.
      error_budget: the budget that those thresholds keep.
      examples: the ids of the episodes that had been read at that training.
      outcomes: the policy's labels, by the id of their episode.
      traffic: the latest proposals.
      drifted_at: the store's position at the last drift.
      backed_off: whether the policy has yet to be trained after that drift.
      size_at_refold: the number of programs when all were last labelled afresh.
    """

    weights: Weights
    policy: ReusePolicy
    error_budget: float
    examples: Sequence[str]
    outcomes: Mapping[str, Sequence[Outcome]]
    traffic: Sequence[PolicyInput]
    drifted_at: int
    backed_off: bool
    size_at_refold: int


_PLAIN = ("error_budget", "examples", "drifted_at", "backed_off", "size_at_refold")


def save(training: Training, trusted: Trusted, schemas: Schemas, erasures: int) -> int:
    """Saves a training and returns its `number`, or 0 if `Store.erasures` is not `erasures`."""
    (router, taggers), policy, outcomes = training.weights, training.policy, training.outcomes
    labelled = [outcome for found in paced(outcomes.values()) for outcome in found]
    data = {name: getattr(training, name) for name in _PLAIN} | {
        "setting": _setting(trusted, schemas),
        "router": router,
        "crfs": list(taggers.crfs.items()),
        "network": [taggers.roles, taggers.params],
        "policy": [policy.params, policy.thresholds, policy.max_novelty],
        "outcomes": {id: [o.right for o in found] for id, found in paced(outcomes.items())},
        "labelled": _columns(labelled),
        "traffic": _columns(training.traffic),
    }
    return trusted.store.learned.save(trusted.partition, _name(trusted), data, erasures)


def number(trusted: Trusted) -> int:
    """Returns the number of the saved training, which changes when any process saves another."""
    return trusted.store.learned.number(trusted.partition, _name(trusted))


def lock(trusted: Trusted) -> contextlib.AbstractContextManager[bool]:
    """Yields whether this process may train the partition now, which no other then may."""
    return trusted.store.learned.training(trusted.partition, _name(trusted))


def load(trusted: Trusted, schemas: Schemas) -> Training | None:
    """Returns the saved training, or None if there is none for these tools and this embedder."""
    if (data := trusted.store.learned.load(trusted.partition, _name(trusted))) is None:
        return None
    try:
        return _training(data) if data["setting"] == _setting(trusted, schemas) else None
    except (KeyError, IndexError, TypeError, ValueError):
        _log.warning("What partition %s learned is damaged, so it learns anew.", trusted.partition)
        return None


def _name(trusted: Trusted) -> str:
    return "adapter with unrated episodes" if trusted.unrated else "adapter"


def _setting(trusted: Trusted, schemas: Schemas) -> str:
    """Returns a digest of all that must be the same for saved weights to apply."""
    return digest([_VERSION, Features._fields, trusted.store.embedder_name, dict(schemas)])


def _training(data: Mapping[str, Any]) -> Training:
    families, model = data["router"]
    router = Router(list(map(tuple, families)), model and Linear(*model))
    crfs = {tuple(tools): FamilyCrf(labels, Linear(*crf)) for tools, (labels, crf) in data["crfs"]}
    (roles, network), (params, thresholds, max_novelty) = data["network"], data["policy"]
    cases, outcomes = _cases(data["labelled"])[::-1], dict[str, list[Outcome]]()
    for id, labels in data["outcomes"].items():
        outcomes[id] = [Outcome(**vars(cases.pop()), right=right) for right in labels]
    return Training(
        weights=Weights(router, TaggerWeights(crfs, roles, network)),
        policy=ReusePolicy(params, Thresholds(*thresholds), max_novelty),
        outcomes=outcomes,
        traffic=_cases(data["traffic"]),
        **{name: data[name] for name in _PLAIN},
    )


def _columns(cases: Sequence[PolicyInput]) -> list[np.ndarray]:
    return [
        np.array([case.query for case in cases], np.int64),
        np.array([ACTIONS.index(case.action) for case in cases], np.int8),
        np.array([np.array(case.features, np.float32) for case in paced(cases)]),
    ]


def _cases(columns: Sequence[np.ndarray]) -> list[PolicyInput]:
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        PolicyInput(query, ACTIONS[action], Features(*found))
        for query, action, found in paced(rows)
    ]
