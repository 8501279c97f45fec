"""Trajectories as entries of a memory."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_jax.records import from_data, to_data
from grpo_jax.reuse.programs import Program
from grpo_jax.reuse.steps import Episode, read_episode
from grpo_jax.types import Conversation, Entry, Memory, Message, Task, Tool, Trajectory

# Two kinds of entry, so that failures are never served and never crowd out a success.
SUCCESS = "success"
FAILURE = "failure"


def partition_key(
    context: Mapping[str, str], messages: Sequence[Message], tools: Sequence[Tool], model: str
) -> str:
    """Everything but the query that a reply may depend on."""
    system = [message.content for message in messages if message.role == "system"]
    schemas = [to_data(tool) for tool in sorted(tools, key=lambda tool: tool.name)]
    return _digest([dict(context), system, schemas, model])


def remember(memory: Memory, task: Task, trajectory: Trajectory, reward: float, model: str) -> None:
    """Stores an episode. `reward` is absolute: 1 is a verified success, and only that is reused."""
    conversations = tuple(map(_bare, trajectory.conversations))
    data = to_data(Trajectory(conversations, trajectory.answer, trajectory.status))
    opening = conversations[0]
    succeeded = reward >= 1 and trajectory.status == "answered"
    memory.add(
        Entry(
            partition=partition_key(task.context, opening.messages, opening.tools, model),
            kind=SUCCESS if succeeded else FAILURE,
            query=task.prompt,
            payload={
                "id": _digest(data),
                "context": dict(task.context),
                "model": model,
                "trajectory": data,
            },
            reward=float(reward),
        )
    )


def episode_of(entry: Entry) -> Episode | None:
    """None unless the entry is one plain conversation, from a query to an answer."""
    return _parse(_Stored(entry.payload["id"], entry.payload["trajectory"])).episode


def program_of(entry: Entry) -> Program | None:
    """None unless the entry can be run again: every tool that it called must be replayable."""
    return _parse(_Stored(entry.payload["id"], entry.payload["trajectory"])).program


@dataclass(frozen=True)
class _Stored:
    """A trajectory's data, hashed by its id alone."""

    id: str
    data: Any = field(compare=False)


class _Parsed:
    def __init__(self, stored: _Stored) -> None:
        trajectory = from_data(Trajectory, stored.data)
        opening, *others = trajectory.conversations
        self._replayable = {tool.name for tool in opening.tools if tool.replayable}
        finished = trajectory.status == "answered" and not others
        self.episode = read_episode(opening.messages) if finished else None

    @functools.cached_property
    def program(self) -> Program | None:
        if self.episode is None or self.episode.answer is None:
            return None
        if any(c.name not in self._replayable for step in self.episode.steps for c in step.calls):
            return None
        program = Program(self.episode)
        return None if program.is_dated else program


_parse = functools.lru_cache(16_384)(_Parsed)


def _bare(conversation: Conversation) -> Conversation:
    """Without what differs between two runs of the same episode, so that it is stored once."""
    ids: dict[str, str] = {}
    messages = []
    for turn, message in enumerate(conversation.messages):
        ids |= {call.id: f"call_{turn}_{i}" for i, call in enumerate(message.tool_calls)}
        messages.append(
            Message(
                message.role,
                message.content,
                tool_calls=tuple(replace(call, id=ids[call.id]) for call in message.tool_calls),
                reasoning=message.reasoning,
                truncated=message.truncated,
                tool_call_id=ids.get(message.tool_call_id, ""),
                is_error=message.is_error,
            )
        )
    return replace(conversation, messages=tuple(messages))


def _digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=16).hexdigest()
