"""What the loop trains: some weights, and whatever acts with them."""

import collections
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import hosts
from grpo_jax.learning.learner import Learner, State
from grpo_jax.models.decoder import Weights
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.types import Trajectory

Metrics = dict[str, float]


class Trainee(Protocol):
    @property
    def mesh(self) -> Mesh: ...

    @property
    def shapes(self) -> Weights:
        """Of the trainable weights, with their shardings."""

    @property
    def untrained(self) -> Callable[[], Weights]: ...

    def init(self, trainable: Weights) -> State: ...

    def warm_up(self, state: State) -> None:
        """Compiles every shape now, so that no step has to."""

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        """Makes the agent use these weights."""

    def stop_acting(self) -> Metrics:
        """Frees what acting needed, and returns the work done since `act_with`."""

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]: ...


@dataclass(frozen=True)
class LanguageTrainee:
    """A local language model."""

    model: LocalModel
    learner: Learner
    shapes: Weights
    untrained: Callable[[], Weights]

    @property
    def mesh(self) -> Mesh:
        return self.learner.mesh

    def init(self, trainable: Weights) -> State:
        return self.learner.init(trainable)

    def warm_up(self, state: State) -> None:
        self.learner.warm_up(state)
        self.act_with(state.trainable)
        self.model.sampler.warm_up()

    def act_with(self, trainable: Weights, version: int = 0) -> None:
        self.model.sampler.work.clear()
        self.model.load(hosts.local_copy(self.learner.frozen | trainable, self.mesh), version)

    def stop_acting(self) -> Metrics:
        self.model.sampler.release()
        return dict(self.model.sampler.work)

    def learn(self, state: State, trajectories: Sequence[Trajectory]) -> tuple[State, Metrics]:
        return learn(self.learner, state, trajectories)


def learn(
    learner: Learner, state: State, trajectories: Sequence[Trajectory]
) -> tuple[State, Metrics]:
    """The updates on one batch, under any objective. With nothing to learn, there are none."""
    # Neighbours share their openings, so they stay in one minibatch.
    cuts = [i * len(trajectories) // learner.minibatches for i in range(learner.minibatches + 1)]
    packed = [learner.pack(trajectories[start:end]) for start, end in itertools.pairwise(cuts)]
    batches = list(itertools.chain(*packed))
    metrics: Metrics = {
        "tokens/update": sum(int((np.asarray(batch.ends) > 0).sum()) for batch in batches),
        "tokens/update_scored": sum(int((np.asarray(b.sources) >= 0).sum()) for b in batches),
        "tokens/update_padded": sum(np.size(batch.tokens) for batch in batches),
    }
    prepared = iter(learner.whiten([learner.prepare(state, batch) for batch in batches]))
    minibatches = [[next(prepared) for _ in part] for part in packed if part]
    history = collections.defaultdict(list)
    for minibatch in minibatches * learner.updates_per_batch:
        state, measured = learner.update(state, minibatch)
        for name, value in jax.device_get(measured).items():
            history[name].append(float(value))
    metrics |= {name: statistics.fmean(values) for name, values in history.items()}
    return state, metrics | {"skipped_updates": sum(history["skipped_updates"])}
