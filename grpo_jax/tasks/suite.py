"""Everything that a run needs to know about one kind of task."""

import contextlib
import pkgutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ml_collections import ConfigDict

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
    MemoryUse,
    Message,
    Options,
    Stage,
    Task,
    Trajectory,
    Verifier,
)

# MERGED: Everything that a run needs to know about one kind of task.

# "format" shows how calls and answers are written, not which are right: what the suite is meant
# to teach, such as the tool or the field to answer with, is left to chance.
DemonstrationKind = Literal["format", "correct"]


def one_by_one(tasks: Sequence[Task], training: bool = False) -> list[Chain]:
    return [(task,) for task in tasks]


@dataclass(frozen=True)
class Suite:
    environment: Environment
    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    verify: Verifier | None  # Without one, a judge scores and evaluates.
    # (task, kind, seed) -> an episode written by rule, with real tool results.
    demonstrate: Callable[[Task, DemonstrationKind, int], Awaitable[Trajectory]] | None
    # (n, seed) -> fresh queries in arrival order, as a deployed agent would get them.
    stream: Callable[[int, int], Sequence[Task]]
    # (model, the most turns) -> the agent that does these tasks.
    agent: Callable[[LanguageModel, int], Agent] = ToolLoop
    rubric: str = ""  # For a judge, unless the config has one.
    # (a split's tasks, whether to train on them) -> the chains that they are attempted in.
    chains: Callable[[Sequence[Task], bool], Sequence[Chain]] = one_by_one
    memory_use: MemoryUse = "unused"
    bonus: Stage | None = None  # Runs after the verifier, and sets the reward "bonus".


# MERGED: An episode whose turns are written by rule, and whose tool results are real.


async def play(
    environment: Environment,
    task: Task,
    turn: Callable[[int, str], Message | str],
    agent: Callable[[LanguageModel], Agent] = ToolLoop,
) -> Trajectory:
    """`turn` gets the number of turns so far, and the text of the last message."""

    def reply(messages: Sequence[Message]) -> Message | str:
        return turn(sum(m.role == "assistant" for m in messages), messages[-1].content)

    async with environment.open(task.blind()) as session:
        return await agent(ScriptedModel(reply))(task.blind(), session, None, Options())


# MERGED: The task suite that a config names. Each module here is one, and has `build(config)`.

_BUILDERS = {
    name: f"grpo_jax.tasks.{name}:build"
    for name in [
        "art_e",
        "enron",
        "enron_web",
        "function_calling",
        "gsm8k",
        "helpdesk",
        "hotpotqa",
        "incidents",
        "own",
        "sql",
    ]
} | {
    "mail_questions": "grpo_jax.tasks.art_e:build_mail_questions",
    "sage": "grpo_jax.methods.sage:build",
    "agile_hotpotqa": "grpo_jax.methods.agile:build",
    "agile_medmcqa": "grpo_jax.methods.agile:build_agile_medmcqa",
    "agile_productqa": "grpo_jax.methods.agile:build_agile_productqa",
}


def build_suite(config: ConfigDict, trained: TrainedTasks = NO_TASKS) -> Suite:
    """Returns the suite, with none of `trained` in its validation or test.

    Only the named module is imported, since TFDS takes seconds.
    """
    names = sorted(_BUILDERS)
    if config.data.name not in names:
        raise InputError(
            f"The config field data.name must be one of {', '.join(names)},"
            f" not {config.data.name!r}."
        )
    with already_trained(trained):
        suite = pkgutil.resolve_name(_BUILDERS[config.data.name])(config)
    return _without_trained(suite, trained | TrainedTasks.of(suite.train))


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


def split_sizes(config: ConfigDict) -> dict[str, int]:
    return {split: config.data[f"num_{split}"] for split in ("train", "validation", "test")}


def cache_dir(config: ConfigDict) -> str:
    return str(Path(config.system.cache_dir).expanduser())


@contextlib.contextmanager
def data_path(
    config: ConfigDict, what: str, write_sample: Callable[[Path, int], object], field: str = "path"
) -> Iterator[str]:
    """The user's data, or under `data.sample` a folder of made-up data that lasts for the block."""
    if config.data[field]:
        yield config.data[field]
    elif config.data.sample:
        with tempfile.TemporaryDirectory() as folder:
            write_sample(Path(folder), config.data.seed)
            yield folder
    else:
        raise InputError(f"Set --config.data.{field} to {what}.")


async def check_prompts(config: ConfigDict, suite: Suite, chat: ChatFormat) -> None:
    """Refuses a prompt past the context, or too long a stream, now rather than hours later."""
    stream = suite.stream(config.reuse.queries, config.data.seed) if config.reuse.queries else ()
    for task in (*suite.train, *suite.validation, *suite.test, *stream):
        async with suite.environment.open(task.blind()) as session:
            length = len(chat.prompt(opening(task, session), session.tools, config.agent.thinking))
        if length >= config.model.context:
            raise ContextOverflow(
                f"The prompt of task {task.id} has {length} tokens, which leaves no room in "
                f"model.context={config.model.context}."
            )
