"""Builds `grpo.guidance`: where the guides come from, and what a run remembers for them.

"demonstrations" takes the suite's own for the task. "memory" binds stored successes to it
(`reuse.binding`). Those are a few demonstrations, the conversations of `warm_start.path`, and the
successes and guides of earlier steps. Either way a guide has really run in the task's environment,
and has passed the verifier, or the judge in a run that the judge alone rewards.

Only training tasks are guided or remembered. All of this hangs on the trainer's stage, which no
evaluation runs.
"""

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.records import from_data, to_data
from grpo_jax.reporting.progress import progress
from grpo_jax.reuse.binding import Search
from grpo_jax.reuse.binding.programs import Solution, solution_of, worth_keeping
from grpo_jax.reuse.binding.queries import Binder
from grpo_jax.reuse.binding.spans import Prompts
from grpo_jax.runs import demonstrations
from grpo_jax.stages import guidance
from grpo_jax.stages.base import chain
from grpo_jax.stages.guidance import Found
from grpo_jax.tasks.suite import DemonstrationKind, Suite
from grpo_jax.tools.read_only import looks_read_only
from grpo_jax.training import concurrency
from grpo_jax.training.checkpoint import Progress
from grpo_jax.training.evaluation import Assess
from grpo_jax.training.judges import Judges
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import LanguageTrainee, Trainer
from grpo_jax.types import (
    Group,
    InputError,
    Options,
    Stage,
    Task,
    Tool,
    Trajectory,
)

_DEMONSTRATIONS_PER_FAMILY = 2  # What memory starts from, unless `warm_start.per_family` says.
# A judge errs, and enough guesses would find one that it wrongly passes.
_MAX_JUDGED = 3
_TASKS_AT_ONCE = 32  # In `write_many`, which remembers its successes after each such round.

_log = logging.getLogger(__name__)


def first_of_each_family(tasks: Sequence[Task], count: int) -> list[Task]:
    """Returns up to `count` tasks of each family: every family's first, then every second."""
    seen, ranked = collections.Counter[str](), []
    for task in tasks:
        if (rank := seen[task.family]) < count:
            ranked.append((rank, task))
        seen[task.family] += 1
    return [task for _, task in sorted(ranked, key=lambda pair: pair[0])]


def shown_tasks(config: ConfigDict, suite: Suite, kind: DemonstrationKind) -> list[Task]:
    """Returns the tasks that a warm start demonstrates. `per_family` limits the correct ones."""
    settings = config.warm_start
    if settings.per_family is None or kind != "correct":
        return [suite.train[i % len(suite.train)] for i in range(settings.demonstrations)]
    return first_of_each_family(suite.train, settings.per_family)[: settings.demonstrations]


class Writer:
    """Has memory write verified trajectories for a suite's training tasks. Make one by `load`.

    Attributes:
      demonstrated: the training tasks whose demonstrations it started from.
      from_file: how many conversations of `warm_start.path` it started from.
      given: the solutions in both.
    """

    def __init__(self, config: ConfigDict, suite: Suite, assess: Assess) -> None:
        self._config, self._suite, self._assess = config, suite, assess
        self._prompts = Prompts([task.prompt for task in suite.train])
        self._refused: set[str] = set()
        self.demonstrated: list[Task] = []
        self.from_file = 0
        self.given: list[Solution] = []

    @classmethod
    async def load(cls, config: ConfigDict, suite: Suite, assess: Assess) -> "Writer":
        """Returns a writer that has the suite's first demonstrations, and the user's."""
        self = cls(config, suite, assess)
        found: list[Solution | None] = []
        if config.warm_start.path:
            for said in demonstrations.load(config, suite).conversations:
                query = next((m.content for m in said.messages if m.role == "user"), "")
                found.append(solution_of(query, said.messages))
            self.from_file = len(found)
        if suite.demonstrate:
            self.demonstrated = _shown_to_memory(config, suite)
            for task in self.demonstrated:
                found.append(_solution(task, await _demonstration(config, suite, task)))
        self.given = worth_keeping(list(filter(None, found)))
        if found and not self.given:
            raise InputError(
                "Memory binds episodes in which one agent answers one request, and none of the "
                f"{len(found)} demonstrations is one. Use grpo.guidance=demonstrations, and another"
                " warm_start.kind than memory."
            )
        return self

    def binder(self, learned: Sequence[Solution]) -> Binder | None:
        """Returns the binder of the given solutions and these, or None if there are none."""
        solutions = [*self.given, *learned]
        return Binder(solutions, self._prompts) if solutions else None

    async def write(self, binder: Binder, task: Task) -> Found:
        """Plays memory's guesses, each in a session of its own, and returns one that passes.

        A success with other tools than the verifier wants is kept only if no better one is found.
        """
        config, suite = self._config, self._suite
        search = Search(binder, task.prompt, self._may_call)
        rollout = Rollout(suite.agent(search, config.agent.max_turns), suite.environment, Options())
        best, tries, judged = None, 0, 0
        while tries < config.grpo.guidance_tries and (suite.verify or judged < _MAX_JUDGED):
            episode = await rollout.episode(task, None, seeds.derive("guidance", task.id, tries))
            if search.is_exhausted:
                break
            tries += 1
            if episode.status != "answered" or not episode.turns:
                continue
            judged += 1
            if (verdict := await self._assess(task, episode)) and verdict.success:
                if verdict.right_tools is not False:
                    return Found(episode, tries)
                best = best or episode
        return Found(best, tries)

    async def write_many(self, tasks: Sequence[Task]) -> list[Found]:
        """Returns what memory finds for each task. It learns from its own successes as it goes."""
        found: list[Found] = []
        learned: list[Solution] = []
        with progress("Memory writes demonstrations", len(tasks)) as advance:
            for start in range(0, len(tasks), _TASKS_AT_ONCE):
                if (binder := self.binder(learned)) is None:
                    raise InputError(
                        "Memory has no success to start from. Give it conversations in "
                        "warm_start.path, or raise warm_start.per_family from 0."
                    )
                some = tasks[start : start + _TASKS_AT_ONCE]
                found += await concurrency.gather(*(self.write(binder, task) for task in some))
                learned = _with_new(
                    learned, zip(some, (x.guide for x in found[start:]), strict=True)
                )
                advance(len(some))
        return found

    def _may_call(self, tool: Tool) -> bool:
        """Returns whether a guess may call a tool, and says once of each tool that it may not."""
        if self._suite.sessions_are_private or self._config.grpo.guidance_may_write:
            return True
        is_read = tool.replayable or looks_read_only(tool.name, tool.description)
        if not is_read and tool.name not in self._refused:
            self._refused.add(tool.name)
            _log.warning(
                "Memory will not try the tool %r, which may have side effects. If it has none, "
                "list it in REPLAYABLE_TOOLS. If each episode's tools change only its own state, "
                "set grpo.guidance_may_write=true.",
                tool.name,
            )
        return is_read


