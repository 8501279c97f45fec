"""A `Suite` is one kind of task, and `build_suite` finds the one that `data.name` names.

A data set is a function `(config) -> Suite`. The helpers at the end are for writing one.
"""

import collections
import contextlib
import itertools
import pkgutil
import tempfile
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from ml_collections import ConfigDict

from grpo_jax import references, registry
from grpo_jax.agents.tool_loop import ToolLoop, opening
from grpo_jax.data.splits import NO_TASKS, TRAINED_ON, TrainedTasks, already_trained, warn_left_out
from grpo_jax.models.chat import ChatFormat
from grpo_jax.testing import ScriptedModel
from grpo_jax.types import (
    Agent,
    Chain,
    ContextOverflow,
    Environment,
    InputError,
    LanguageModel,
    Message,
    Options,
    Task,
    Trajectory,
    Verifier,
)

# A "correct" demonstration solves its task. A "format" one only shows how calls and answers are
# written: what the suite is meant to teach, such as which tool to call, is left to chance.
DemonstrationKind = Literal["format", "correct"]
Demonstrator = Callable[[Task, DemonstrationKind, int], Awaitable[Trajectory]]
# Writes a demonstration: it yields each turn that calls tools, is sent the text of that turn's last
# result, and returns the answer.
Script = Generator[Message, str, str]

_Drawn = TypeVar("_Drawn")

_MODULES = """art_e enron enron_web function_calling gsm8k helpdesk hotpotqa incidents own sql"""
_BUILT_IN = {name: f"grpo_jax.tasks.{name}:build" for name in _MODULES.split()} | {
    "mail_questions": "grpo_jax.tasks.art_e:build_mail_questions"
}
_CALL_TOKENS = 32  # About the least that a call and its result take.


def _no_stream(n: int, seed: int) -> Sequence[Task]:
    raise InputError("These tasks have no stream of queries. Set reuse.queries=0.")


@dataclass(frozen=True)
class Suite:
    """Tasks in three splits, with their environment, verifier, demonstrations and default agent.

    Attributes:
      environment: gives each episode its instructions and tools.
      train: the tasks to train on.
      validation: the tasks that choose the best checkpoint.
      test: the tasks that results are reported on.
      verify: scores a trajectory against its task's reference. Without one, a judge scores.
      demonstrate: `(task, kind, seed) -> Trajectory`, written by rule, with real tool results.
      stream: `(n, seed) -> tasks`: fresh queries in the order that a deployed agent gets them.
      agent: `(model, max_turns) -> Agent`, which does these tasks unless a method has its own.
      rubric: what a judge is told, unless the config has a rubric.
      sessions_are_private: no tool changes anything outside its own session, so guidance may also
        try those that write.
      spare: held-out tasks for which their split's size left no room.
      assumes_unit_scale: success means a score of 1, though no one has said that 1 is the most.
    """

    environment: Environment
    train: Sequence[Task]
    validation: Sequence[Task] = ()
    test: Sequence[Task] = ()
    verify: Verifier | None = None
    demonstrate: Demonstrator | None = None
    stream: Callable[[int, int], Sequence[Task]] = _no_stream
    agent: Callable[[LanguageModel, int], Agent] = ToolLoop
    rubric: str = ""
    sessions_are_private: bool = False
    spare: Sequence[Task] = ()
    assumes_unit_scale: bool = False


def build_suite(config: ConfigDict, trained: TrainedTasks = NO_TASKS) -> Suite:
    """Returns the suite that `data.name` names, with none of `trained` in its held-out splits."""
    build = _builder(config)
    with already_trained(trained):
        suite = build(config)
    if references.is_plugin(config.data.name):
        _check_users_suite(config, suite)
    return _without_trained(suite, trained | TrainedTasks.of(suite.train))


def _builder(config: ConfigDict) -> Callable[[ConfigDict], Suite]:
    """Returns the function that `data.name` names. It imports no other data set."""
    if references.is_plugin(config.data.name):
        return references.plugin(config, "data.name")
    if config.data.openenv:
        return pkgutil.resolve_name("grpo_jax.tasks.openenv:build")
    known = dict(_BUILT_IN)
    for method in registry.declared().values():
        known |= method.suites
    if config.data.name not in known:
        raise InputError(
            f"The config field data.name must be one of {', '.join(sorted(known))}, or a reference"
            f" such as FILE.py:NAME, not {config.data.name!r}."
        )
    return pkgutil.resolve_name(known[config.data.name])


def _check_users_suite(config: ConfigDict, suite: object) -> None:
    """Refuses a user's data set that would otherwise fail in the middle of a run."""
    name = f"The data set {config.data.name}"
    if not isinstance(suite, Suite):
        raise InputError(f"{name} must return a Suite, not {type(suite).__name__}.")
    splits = (suite.train, suite.validation, suite.test)
    if not all(isinstance(s, Sequence) and all(isinstance(t, Task) for t in s) for s in splits):
        raise InputError(f"{name} must give each split as a list of Task.")
    counts = collections.Counter(task.id for split in splits for task in split)
    if repeated := [id for id, count in counts.items() if count > 1]:
        raise InputError(
            f"{name} has several tasks with the id {repeated[0]!r}. Give each its own."
        )
    if len(suite.test) < 2:
        raise InputError(f"{name} needs at least 2 test tasks, for an interval.")
    if suite.train and config.eval.every and len(suite.validation) < 2:
        raise InputError(f"{name} needs at least 2 validation tasks, unless eval.every=0.")


