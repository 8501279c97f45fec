"""A language model that answers from memory when it safely can."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_jax import seeds
from grpo_jax.memory.store import Fork, Store
from grpo_jax.reuse.episodes import FAILURE, SUCCESS, episode_of, partition_key, program_of
from grpo_jax.reuse.outcomes import repeats_failure
from grpo_jax.reuse.policy import Policy
from grpo_jax.reuse.proposals import Action, Neighbours
from grpo_jax.reuse.steps import Episode, Turn, read_episode
from grpo_jax.types import LanguageModel, Message, Options, Tool, ToolCall


@dataclass(frozen=True)
class Reuse:
    """Decides one turn at a time, and runs no tools, so every result that it sees is fresh.

    `model_name` is the name that the episodes were remembered under.
    """

    model: LanguageModel
    memory: Store | Fork
    policy: Policy
    model_name: str

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        recalled = self.recall(messages, tools, options)
        return recalled or await self.model.complete(messages, tools, options)

    def recall(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message | None:
        """The next message, or None if the model must write it."""
        so_far = read_episode(messages)
        if so_far is None or so_far.answer is not None:
            return None
        partition = partition_key(options.context, messages, tools, self.model_name)
        decision = self._repeat(partition, so_far) or self._generalise(partition, so_far)
        if decision is None:
            return None
        action, turn = decision
        if isinstance(turn, str):
            failures = map(episode_of, self.memory.entries(partition, FAILURE, so_far.query))
            if repeats_failure(replace(so_far, answer=turn), list(filter(None, failures))):
                return None
            return Message("assistant", turn, action=action)
        calls = tuple(
            ToolCall(
                f"call_{seeds.derive(options.seed, so_far.query, len(messages), i):x}",
                call.name,
                json.dumps(call.arguments, ensure_ascii=False),
            )
            for i, call in enumerate(turn)
        )
        return Message("assistant", tool_calls=calls, action=action)

    def _repeat(self, partition: str, so_far: Episode) -> tuple[Action, Turn] | None:
        """This very query has succeeded on this very path, so there is nothing to predict."""
        newest_first = reversed(self.memory.entries(partition, SUCCESS, so_far.query))
        programs = filter(None, map(program_of, newest_first))
        for program in sorted(programs, key=lambda program: len(program.episode.steps)):
            if (turn := program.replay(so_far)) is not None:
                return "replay", turn
        return None

    def _generalise(self, partition: str, so_far: Episode) -> tuple[Action, Turn] | None:
        proposals = Neighbours(self.memory, partition, so_far.query).propose(so_far)
        chosen = self.policy.choose(so_far.query, proposals)
        return None if chosen is None else (chosen.action, chosen.turn)
