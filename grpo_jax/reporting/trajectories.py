"""A run's trajectory logs: writes, finds, reads and shows them, and erases tasks from them.

Each log is a pair of files in the run's `trajectories/` folder. The `.jsonl` has one group on each
line, without token ids. The `.txt` is a transcript of the same groups, for people to read.

    step_00007                    the groups of a training step
    validation                    the latest validation
    test_AGENT                    the test of "final", "warm_start" or a baseline
    evaluation_N/SPLIT_AGENT      the Nth `grpo-jax evaluate`
    finished_step_N/test_AGENT    the tests of a result that was later extended
"""

import collections
import contextlib
import itertools
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etils import epath

from grpo_jax.memory.forgetting import Phrase
from grpo_jax.records import from_data, reading, to_data
from grpo_jax.text import printable
from grpo_jax.types import Conversation, Group, InputError, Message, Task, Trajectory

SPLITS = ("train", "validation", "test")

_FORMAT_VERSION = 1
_LOG_NAME = re.compile(r"step_(?P<step>\d+)|(?P<split>validation|test)(?:_(?P<agent>.+))?")
_EVALUATION_FOLDER = re.compile(r"evaluation_(\d+)")
_LABEL_WIDTH = 11
# Transcripts of format 1 may lack the word "attempts" in their headings.
_LABEL = re.compile(rf"^(?:[a-z ]{{{_LABEL_WIDTH - 1}}} |--- \d+ (?:attempts? )?of \d+: .*)")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Log:
    """Names one `.jsonl` file of trajectories, and says what they are from."""

    path: epath.Path
    split: str
    step: int | None = None  # Of training.
    agent: str | None = None  # Whose test it is, such as "final".
    evaluation: int | None = None  # The number of the `evaluate` that wrote it.


def save_groups(path: epath.PathLike, groups: Iterable[Group], whole_results: bool = False) -> None:
    """Replaces `path` with the groups as JSON Lines, in one rename.

    A tool result that was cut is stored as the model saw it, and with `whole_results` also whole.
    """
    lines = []
    for group in groups:
        tasks = tuple(map(_as_stored, group.tasks))
        chains = tuple(tuple(_slimmed(t, whole_results) for t in chain) for chain in group.chains)
        guides = tuple(guide and _slimmed(guide, whole_results) for guide in group.guides)
        stored = to_data(Group(tasks, chains, guides=guides))
        lines.append(json.dumps(stored | {"format_version": _FORMAT_VERSION}) + "\n")
    draft = epath.Path(path).with_suffix(".tmp")
    draft.write_text("".join(lines))
    draft.replace(path)


def write_groups(path: epath.PathLike, groups: Iterable[Group]) -> None:
    """Replaces `path` with a transcript: a section for each task, with its best attempt first."""
    sections = [
        "\n".join([*_section(task, attempts), *_guide(group, task)]) + "\n"
        for group in groups
        for task, attempts in attempts_by_task(group)
    ]
    epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
    epath.Path(path).write_text("\n".join(sections))


def keep_evaluation(workdir: epath.Path, split: str, agent: str, groups: Sequence[Group]) -> None:
    """Writes an evaluation's groups in a new folder, `workdir/trajectories/evaluation_N`.

    It replaces no file. If the folder cannot be written it only warns, since the scores still hold.
    """
    try:
        (workdir / "trajectories").mkdir(parents=True, exist_ok=True)
        for number in itertools.count(max(_evaluations(workdir), default=0) + 1):
            with contextlib.suppress(FileExistsError):  # Another evaluation took the number.
                (folder := workdir / "trajectories" / f"evaluation_{number}").mkdir()
                break
        name = re.sub(r"[^\w-]+", "_", f"{split}_{agent}", flags=re.ASCII)[:100]
        write_groups(folder / f"{name}.txt", groups)
        save_groups(folder / f"{name}.jsonl", groups)
    except OSError as error:
        _log.warning("The trajectories are not kept: cannot write in %s (%s).", workdir, error)
    else:
        _log.info("To read the trajectories: grpo-jax show %s --evaluation=%d", workdir, number)


