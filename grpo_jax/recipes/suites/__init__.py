"""The task suite that a config names. Each module here is one, and has `build(config)`."""

import contextlib
import importlib
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.agents.tool_loop import opening
from grpo_jax.models.chat import ChatFormat
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import ContextOverflow, InputError


def build_suite(config: ConfigDict) -> Suite:
    """Only the named module is imported, since TFDS takes seconds."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if config.data.name not in names:
        raise InputError(
            f"The config field data.name must be one of {', '.join(names)},"
            f" not {config.data.name!r}."
        )
    return importlib.import_module(f"{__name__}.{config.data.name}").build(config)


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
