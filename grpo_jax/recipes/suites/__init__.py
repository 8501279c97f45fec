"""The task suite that a config names. Each module here is one, and has `build(config)`."""

import contextlib
import importlib
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.agents.tool_loop import opening
from grpo_jax.models.chat import ChatFormat
from grpo_jax.tasks.splits import TRAINED_ON, warn_left_out
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.trained_tasks import NO_TASKS, TrainedTasks, already_trained
from grpo_jax.types import ContextOverflow, InputError


def build_suite(config: ConfigDict, trained: TrainedTasks = NO_TASKS) -> Suite:
    """Returns the suite, with none of `trained` in its validation or test.

    Only the named module is imported, since TFDS takes seconds.
    """
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if config.data.name not in names:
        raise InputError(
            f"The config field data.name must be one of {', '.join(names)},"
            f" not {config.data.name!r}."
        )
    with already_trained(trained):
        suite = importlib.import_module(f"{__name__}.{config.data.name}").build(config)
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
