"""Runs the model in `config.remote`, to be evaluated, to demonstrate or to write questions."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ml_collections import ConfigDict

from grpo_jax.clients.endpoint import Refusals, Refused
from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.tasks.suite import Suite
from grpo_jax.text import require_unmasked
from grpo_jax.training.evaluation import Assess
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import (
    InputError,
    LanguageModel,
    Memory,
    Message,
    ModelError,
    Options,
    Task,
    Tool,
    Trajectory,
)

_MAX_TASKS_PER_DEMONSTRATION = 4
_MAX_REFUSALS_IN_A_ROW = 16

_log = logging.getLogger(__name__)


class _InRun:
    """Wraps a remote model that is one part of a run's agent, such as a planner or an expert.

    A refused request gives an empty, cut-off turn, since it would be refused again after a resume.
    An outage stops the run, which can be resumed, because it says nothing of the agent.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._refusals_in_a_row = model, 0

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the model's reply, or an empty, cut-off one if the request was refused."""
        try:
            reply = await self._model.complete(messages, tools, options)
        except Refused as refusal:
            self._refusals_in_a_row += 1
            if self._refusals_in_a_row >= _MAX_REFUSALS_IN_A_ROW:
                raise InputError(f"The server refuses every request. {refusal}") from None
            _log.warning("A request was refused, so its turn counts as cut off. %s", refusal)
            return Message("assistant", truncated=True)
        except ModelError as error:
            raise InputError(str(error)) from None
        self._refusals_in_a_row = 0
        return reply


@dataclass(frozen=True)
class RemoteRollout(Rollout):
    """Runs a remote model as the agent. An episode that the server refuses raises `ModelError`."""

    refusals: Refusals = field(default_factory=lambda: Refusals("tasks"))

    async def episode(self, task: Task, memory: Memory | None, seed: int = 0) -> Trajectory:
        """Runs the agent on one task, and counts it if the server refuses it."""
        run = super().episode
        return await self.refusals.run(lambda: run(task, memory, seed))


def remote_model(config: ConfigDict) -> LanguageModel:
    """Returns the model in `config.remote`, for use inside a run."""
    return _InRun(remote_client(config))


def remote_client(config: ConfigDict) -> LanguageModel:
    """Returns the model in `config.remote`, whose failures are the caller's to handle."""
    remote = config.remote
    if not (remote.model and remote.base_url):
        raise InputError("Set --config.remote.model and --config.remote.base_url.")
    require_unmasked(config, "remote.base_url")
    return OpenAIChat(remote.model, remote.base_url, remote.api_key_env)


def remote_rollout(config: ConfigDict, suite: Suite) -> RemoteRollout:
    """Returns the suite's agent, run greedily by the model in `config.remote`."""
    agent = suite.agent(remote_client(config), config.agent.max_turns)
    options = Options(config.remote.max_tokens, temperature=0.0)
    return RemoteRollout(agent, suite.environment, options)


async def remote_demonstrations(
    config: ConfigDict, suite: Suite, assess: Assess
) -> list[Trajectory]:
    """Returns the remote model's successes on the training tasks, without its reasoning."""
    rollout, wanted = remote_rollout(config, suite), config.warm_start.demonstrations
    tasks = suite.train[: _MAX_TASKS_PER_DEMONSTRATION * wanted]
    tried, shown = 0, list[Trajectory]()

    async def attempt(task: Task) -> Trajectory | None:
        try:
            episode = await rollout.episode(task, None)
        except ModelError:
            return None
        verdict = await assess(task, episode)
        return _without_reasoning(episode) if verdict and verdict.success else None

    while batch := tasks[tried : tried + wanted - len(shown)]:
        shown += filter(None, await asyncio.gather(*map(attempt, batch)))
        tried += len(batch)
    rollout.refusals.report()
    if not shown:
        raise InputError(f"{config.remote.model} solved none of {tried} tasks, so it cannot teach.")
    _log.info("%s solved %d of %d tasks.", config.remote.model, len(shown), tried)
    return shown


def _without_reasoning(episode: Trajectory) -> Trajectory:
    conversations = (
        replace(said, messages=tuple(replace(m, reasoning="") for m in said.messages))
        for said in episode.conversations
    )
    return replace(episode, conversations=tuple(conversations))
