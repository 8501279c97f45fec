"""The library for notebooks: a policy to drive by hand, and a run to read as tables.

    policy = await load_policy(load_config("quickstart"))
    group = await policy.score(await policy.rollout())
    metrics = policy.update([group])

`Policy` calls the same parts of `Trainer` that `train` does. Reading a run does not import JAX.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from ml_collections import ConfigDict

from grpo_jax.reporting import trajectories
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.reporting.scores import upgraded
from grpo_jax.runs import config as configs
from grpo_jax.runs.workdir import Workdir
from grpo_jax.text import replace_surrogates
from grpo_jax.types import Group, InputError, Message, Options, Task, Tool, Trajectory

if TYPE_CHECKING:
    from grpo_jax.learning.learner import State
    from grpo_jax.models.decoder import Weights
    from grpo_jax.tasks.suite import Suite
    from grpo_jax.training.checkpoint import Progress
    from grpo_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


class Policy:
    """A model with its agent, tasks, stages and learner. `load_policy` makes one.

    Its updates stay in this process, and change no run.

    Attributes:
      config: its settings.
      suite: its tasks, in `suite.train`, `suite.validation` and `suite.test`.
      trainer: the `Trainer` that it drives.
    """

    def __init__(
        self,
        config: ConfigDict,
        suite: "Suite",
        trainer: "Trainer",
        state: "State",
        at: "Progress",
        inference_only: bool,
    ) -> None:
        self.config, self.suite, self.trainer = config, suite, trainer
        self._state, self._at, self._inference_only = state, at, inference_only
        self._position = 0  # Of the next group, in the order of training.
        self._is_acting = False
        self._scheduled: Trainer | None = None  # The trainer for this step, under any curriculum.
        self._scheduling = asyncio.Lock()

    @property
    def step(self) -> int:
        """Returns the number of updates since it was loaded."""
        return self._at.step

    @property
    def weights(self) -> "Weights":
        """Returns a copy of the trainable weights, which outlives later updates."""
        import jax

        return jax.tree.map(jax.numpy.copy, self._state.trainable)

    async def chat(
        self,
        messages: str | Sequence[Message | Mapping[str, Any]],
        tools: Sequence[Tool] = (),
        **options: Any,
    ) -> Message:
        """Returns the model's next message. It adds no system prompt, and runs no tool.

        Args:
          messages: a user's text, or a conversation of `Message`s or `{"role", "content"}` dicts.
          tools: the tools to offer.
          **options: fields of `Options`, such as `max_tokens` (256), `temperature` and `seed`. The
            temperature is `config.eval.temperature` by default.
        """
        if (model := getattr(self.trainer.trainee, "model", None)) is None:
            raise InputError(f"{self.config.method} trains no language model. Use `ask` instead.")
        said = [Message("user", messages)] if isinstance(messages, str) else messages
        chosen = self._options({"max_tokens": Options().max_tokens} | options)
        self._act()
        return await model.complete(list(map(_as_message, said)), tools, chosen)

    async def ask(self, task: str | Task, **options: Any) -> Trajectory:
        """Returns one unscored episode of the agent, with its tools, on a task or a question.

        `options` replace fields of `Options`. The others are those of an evaluation.
        """
        if isinstance(task, str):
            first, *others = (*self.suite.train, *self.suite.test)
            if any(other.context != first.context for other in others):
                raise InputError(
                    "Each of these tasks has a context of its own. Pass a task, such as "
                    "dataclasses.replace(policy.suite.test[0], prompt=...)."
                )
            task = Task("question", task, first.context)
        chosen = self._options(options)
        rollout = replace(self.trainer.rollout, options=chosen)
        self._act()
        return await rollout.episode(task, rollout.fork(self.trainer.memory), chosen.seed)

    async def rollout(self, tasks: Task | Sequence[Task] | None = None) -> Group:
        """Returns an unscored group of attempts at a task, or at a chain of tasks.

        By default it takes the next training task, with the seed that `train` gives it. Rollouts
        that run together, as under `asyncio.gather`, are sampled in one batch.
        """
        chain = [tasks] if isinstance(tasks, Task) else tasks
        if chain is None and not self.trainer.chains:
            raise InputError("This suite has no training tasks. Pass one, such as suite.test[0].")
        if chain is not None and not (chain and all(isinstance(task, Task) for task in chain)):
            raise InputError("Pass a Task, or a list of them. For a question as text, use `ask`.")
        position, self._position = self._position, self._position + 1
        trainer = await self._trainer_for_step()
        self._act()
        return await trainer.roll_out(self._at, position, tuple(chain) if chain else None)

    async def score(self, group: Group) -> Group:
        """Returns the group with rewards and advantages, from the config's stages."""
        self._require_training()
        return await (await self._trainer_for_step()).score(self._at, group)

    def update(self, groups: Group | Sequence[Group]) -> dict[str, float]:
        """Takes one training step on scored groups, and returns its metrics.

        Groups from before an earlier update are corrected as under `grpo.staleness=1`.
        """
        self._require_training()
        groups = [groups] if isinstance(groups, Group) else list(groups)
        trainer = self._scheduled or self.trainer
        if self._checked_versions(groups) - {self._at.step}:
            _log.warning("Some groups were sampled before an earlier update, so are off-policy.")
            trainer = self._correcting(trainer)
        self._is_acting = False
        self._state, at, metrics = trainer.update(self._state, self._at, groups)
        self._at = replace(at, tasks_drawn=self._position)
        self._scheduled, self._scheduling = None, asyncio.Lock()
        return metrics

    def _act(self) -> None:
        """Gives the sampler the current weights, unless it has them."""
        if not self._is_acting:
            self.trainer.trainee.act_with(self._state.trainable, self._at.step)
            self._is_acting = True

    async def _trainer_for_step(self) -> "Trainer":
        async with self._scheduling:
            if self._scheduled is None:
                scheduled = await self.trainer.scheduled(self._state, self._at)
                self._scheduled, self._state, self._at = scheduled
                self._is_acting = False
            return self._scheduled

    def _options(self, given: Mapping[str, Any]) -> Options:
        """Returns the options of an evaluation, with the given ones in their place."""
        usual = self.trainer.rollout.at_temperature(self.config.eval.temperature).options
        if unknown := given.keys() - vars(usual).keys():
            raise InputError(f"There is no option {min(unknown)}, only {', '.join(vars(usual))}.")
        return replace(usual, **given)

    def _require_training(self) -> None:
        if self._inference_only:
            raise InputError("To score or update, load the policy without inference_only.")

    def _correcting(self, trainer: "Trainer") -> "Trainer":
        """Returns the trainer with importance weights, unless the config has decided on them."""
        from grpo_jax.training.builders import IMPORTANCE_CAP
        from grpo_jax.training.trainer import LanguageTrainee

        trainee = trainer.trainee
        if self.config.grpo.importance_cap is not None or not isinstance(trainee, LanguageTrainee):
            return trainer
        objective = replace(trainee.learner.objective, importance_cap=IMPORTANCE_CAP)
        learner = replace(trainee.learner, objective=objective)
        return replace(trainer, trainee=replace(trainee, learner=learner))

    def _checked_versions(self, groups: Sequence[Group]) -> set[int]:
        """Returns the versions of the weights that sampled. Refuses groups that teach nothing."""
        if not groups:
            raise InputError("An update needs at least one group.")
        for group in groups:
            scores = {x for t in group.trajectories for x in (t.reward, t.advantage)}
            if scores <= {None} and not group.counts:  # A judge that failed still leaves counts.
                raise InputError("A group has no scores. Use `group = await policy.score(group)`.")
        turns = (turn for group in groups for t in group.trajectories for turn in t.turns)
        versions = {turn.tokens.policy_version for turn in turns if turn.tokens}
        if not versions and hasattr(self.trainer.trainee, "model"):
            raise InputError("These groups have no token ids, as in a log. Use `policy.rollout`.")
        return versions


