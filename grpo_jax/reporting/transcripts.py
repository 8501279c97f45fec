"""Groups of trajectories as plain text, for people to read."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from grpo_jax.memory.forgetting import Phrase
from grpo_jax.text import printable
from grpo_jax.types import Group, Message, Task, Trajectory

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


def without_tasks(text: str, phrase: Phrase | None, ids: Collection[str]) -> str:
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
