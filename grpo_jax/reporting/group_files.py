"""Groups of trajectories as JSON Lines, for programs to read. Token ids are left out."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from etils import epath

from grpo_jax.memory.forgetting import Phrase
from grpo_jax.records import from_data, reading, to_data
from grpo_jax.types import Conversation, Group, Task, Trajectory

_FORMAT_VERSION = 1


def save_groups(path: Path, groups: Iterable[Group]) -> None:
    lines = []
    for group in groups:
        tasks = tuple(map(_as_stored, group.tasks))
        chains = tuple(tuple(map(_without_tokens, chain)) for chain in group.chains)
        stored = to_data(Group(tasks, chains)) | {"format_version": _FORMAT_VERSION}
        lines.append(json.dumps(stored) + "\n")
    draft = path.with_suffix(".tmp")
    draft.write_text("".join(lines))
    draft.replace(path)


def load_groups(path: epath.Path, most: int) -> list[Group]:
    groups = []
    for number, line in enumerate(path.read_text().splitlines()[:most], 1):
        with reading(f"Line {number} of {path}", line, _FORMAT_VERSION) as stored:
            groups.append(from_data(Group, stored))
    return groups


def without_tasks(
    text: str, phrase: Phrase | None, queries: Collection[str]
) -> tuple[str, set[str]]:
    """Removes each task that holds the phrase or asks one of the queries, with its attempts.

    Returns what is left of a file's text, and the ids of the tasks that asked a query.
    """
    kept, asked = [], set()
    for line in text.split("\n"):
        try:
            group = json.loads(line)
            columns = list(zip(group["tasks"], *group["chains"], strict=True))
            ids = {column[0]["id"] for column in columns if _asks(column, queries)}
        except (ValueError, KeyError, TypeError):  # A damaged line may still hold the text.
            if not (phrase and phrase.is_in(line)):
                kept.append(line)
            continue
        asked |= ids
        left = [c for c in columns if c[0]["id"] not in ids and not (phrase and phrase.is_in(c))]
        if len(left) == len(columns):
            kept.append(line)
        elif left:
            tasks, *chains = zip(*left, strict=True)
            kept.append(json.dumps(group | {"tasks": tasks, "chains": chains}))
    return "\n".join(kept), asked


def _asks(column: tuple[Any, ...], queries: Collection[str]) -> bool:
    """Returns whether a stored task, or a user message in one of its attempts, is a query."""
    task, *attempts = column
    conversations = (said for attempt in attempts for said in attempt.get("conversations", ()))
    messages = (message for said in conversations for message in said.get("messages", ()))
    asked = [message.get("content") for message in messages if message["role"] == "user"]
    return any(query in queries for query in (task.get("prompt"), *asked))


def _as_stored(task: Task) -> Task:
    """Returns the task with its reference as text, and without the ties that intervals use."""
    return replace(task, reference=None if task.reference is None else str(task.reference), ties=())


def _without_tokens(episode: Trajectory) -> Trajectory:
    conversations = (
        Conversation(tuple(replace(message, tokens=None) for message in said.messages))
        for said in episode.conversations
    )
    return replace(episode, conversations=tuple(conversations))