def find_logs(workdir: epath.Path) -> list[Log]:
    """Returns a run's logs: its steps in order, its validation and tests, then each evaluation."""
    logs = []
    for number, folder in [(None, workdir / "trajectories"), *_evaluations(workdir).items()]:
        for file in folder.iterdir() if folder.is_dir() else ():
            if file.suffix == ".jsonl" and (name := _LOG_NAME.fullmatch(file.stem)):
                step = int(name["step"]) if name["step"] else None
                logs.append(Log(file, name["split"] or "train", step, name["agent"], number))
    logs.sort(key=lambda log: (log.step or 0, log.path.name))
    return sorted(logs, key=lambda log: (log.evaluation or 0, SPLITS.index(log.split)))


def select_logs(
    logs: Sequence[Log],
    *,
    step: int | str | None = None,
    split: str | None = None,
    agent: str | None = None,
    evaluation: int | str | None = None,
) -> list[Log]:
    """Returns the logs that meet every condition given. `step` and `evaluation` may be "last".

    A condition that no log meets is refused, with the values that there are.
    """
    wanted = {"evaluation": evaluation, "split": split, "step": step, "agent": agent}
    for name, value in wanted.items():
        if value is None:
            continue
        known = list(dict.fromkeys(x for log in logs if (x := getattr(log, name)) is not None))
        if value == "last" and known and name in ("step", "evaluation"):
            value = known[-1]
        if not (logs := [log for log in logs if str(getattr(log, name)) == str(value)]):
            raise InputError(_no_such(name, value, known))
    return list(logs)


def load_groups(path: epath.Path, limit: int | None = None) -> list[Group]:
    """Returns the groups of a `.jsonl` log, or the first `limit` of them."""
    groups = []
    for number, line in enumerate(path.read_bytes().splitlines()[:limit], 1):
        with reading(f"Line {number} of {path}", line, _FORMAT_VERSION) as stored:
            groups.append(from_data(Group, stored))
    return groups


def attempts_by_task(group: Group) -> list[tuple[Task, list[Trajectory]]]:
    """Returns each task of a group with the attempts at it, in the order of the group's members."""
    return [(task, [chain[k] for chain in group.chains]) for k, task in enumerate(group.tasks)]


def best_first(attempts: Iterable[Trajectory]) -> list[Trajectory]:
    """Returns the attempts by falling reward. Those without one come last."""
    return sorted(attempts, key=lambda t: (t.reward is None, -(t.reward or 0)))


def has_failed(attempt: Trajectory) -> bool:
    """Returns whether an attempt was found wrong, or ended without an answer."""
    return attempt.status != "answered" or attempt.rewards.get("success") == 0


def show(
    logs: Sequence[Log],
    *,
    family: str | None = None,
    task_id: str | None = None,
    failed: bool = False,
    limit: int | None = None,
) -> Iterator[str]:
    """Yields the transcripts of up to `limit` matching tasks, as text that is safe in a terminal.

    With `failed`, only the attempts that failed are shown. A system prompt is spelled out once.
    """
    families, prompts, shown = set[str](), set[str](), 0
    for log in logs:
        heading = printable(f"##### {log.path}") + "\n\n"
        groups = load_groups(log.path)
        for group, task, attempts in ((g, *x) for g in groups for x in attempts_by_task(g)):
            families.add(task.family)
            chosen = list(filter(has_failed, attempts)) if failed else attempts
            if not chosen or family not in (None, task.family) or task_id not in (None, task.id):
                continue
            if shown == limit:
                yield f"More tasks match. Raise --limit from {limit}, or set it to 0 for all."
                return
            lines = [*_section(task, chosen, len(attempts), prompts), *_guide(group, task)]
            yield heading + "\n".join(lines) + "\n"
            heading, shown = "", shown + 1
    if family is not None and family not in families:
        raise InputError(_no_such("family", family, sorted(families - {""})))
    if not shown:
        yield "No trajectory matches."


def without_tasks(
    text: str, phrase: Phrase | None, queries: Collection[str]
) -> tuple[str, set[str]]:
    """Removes each task that holds the phrase or asks one of the queries, with its attempts.

    Returns what is left of a `.jsonl` log's text, and the ids of the tasks that asked a query.
    """
    kept, asked = [], set()
    for line in text.split("\n"):
        try:
            group = json.loads(line)
            guides = [[guide or {} for guide in group["guides"]]] if "guides" in group else []
            columns = list(zip(group["tasks"], *group["chains"], *guides, strict=True))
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
            if guides:
                group["guides"] = [guide or None for guide in chains.pop()]
            kept.append(json.dumps(group | {"tasks": tasks, "chains": chains}))
    return "\n".join(kept), asked


