"""The Q-function as what the loop trains. Its replay buffer is saved with the optimiser's state."""

import collections
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from grpo_jax import seeds
from grpo_jax.learning.learner import State
from grpo_jax.methods.memento import bank
from grpo_jax.methods.memento.agent import CaseTrajectory
from grpo_jax.methods.memento.bank import Retriever
from grpo_jax.methods.memento.q_function import QNetwork, Replay
from grpo_jax.models import sharding
from grpo_jax.models.decoder import Weights
from grpo_jax.types import Trajectory

_HELD_OUT_EVERY = 5

_initial_weights = jax.jit(QNetwork().init)


def is_held_out(question: str) -> bool:
    """Says whether a question gives Q no gradient. All attempts at one question agree."""
    return seeds.derive("held out", bank.key(question)) % _HELD_OUT_EVERY == 0


class QTrainee:
    """The `Trainee` of the Q-function.

    `work` is the running totals of the frozen models' samplers, which each step reports.
    """

    def __init__(
        self,
        retriever: Retriever,
        optimizer: optax.GradientTransformation,
        updates: int,
        capacity: int,
        seed: int = 0,
        work: Sequence[MutableMapping[str, float]] = (),
    ) -> None:
        self._retriever, self._optimizer, self._capacity = retriever, optimizer, capacity
        self._seed, self._work = seeds.derive(seed, "q") % 2**31, work
        self._no_choice = retriever.describe("", [])
        self._fit = jax.jit(functools.partial(retriever.q.fit, optimizer, updates, retriever.count))
        self.mesh = sharding.make_mesh(devices=jax.local_devices()[:1])
        self.shapes = sharding.abstract(self.mesh, jax.eval_shape(self.untrained))

    def untrained(self) -> Weights:
        """Returns the initial weights."""
        return dict(_initial_weights(jax.random.key(self._seed), self._no_choice))

    def init(self, trainable: Weights) -> State:
        """Returns a fresh state, with an empty replay buffer."""
        nothing = Replay(self._no_choice, np.float32(0), np.bool_(False))
        replay = jax.tree.map(lambda x: np.zeros((self._capacity, *x.shape), x.dtype), nothing)
        return State(trainable, {"adam": self._optimizer.init(trainable), "replay": replay}, None)

    def warm_up(self, state: State) -> None:
        """Compiles the update."""
        self.learn(state, [])

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the retriever rank with these weights."""
        self._retriever.weights = jax.device_get(trainable)
        for totals in self._work:
            totals.clear()

    def stop_acting(self) -> dict[str, float]:
        """Returns the frozen models' work since `act_with`."""
        work: collections.Counter[str] = collections.Counter()
        for totals in self._work:
            work.update(totals)
        return dict(work)

    def learn(
        self, state: State, trajectories: Sequence[Trajectory]
    ) -> tuple[State, dict[str, float]]:
        """Adds scored attempts to the replay buffer, and fits Q to it."""
        # Through the host, so that a restored state compiles to the same program as a fresh one.
        weights, kept = jax.device_get((state.trainable, state.optimizer))
        rows = [_row(attempt) for attempt in trajectories if "success" in attempt.rewards]
        replay = jax.tree.map(self._append, kept["replay"], *rows)
        weights, adam, measured = self._fit(weights, kept["adam"], replay)
        metrics = {name: float(value) for name, value in measured.items()}
        metrics |= {"q/pairs": float(replay.choices.shown.sum()), "skipped_updates": 0.0}
        return State(weights, {"adam": adam, "replay": replay}, None), metrics

    def _append(self, old: np.ndarray, *new: Any) -> np.ndarray:
        return np.concatenate([old, *(np.asarray(row)[None] for row in new)])[-self._capacity :]


def _row(attempt: Trajectory) -> Replay:
    assert isinstance(attempt, CaseTrajectory)
    reward = np.float32(attempt.rewards["success"])
    return Replay(attempt.choice, reward, np.bool_(is_held_out(attempt.case.question)))
