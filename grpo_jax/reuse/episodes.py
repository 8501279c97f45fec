"""Trajectories as entries of a memory."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax.records import to_data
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
