"""Trajectories as entries of a memory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.records import from_data, to_data
from grpo_jax.reuse.steps import Episode, read_episode, turn_key
from grpo_jax.types import Conversation, Entry, Memory, Message, Task, Tool, ToolCall, Trajectory

# Kinds of entry. Only successes are served, and the others never crowd one out of a search.
SUCCESS, FAILURE, UNRATED = KINDS = ("success", "failure", "unrated")
MOST_OF_ONE_QUERY = 32  # The newest that are read. Over changing data there may be thousands.

Schemas = Mapping[str, str]  # A digest of each tool's description and parameters, by its name.


def partition_key(
    context: Mapping[str, str], messages: Sequence[Message], tools: Sequence[Tool], model: str
) -> str:
    """All that a reply may depend on, but for the query and the tools' schemas."""
    system = [message.content for message in messages if message.role == "system"]
    return digest([dict(context), system, sorted(tool.name for tool in tools), model])


def schemas_of(tools: Sequence[Tool]) -> Schemas:
    return {tool.name: digest([tool.description, dict(tool.parameters)]) for tool in tools}


def to_entry(
    trajectory: Trajectory, context: Mapping[str, str], model: str, reward: float | None
) -> Entry:
    """The same episode always has the same id, whoever wrote its turns and however it is rated."""
    conversations = tuple(map(_bare, trajectory.conversations))
    data = to_data(Trajectory(conversations, trajectory.answer, trajectory.status))
    opening = conversations[0]
    partition = partition_key(context, opening.messages, opening.tools, model)
    query = next((m.content for m in opening.messages if m.role == "user"), "")
    query = query.encode(errors="replace").decode()  # SQLite takes no half of a surrogate pair.
    payload: dict[str, Any] = {"context": dict(context), "model": model, "trajectory": data}
    payload["reused"] = [
        i for i, turn in enumerate(trajectory.turns) if turn.action != "regenerate"
    ]
    entry = Entry(partition, UNRATED, query, payload, 0.0, digest([partition, data]))
    return entry if reward is None else rated(entry, reward)


def rated(entry: Entry, reward: float) -> Entry:
    succeeded = reward >= 1 and entry.payload["trajectory"].get("status", "answered") == "answered"
    return replace(entry, kind=SUCCESS if succeeded else FAILURE, reward=float(reward))


def remember(memory: Memory, task: Task, trajectory: Trajectory, reward: float, model: str) -> None:
    """Stores an episode. `reward` is absolute: 1 is a verified success, and only that is reused."""
    memory.add(to_entry(trajectory, task.context, model, reward))


def trajectory_of(entry: Entry) -> Trajectory:
    return from_data(Trajectory, entry.payload["trajectory"])


def check_entry(entry: Entry) -> None:
    """Raises `ValueError` if an entry of one of our kinds could not be read back."""
    if entry.kind in KINDS:
        if not {"trajectory", "context", "model"} <= entry.payload.keys():
            raise ValueError("the payload needs a trajectory, a context and a model")
        if not trajectory_of(entry).conversations:
            raise ValueError("the trajectory has no conversation")
        if entry.kind == SUCCESS and entry.reward < 1:
            raise ValueError("a success needs a reward of 1")


class Stored:
    """An entry, parsed. `episode` is None unless it is one plain conversation that has ended."""

    def __init__(self, entry: Entry) -> None:
        trajectory = trajectory_of(entry)
        opening, *others = trajectory.conversations
        episode = read_episode(opening.messages)
        ended = episode and episode.reply is not None and trajectory.status == "answered"
        self.id, self.query = entry.id, entry.query
        self.episode = episode if ended and not others else None
        self.reused = frozenset(entry.payload.get("reused", ()))  # The turns that memory wrote.
        called = {call.name for call in trajectory.tool_calls}
        self._schemas = schemas_of([tool for tool in opening.tools if tool.name in called])

    def episode_under(self, schemas: Schemas) -> Episode | None:
        """None if a tool that it called has changed."""
        return self.episode if self._schemas.items() <= schemas.items() else None


def without_detours(episodes: Mapping[str, Episode]) -> list[str]:
    """Of one query's successes, those that made no call that another did without."""
    made = {
        id: [call.key for turn in episode.turns if not isinstance(turn, str) for call in turn]
        for id, episode in episodes.items()
    }
    ends = {id: turn_key(episode.turns[-1]) for id, episode in episodes.items()}

    def is_detour(long: str, short: str) -> bool:
        is_shorter = ends[short] == ends[long] and 0 < len(made[short]) < len(made[long])
        return is_shorter and set(made[short]) <= set(made[long])

    return [id for id in episodes if not any(is_detour(id, other) for other in episodes)]


def _bare(conversation: Conversation) -> Conversation:
    """Without what differs between two runs of the same episode, so that it is stored once."""
    ids: dict[str, str] = {}
    messages = []
    for turn, message in enumerate(conversation.messages):
        ids |= {call.id: f"call_{turn}_{i}" for i, call in enumerate(message.tool_calls)}
        calls = tuple(_bare_call(call, ids[call.id]) for call in message.tool_calls)
        messages.append(
            Message(
                message.role,
                message.content,
                tool_calls=calls,
                reasoning=message.reasoning,
                truncated=message.truncated,
                tool_call_id=ids.get(message.tool_call_id, ""),
                is_error=message.is_error,
            )
        )
    return replace(conversation, messages=tuple(messages))


def _bare_call(call: ToolCall, id: str) -> ToolCall:
    try:
        return ToolCall(id, call.name, json.dumps(json.loads(call.arguments), ensure_ascii=False))
    except (ValueError, RecursionError):
        return replace(call, id=id)