async def load_policy(
    source: ConfigDict | str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | int = "best",
    warm_start: bool = False,
    inference_only: bool = False,
    **plugins: Any,
) -> Policy:
    """Returns the policy of a run's checkpoint, or a config's untrained policy.

    Updates begin as a branch of the run does: at step 0, with a new optimiser, and with the loaded
    weights as the KL's reference. An agent that uses a memory gets a copy of the run's.

    Args:
      source: a run's folder, or a config from `load_config`.
      overrides: dotted config fields, with their new values.
      checkpoint: the run's "best" or "latest" checkpoint, or a step that it has kept.
      warm_start: first do the config's warm start, as `train` does.
      inference_only: load no judge and no training plug-in. It then cannot score or update.
      **plugins: objects in place of references, under the names that `train` takes.
    """
    # Imported late, so that reading a run needs no JAX.
    from grpo_jax import methods
    from grpo_jax.runs import inputs, memory
    from grpo_jax.runs.evaluate import held_out_suite
    from grpo_jax.runs.export import restore
    from grpo_jax.runs.warm_start import make as make_start
    from grpo_jax.training.checkpoint import Progress
    from grpo_jax.training.judges import Judges, for_suite
    from grpo_jax.training.policy import start_jax

    run = None if isinstance(source, ConfigDict) else Workdir(source)
    if warm_start if run else checkpoint != "best":
        raise InputError("`checkpoint` is for a run's folder, and `warm_start` for a config.")
    if run and not run.holds_run():
        raise InputError(f"{run.path} holds no run. For an untrained policy, pass a config.")
    given = dict(overrides or {})
    config = run.config_here(given) if run else configs.overridden(source, given)
    config = configs.with_plugins(config, **plugins)
    start_jax(config.system)
    parent = Workdir(config.warm_start.run) if warm_start and config.warm_start.run else run
    suite = held_out_suite(config, parent)
    if inference_only:
        config = configs.without_judge(configs.without_training_plugins(config))
    else:
        config = for_suite(config, suite)
    configs.require_servers(config)
    trainer = await methods.build_trainer(inputs.config_for(parent, config), suite)
    if run:
        _, weights = restore(run, trainer.trainee.shapes, checkpoint)
    elif warm_start:
        assess = (trainer.judges or Judges(config)).assessor(suite)
        weights, _ = await make_start(config, trainer.trainee, suite, assess, test=None)
    else:
        weights = trainer.trainee.untrained()
    with contextlib.ExitStack() as cleanup:
        if trainer.rollout.memory_use != "unused":
            store = memory.scratch_store(config, run.memory if run else None)
            trainer = replace(trainer, memory=cleanup.enter_context(store))
        state = trainer.trainee.init(weights)
        policy = Policy(config, suite, trainer, state, Progress(config.seed), inference_only)
        weakref.finalize(policy, cleanup.pop_all().close)
    return policy


