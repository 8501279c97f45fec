"""Groups of trajectories as JSON Lines, for programs to read. Token ids are left out."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from etils import epath

from grpo_jax.records import from_data, reading, to_data
from grpo_jax.types import Conversation, Group, Task, Trajectory

_FORMAT_VERSION = 1


def save_groups(path: Path, groups: Iterable[Group]) -> None:
    lines = []
    for group in groups:
        tasks = tuple(map(_with_plain_reference, group.tasks))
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


def _with_plain_reference(task: Task) -> Task:
    return task if task.reference is None else replace(task, reference=str(task.reference))


def _without_tokens(episode: Trajectory) -> Trajectory:
    conversations = (
        Conversation(tuple(replace(message, tokens=None) for message in said.messages))
        for said in episode.conversations
    )
    return replace(episode, conversations=tuple(conversations))