def _without_trained(suite: Suite, trained: TrainedTasks) -> Suite:
    """Drops held-out tasks that were trained on, which a suite that generates them may draw."""
    flags = iter(trained.among([*suite.validation, *suite.test, *suite.train]))
    kept = {}
    for name, tasks in (("validation", suite.validation), ("test", suite.test)):
        marked = list(zip(tasks, flags, strict=False))
        kept[name] = [task for task, is_trained in marked if not is_trained]
        warn_left_out({TRAINED_ON: [task.id for task, is_trained in marked if is_trained]})
        if len(kept[name]) < min(2, len(tasks)):  # An interval needs two.
            raise InputError(
                f"The weights were trained on {len(tasks) - len(kept[name])} of the {len(tasks)} "
                f"{name} tasks. Keep the run's data and data.seed, or raise data.num_{name}."
            )
    return replace(suite, validation=kept["validation"], test=kept["test"])


def one_by_one(tasks: Sequence[Task]) -> list[Chain]:
    """Returns each task as a chain of its own."""
    return [(task,) for task in tasks]


async def play(
    environment: Environment,
    task: Task,
    turn: Callable[[int, str], Message | str],
    agent: Callable[[LanguageModel], Agent] = ToolLoop,
) -> Trajectory:
    """Returns an episode whose turns are written by rule, and whose tool results are real.

    `turn` gets the number of turns so far and the text of the last message, and writes the next.
    """

    def reply(messages: Sequence[Message]) -> Message | str:
        return turn(sum(m.role == "assistant" for m in messages), messages[-1].content)

    async with environment.open(task.blind()) as session:
        return await agent(ScriptedModel(reply))(task.blind(), session, None, Options())


def scripted(
    environment: Environment,
    script: Callable[[Task, DemonstrationKind, int], Script],
    agent: Callable[[LanguageModel], Agent] = ToolLoop,
) -> Demonstrator:
    """Returns a suite's `demonstrate`, which plays `script(task, kind, seed)` with real tools."""

    async def demonstrate(task: Task, kind: DemonstrationKind, seed: int) -> Trajectory:
        if kind not in get_args(DemonstrationKind):
            raise InputError(f"Demonstrations are 'format' or 'correct', not {kind!r}.")
        turns = script(task, kind, seed)

        def turn(number: int, result: str) -> Message | str:
            try:
                return turns.send(result) if number else next(turns)
            except StopIteration as end:
                return end.value

        return await play(environment, task, turn, agent)

    return demonstrate


def split_sizes(config: ConfigDict) -> dict[str, int]:
    """Returns how many tasks the config asks for in each split."""
    return {split: config.data[f"num_{split}"] for split in ("train", "validation", "test")}


def take(generated: Iterable[_Drawn], count: int, split: str, source: str) -> list[_Drawn]:
    """Returns the first `count` tasks that were generated from `source`, or refuses too few."""
    if count < 0:
        raise InputError(f"The number of {split} tasks cannot be {count}.")
    if len(drawn := list(itertools.islice(generated, count))) < count:
        raise InputError(
            f"{source} yields only {len(drawn)} distinct {split} tasks, and {count} are needed. "
            "Ask for fewer, or give more data."
        )
    return drawn


def take_splits(
    config: ConfigDict, generate: Callable[[Any], Iterable[Task]], source: str
) -> dict[str, Any]:
    """Returns a `Suite`'s three splits by name, each taken from `generate(split)`."""
    return {name: take(generate(name), n, name, source) for name, n in split_sizes(config).items()}


def in_turns(streams: Iterable[Iterable[_Drawn]]) -> Iterator[_Drawn]:
    """Yields an item from each stream in turn until all run out, so that any prefix is balanced."""
    rounds = itertools.zip_longest(*streams)
    return (item for items in rounds for item in items if item is not None)


def existing(path: str, missing: str, forms: str) -> Path:
    """Returns the user's path, or says what is `missing` there and which `forms` would do."""
    if not path or not (found := Path(path).expanduser()).exists():
        raise InputError(f"There is {missing} at {path!r}. Give {forms}.")
    return found


def cache_dir(config: ConfigDict) -> str:
    """Returns the folder for prepared data."""
    return str(Path(config.system.cache_dir).expanduser())


@contextlib.contextmanager
def data_path(
    config: ConfigDict, what: str, write_sample: Callable[[Path, int], object], field: str = "path"
) -> Iterator[str]:
    """Yields the path of the user's data, or under `data.sample` a temporary made-up sample."""
    if config.data[field]:
        yield config.data[field]
    elif config.data.sample:
        with tempfile.TemporaryDirectory() as folder:
            write_sample(Path(folder), config.data.seed)
            yield folder
    else:
        raise InputError(f"Set --config.data.{field} to {what}.")


async def check_prompts(config: ConfigDict, suite: Suite, chat: ChatFormat) -> None:
    """Refuses a prompt past the context, or too long a stream, now rather than hours later.

    It also refuses tools that leave no task the room for a call.
    """
    stream = suite.stream(config.reuse.queries, config.data.seed) if config.reuse.queries else ()
    agent, context, measured = config.agent, config.model.context, []
    for task in (*suite.train, *suite.validation, *suite.test, *stream):
        async with suite.environment.open(task.blind()) as session:
            messages, tools = opening(task, session), session.tools
        measured.append((len(chat.prompt(messages, tools, agent.thinking)), task, messages, tools))
    if not measured:
        return
    length, task, messages, tools = max(measured, key=lambda found: found[0])
    room = context - min(found[0] for found in measured)
    if length >= context or (tools and room < min(agent.max_tokens, _CALL_TOKENS)):
        share = length - len(chat.prompt(messages, (), agent.thinking))
        of_tools = f" The tools' descriptions take {share} of them." if tools else ""
        raise ContextOverflow(
            f"The prompt of task {task.id} has {length} tokens, which leaves no room in "
            f"model.context={context}.{of_tools} Shorten it, or raise model.context to "
            f"{length + agent.max_turns * agent.max_tokens}, and further for the tools' results."
        )