class LoadedRun:
    """A run's folder, to be read. Each call reads it anew, so the run may still be training."""

    def __init__(self, workdir: str | Path) -> None:
        self._folder = Workdir(workdir)
        self._folder.stored_config()  # It refuses a folder that holds no run.

    def __repr__(self) -> str:
        return f"LoadedRun({str(self._folder.path)!r})"

    @property
    def config(self) -> ConfigDict:
        """Returns its config, with the secrets of any URL masked."""
        return self._folder.stored_config()

    @property
    def summary(self) -> dict[str, Any] | None:
        """Returns what `train` returned, or None if the run has not ended."""
        summary = self._folder.read("summary")
        return summary and upgraded(summary, self.config.data.name)

    def metrics(self) -> pd.DataFrame:
        """Returns a table that is indexed by step, with NaN where a metric was not logged."""
        rows: Any = read_metrics(self._folder.path) or {"step": []}
        return pd.DataFrame(rows, dtype=float).astype({"step": int}).groupby("step").last()

    def trajectories(
        self,
        *,
        step: int | str | None = None,
        split: str | None = None,
        agent: str | None = None,
        evaluation: int | str | None = None,
    ) -> pd.DataFrame:
        """Returns a table with a row for each stored attempt that meets every condition given.

        The column `trajectory` has the `Trajectory` itself. `group` and `member` number the groups
        of one log and their members. Each of an attempt's rewards has a column `reward/NAME`.

        Args:
          step: a training step, or "last".
          split: "train", "validation" (only the latest is stored) or "test".
          agent: whose test it is, such as "final" or "warm_start".
          evaluation: the number of an `evaluate` of this run, or "last".
        """
        logs = trajectories.select_logs(
            trajectories.find_logs(self._folder.path),
            step=step,
            split=split,
            agent=agent,
            evaluation=evaluation,
        )
        rows = [
            _row(log, number, member, task, attempt)
            for log in logs
            for number, group in enumerate(trajectories.load_groups(log.path))
            for task, attempts in trajectories.attempts_by_task(group)
            for member, attempt in enumerate(attempts)
        ]
        if not rows:
            raise InputError(f"{self._folder.path} holds no such trajectories.")
        numbers = dict.fromkeys(("success", "reward", "advantage"), float)
        return pd.DataFrame(rows).astype(numbers | {"step": "Int64", "evaluation": "Int64"})


def load_run(workdir: str | Path) -> LoadedRun:
    """Returns the run in a folder, to read its config, summary, metrics and trajectories."""
    return LoadedRun(workdir)


def _as_message(said: Message | Mapping[str, Any]) -> Message:
    if isinstance(said, Message):
        return said
    match said:
        case {"role": "system" | "user" | "assistant", "content": str()} if len(said) == 2:
            return Message(said["role"], said["content"])
    raise InputError(f"A message is a Message, or a dict of a role and text, unlike {said!r}.")


def _row(
    log: trajectories.Log, group: int, member: int, task: Task, attempt: Trajectory
) -> dict[str, Any]:
    """Returns an attempt as a row of `LoadedRun.trajectories`."""
    row = {
        "split": log.split,
        "step": log.step,
        "agent": log.agent,
        "evaluation": log.evaluation,
        "group": group,
        "member": member,
        "task": task.id,
        "family": task.family,
        "prompt": task.prompt,
        "reference": task.reference,
        "answer": attempt.answer,
        "status": attempt.status,
        "success": attempt.rewards.get("success"),
        "reward": attempt.reward,
        "advantage": attempt.advantage,
        "turns": len(attempt.turns),
        "tool_calls": len(attempt.tool_calls),
        "tokens": attempt.generated_tokens,
        "trajectory": attempt,
    }
    row |= {f"reward/{name}": x for name, x in attempt.rewards.items() if name != "success"}
    # Arrow, in which pandas keeps text if it can, refuses a lone surrogate.
    return {name: replace_surrogates(x) if isinstance(x, str) else x for name, x in row.items()}