@dataclass(eq=False)
class Guides:
    """Implements `trainer.Guidance`. All that it learns lies in `Progress`."""

    config: ConfigDict
    suite: Suite
    assess: Assess
    tokenize: Callable[[Trajectory], Trajectory | None]
    writer: Writer | None  # None guides by demonstrations.

    def __post_init__(self) -> None:
        tasks, most = self.suite.train, self.config.warm_start.per_family
        self._training = {task.id: task for task in tasks}
        shown = tasks if most is None else first_of_each_family(tasks, most)
        self._may_be_shown = {task.id for task in shown}
        self._by = "success" if self.suite.verify else guidance.APPROVED
        self._binders: list[tuple[Any, Binder | None]] = []  # Two steps may run at once.

    def stage(self, at: Progress) -> Stage:
        """Returns the stage that guides a step's groups with what was known when it began."""
        find = functools.partial(self._find, at.solutions)
        guide = guidance.guidance(find, self.config.grpo.variant != "ppo", self._by)
        return guide if self.suite.verify else chain(guidance.approval(self.assess), guide)

    def after(self, at: Progress, groups: Sequence[Group]) -> Progress:
        """Returns the progress with a step's demonstrations counted, and its successes stored."""
        guided = [(t, guide) for g in groups for t, guide in zip(g.tasks, g.guides, strict=False)]
        used = self.writer.demonstrated if self.writer else [task for task, x in guided if x]
        ids = dict.fromkeys([*at.demonstrated, *(task.id for task in used)])
        at = replace(at, demonstrated=[id for id in ids if id not in self._in_warm_start])
        if self.writer is None:
            return at
        own = [(t, _best_success(g, k, self._by)) for g in groups for k, t in enumerate(g.tasks)]
        trained = (pair for pair in (*own, *guided) if self._is_training(pair[0]))
        kept = _with_new(self._loaded(at.solutions), trained)
        return replace(at, solutions=[to_data(replace(x, query="")) for x in kept])

    async def _find(self, stored: Sequence[Any], task: Task) -> Found:
        found = Found(None, 0)
        if self._is_training(task) and self.writer and (binder := self._binder(stored)):
            found = await self.writer.write(binder, task)
        elif self._is_training(task) and not self.writer and task.id in self._may_be_shown:
            shown = await _demonstration(self.config, self.suite, task)
            verdict = await self.assess(task, shown)
            found = Found(shown if verdict and verdict.success else None)
        return found._replace(guide=found.guide and self.tokenize(found.guide))

    def _is_training(self, task: Task) -> bool:
        return task.id in self._training and self._training[task.id].prompt == task.prompt

    def _binder(self, stored: Sequence[Any]) -> Binder | None:
        assert self.writer
        if all(stored != known for known, _ in self._binders):
            self._binders = [
                *self._binders[-1:],
                (stored, self.writer.binder(self._loaded(stored))),
            ]
        return next(binder for known, binder in self._binders if stored == known)

    def _loaded(self, stored: Sequence[Any]) -> list[Solution]:
        solutions = (from_data(Solution, data) for data in stored)
        return [replace(x, query=self._training[x.task].prompt) for x in solutions]

    @functools.cached_property
    def _in_warm_start(self) -> set[str]:
        """Returns the ids of the tasks whose correct demonstrations the warm start has counted."""
        settings = self.config.warm_start
        if not (settings.path or (settings.demonstrations and not settings.run)):
            return set()
        if settings.kind == "memory":
            return {task.id for task in _shown_to_memory(self.config, self.suite)}
        is_correct = settings.kind == "correct" and not settings.path
        return {task.id for task in shown_tasks(self.config, self.suite, "correct") if is_correct}


