"""The model in a config's `remote`, which can be evaluated, demonstrate, or write questions."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ml_collections import ConfigDict

from grpo_jax.evaluation import Assess
from grpo_jax.rollout import Rollout
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import (
    InputError,
    LanguageModel,
    Message,
    ModelError,
    Options,
    Task,
    Tool,
    Trajectory,
)

_TRIES = 4  # Tasks attempted for each demonstration, at the most.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Required:
    """A failure that outlasts the client's retries says nothing of the model, so it is no score."""

    model: LanguageModel

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        try:
            return await self.model.complete(messages, tools, options)
        except ModelError as error:
            raise InputError(str(error)) from None


def remote_model(config: ConfigDict) -> LanguageModel:
    return _Required(remote_client(config))


def remote_client(config: ConfigDict) -> LanguageModel:
    remote = config.remote
    if not (remote.model and remote.base_url):
        raise InputError("Set --config.remote.model and --config.remote.base_url.")
    from grpo_jax.clients.openai_chat import OpenAIChat  # The SDK takes a second to import.

    return OpenAIChat(remote.model, remote.base_url, remote.api_key_env)


def remote_rollout(config: ConfigDict, suite: Suite) -> Rollout:
    agent = suite.agent(remote_model(config), config.agent.max_turns)
    options = Options(config.remote.max_tokens, temperature=0.0)
    return Rollout(agent, suite.environment, options, suite.memory_use)


async def remote_demonstrations(
    config: ConfigDict, suite: Suite, assess: Assess
) -> list[Trajectory]:
    """Its successes on the training tasks, without its reasoning."""
    rollout, wanted = remote_rollout(config, suite), config.warm_start.demonstrations
    tasks, tried, shown = suite.train[: _TRIES * wanted], 0, list[Trajectory]()

    async def attempt(task: Task) -> Trajectory | None:
        episode = await rollout.episode(task, None)
        verdict = await assess(task, episode)
        return _without_reasoning(episode) if verdict and verdict.success else None

    while batch := tasks[tried : tried + wanted - len(shown)]:
        shown += filter(None, await asyncio.gather(*map(attempt, batch)))
        tried += len(batch)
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