def transcript_without_tasks(text: str, phrase: Phrase | None, ids: Collection[str]) -> str:
    """Returns a transcript without the sections that hold the phrase, or are of those tasks."""
    headings = {printable(f"=== {id}") for id in ids}

    def stays(section: str) -> bool:
        heading, *lines = section.split("\n")
        if heading in headings or heading.rpartition(" (")[0] in headings:
            return False
        # Labels are left out, so that "Stan" does not match "assistant".
        said = "\n".join(_LABEL.sub("", line) for line in lines)
        return not (phrase and phrase.is_in([heading, said]))

    return "".join(filter(stays, re.split(r"^(?==== )", text, flags=re.MULTILINE)))


def _evaluations(workdir: epath.Path) -> dict[int, epath.Path]:
    """Returns the folder of each of a run's evaluations, by its number."""
    folder = workdir / "trajectories"
    inside = folder.iterdir() if folder.is_dir() else ()
    return {int(name[1]): x for x in inside if (name := _EVALUATION_FOLDER.fullmatch(x.name))}


def _no_such(name: str, value: object, known: Sequence[object]) -> str:
    is_range = len(known) > 3 and isinstance(known[0], int)
    choices = f"{known[0]} to {known[-1]}" if is_range else ", ".join(map(str, known))
    advice = f"Choose from {choices}." if known else "None of them has one."
    return printable(f"None of the chosen trajectories has the {name} {value!r}. {advice}")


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


def _slimmed(episode: Trajectory, whole_results: bool) -> Trajectory:
    """Returns the episode without its tools and token ids, and perhaps its whole results."""

    def slim(message: Message) -> Message:
        return replace(message, tokens=None, whole=message.whole if whole_results else "")

    conversations = (Conversation(tuple(map(slim, x.messages))) for x in episode.conversations)
    return replace(episode, conversations=tuple(conversations))


def _section(
    task: Task,
    trajectories: Sequence[Trajectory],
    out_of: int | None = None,
    prompts: set[str] | None = None,
) -> Iterator[str]:
    """Yields the lines of a task's transcript. `prompts` collects the system prompts shown."""
    yield printable(f"=== {task.id}" + (f" ({task.family})" if task.family else ""))
    for name, value in task.context.items():
        yield _field("context", f"{name} = {value}")
    if task.reference is not None:
        yield _field("reference", str(task.reference))
    opening = _shared_opening(trajectories)
    for message in opening:
        if message.role == "system" and prompts is not None:
            if message.content in prompts:
                message = replace(message, content="(as above)")
            prompts.add(message.content)
        yield from _message(message)
    # Attempts that read the same are shown once, even if their call ids or log-probs differ.
    texts = ["\n".join(_trajectory(t, len(opening))) for t in best_first(trajectories)]
    for text, count in collections.Counter(texts).items():
        attempts = "attempt" if count == 1 else "attempts"
        yield f"\n--- {count} {attempts} of {out_of or len(trajectories)}: {text}"


def _guide(group: Group, task: Task) -> Iterator[str]:
    """Yields the lines of the trajectory that the task's attempts were guided by, if any."""
    if guide := group.guides and group.guides[group.tasks.index(task)]:
        yield "\n--- The guide, which was imitated"
        for message in guide.messages[len(_shared_opening([guide])) :]:
            yield from _message(message)


def _shared_opening(trajectories: Sequence[Trajectory]) -> list[Message]:
    opening = []
    for first, *others in zip(*(t.messages for t in trajectories), strict=False):
        is_sampled = first.role == "assistant" and not first.given
        if is_sampled or any(other != first for other in others):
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
        if note != "null":  # JSON for nothing, such as the state of an episode that has none.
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
    """Returns labelled text. Further lines are indented, so none passes for a label or heading."""
    indented = ("\n" + " " * _LABEL_WIDTH).join(map(printable, text.split("\n")))
    return label.ljust(_LABEL_WIDTH) + indented