async def with_guidance(config: ConfigDict, suite: Suite, trainer: Trainer) -> Trainer:
    """Returns any method's trainer with the guidance that `grpo.guidance` names."""
    trainee, by_memory = trainer.trainee, config.grpo.guidance == "memory"
    if not isinstance(trainee, LanguageTrainee):
        raise InputError(f"{config.method} trains no language model. Leave grpo.guidance empty.")
    if not by_memory and suite.demonstrate is None:
        raise InputError(
            "No rule can demonstrate these tasks. Set grpo.guidance=memory, which starts from the "
            "conversations in warm_start.path, or else from the model's own successes."
        )
    if by_memory and trainer.rollout.memory_use != "unused":
        raise InputError(
            "This agent reads a memory of its own, which a guess would lack. Set "
            "grpo.guidance=demonstrations."
        )

    def tokenize(guide: Trajectory) -> Trajectory | None:
        conversations = tuple(map(trainee.model.chat.tokenize, guide.conversations))
        guide = replace(guide, conversations=conversations)
        lengths = [len(m.tokens.prompt + m.tokens.ids) for m in guide.turns if m.tokens]
        return guide if lengths and max(lengths) <= config.model.context else None

    suite = replace(suite, agent=trainer.make_agent or suite.agent)
    weights = config.reward.weights
    if weights.ruler and (weights.ruler >= 1 if weights.verifier is None else not weights.verifier):
        suite = replace(suite, verify=None)  # The verifier only measures such a run.
    assess = (trainer.judges or Judges(config)).assessor(suite)
    writer = await Writer.load(config, suite, assess) if by_memory else None
    objective = replace(trainee.learner.objective, imitation=config.grpo.guidance_weight)
    return replace(
        trainer,
        trainee=replace(trainee, learner=replace(trainee.learner, objective=objective)),
        guidance=Guides(config, suite, assess, tokenize, writer),
    )


async def written_by_memory(
    config: ConfigDict, suite: Suite, assess: Assess
) -> tuple[list[tuple[Task, Trajectory]], int]:
    """Returns what memory writes for a warm start's tasks, and from how many demonstrations."""
    writer = await Writer.load(config, suite, assess)
    tasks = suite.train[: config.warm_start.demonstrations or None]
    found = zip(tasks, await writer.write_many(tasks), strict=True)
    if not (written := [(task, x.guide) for task, x in found if x.guide]):
        raise InputError(
            f"Memory solved none of {len(tasks)} tasks. Raise warm_start.per_family or "
            "grpo.guidance_tries, or choose another warm_start.kind."
        )
    _log.info("Memory solved %d of %d tasks.", len(written), len(tasks))
    return written, len(writer.demonstrated) + writer.from_file


def _shown_to_memory(config: ConfigDict, suite: Suite) -> list[Task]:
    most = config.warm_start.per_family
    return first_of_each_family(suite.train, _DEMONSTRATIONS_PER_FAMILY if most is None else most)


async def _demonstration(config: ConfigDict, suite: Suite, task: Task) -> Trajectory:
    assert suite.demonstrate
    return await suite.demonstrate(task, "correct", seeds.derive(config.seed, "guidance", task.id))


def _solution(task: Task, success: Trajectory | None) -> Solution | None:
    if success is None or len(success.conversations) != 1:
        return None
    return solution_of(task.prompt, success.messages, task.id)


def _with_new(
    solutions: Sequence[Solution], successes: Iterable[tuple[Task, Trajectory | None]]
) -> list[Solution]:
    return worth_keeping([*solutions, *filter(None, (_solution(*pair) for pair in successes))])


def _best_success(group: Group, k: int, by: str) -> Trajectory | None:
    """Returns the success at a group's k-th task with the highest reward and the fewest calls."""
    successes = (t for t in guidance.attempts_at(group, k) if t.rewards.get(by))
    return min(successes, key=lambda t: (-(t.reward or 0), len(t.tool_calls)), default=None)
