"""Groups of trajectories as JSON Lines, for programs to read. Token ids are left out."""

import collections
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etils import epath

from grpo_jax.memory.forgetting import Phrase
from grpo_jax.records import from_data, reading, to_data
from grpo_jax.text import printable
from grpo_jax.types import Conversation, Group, Message, Task, Trajectory

# MERGED: Groups of trajectories as JSON Lines, for programs to read. Token ids are left out.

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


# MERGED: Groups of trajectories as plain text, for people to read.

_LABEL_WIDTH = 11
_LABEL = re.compile(rf"^(?:[a-z ]{{{_LABEL_WIDTH - 1}}} |--- \d+ of \d+: .*)")


def write_groups(path: str | Path, groups: Iterable[Group]) -> None:
    """Replaces `path` with a section for each task of each group, best trajectory first."""
    sections = [
        "\n".join(_section(task, [chain[position] for chain in group.chains])) + "\n"
        for group in groups
        for position, task in enumerate(group.tasks)
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(sections), encoding="utf-8")


def without_tasks_transcripts(text: str, phrase: Phrase | None, ids: Collection[str]) -> str:
    """Returns a file's text without the sections that hold the phrase, or are of those tasks."""
    headings = {printable(f"=== {id}") for id in ids}

    def stays(section: str) -> bool:
        heading, *lines = section.split("\n")
        if heading in headings or heading.rpartition(" (")[0] in headings:
            return False
        # Labels are left out, so that "Stan" does not match "assistant".
        said = "\n".join(_LABEL.sub("", line) for line in lines)
        return not (phrase and phrase.is_in([heading, said]))

    return "".join(filter(stays, re.split(r"^(?==== )", text, flags=re.MULTILINE)))


def _section(task: Task, trajectories: Sequence[Trajectory]) -> Iterator[str]:
    yield printable(f"=== {task.id}" + (f" ({task.family})" if task.family else ""))
    for name, value in task.context.items():
        yield _field("context", f"{name} = {value}")
    if task.reference is not None:
        yield _field("reference", str(task.reference))
    opening = _shared_opening(trajectories)
    for message in opening:
        yield from _message(message)
    # Folding by the text ignores what no reader sees: call ids, token ids, log-probs.
    best_first = sorted(trajectories, key=lambda t: (t.reward is None, -(t.reward or 0)))
    texts = ["\n".join(_trajectory(trajectory, len(opening))) for trajectory in best_first]
    for text, count in collections.Counter(texts).items():
        yield f"\n--- {count} of {len(trajectories)}: {text}"


def _shared_opening(trajectories: Sequence[Trajectory]) -> list[Message]:
    opening = []
    for first, *others in zip(*(t.messages for t in trajectories), strict=False):
        if first.role == "assistant" or any(other != first for other in others):
            break
        opening.append(first)
    return opening


def _trajectory(trajectory: Trajectory, skip: int) -> Iterator[str]:
    reward = "none" if trajectory.reward is None else f"{trajectory.reward:.3f}"
    advantage = "none" if trajectory.advantage is None else f"{trajectory.advantage:+.3f}"
    yield f"{trajectory.status}, reward {reward}, advantage {advantage}"
    messages = trajectory.messages[skip:]
    for message in messages:
        yield from _message(message)
    if trajectory.answer and not (messages and messages[-1].content == trajectory.answer):
        yield _field("answer", trajectory.answer)
    if trajectory.rewards:
        yield _field("rewards", ", ".join(f"{k} {v:.3f}" for k, v in trajectory.rewards.items()))
    for name, note in trajectory.notes.items():
        yield _field("note", f"{name}: {note}")


def _message(message: Message) -> Iterator[str]:
    if message.action != "regenerate":
        yield _field("memory", message.action)
    if message.reasoning:
        yield _field("thinking", message.reasoning)
    if message.role == "tool":
        yield _field("error" if message.is_error else "result", message.content)
    elif message.content or not message.tool_calls:
        yield _field(message.role, message.content)
    for call in message.tool_calls:
        yield _field("call", f"{call.name} {call.arguments}")


def _field(label: str, text: str) -> str:
    """Further lines are indented, so that no text can pass for a label or a heading."""
    indented = ("\n" + " " * _LABEL_WIDTH).join(map(printable, text.split("\n")))
    return label.ljust(_LABEL_WIDTH) + indented
