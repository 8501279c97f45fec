"""Joins the incident desk and the mail-and-web team in one suite, whose query stream shifts."""

import itertools
import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.tasks.suite import DemonstrationKind, Suite
from grpo_jax.types import Agent, LanguageModel, Memory, Options, Session, Task, Trajectory, Verdict

BEFORE, AFTER = "incidents", "enron_web"
_NEW_SHARE = 0.8  # After the shift, this share of the queries comes from `AFTER`.


def shift_at(n: int) -> int:
    """Returns the index at which a stream of `n` queries shifts."""
    return n // 4


@dataclass(frozen=True)
class Mixture:
    """Combines suites. Each task's id starts with the name of the suite that handles it."""

    suites: Mapping[str, Suite]

    def suite(self) -> Suite:
        """Returns one suite whose training tasks alternate, so a warm start shows both formats."""
        turns = zip(*map(self.training_tasks, self.suites), strict=False)
        train = list(itertools.chain.from_iterable(turns))
        return Suite(self, train, (), (), self.verify, self.demonstrate, self.stream, self.agent)

    def training_tasks(self, name: str) -> list[Task]:
        """Returns the training tasks of the named suite."""
        return _named(name, self.suites[name].train)

    def stream(self, n: int, seed: int) -> list[Task]:
        """Returns `n` queries: all from `BEFORE` until the shift, then mostly from `AFTER`."""
        rng = random.Random(seeds.derive(seed, "shift"))
        names = [
            AFTER if i >= shift_at(n) and rng.random() < _NEW_SHARE else BEFORE for i in range(n)
        ]
        streams = {
            name: iter(_named(name, suite.stream(names.count(name), seed)))
            for name, suite in self.suites.items()
        }
        return [next(streams[name]) for name in names]

    def open(self, task: Task) -> AbstractAsyncContextManager[Session]:
        """Opens a session in the environment of the task's suite."""
        suite, task = self._own(task)
        return suite.environment.open(task)

    def verify(self, task: Task, episode: Trajectory) -> Verdict:
        """Scores an episode with the verifier of the task's suite."""
        suite, task = self._own(task)
        assert suite.verify
        return suite.verify(task, episode)

    async def demonstrate(self, task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
        """Returns a demonstration from the task's suite."""
        suite, task = self._own(task)
        assert suite.demonstrate
        return await suite.demonstrate(task, kind, seed)

    def agent(self, model: LanguageModel, max_turns: int) -> Agent:
        """Returns an agent that hands each task to the agent of its suite."""

        async def act(
            task: Task, session: Session, memory: Memory | None, options: Options
        ) -> Trajectory:
            suite, task = self._own(task)
            return await suite.agent(model, max_turns)(task, session, memory, options)

        return act

    def _own(self, task: Task) -> tuple[Suite, Task]:
        """Returns a task's suite, and the task under the id that it has there."""
        name, _, id = task.id.partition(":")
        return self.suites[name], replace(task, id=id)


def _named(name: str, tasks: Sequence[Task]) -> list[Task]:
    return [replace(task, id=f"{name}:{task.id}") for task in tasks]
