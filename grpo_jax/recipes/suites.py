"""The task suite that a config names."""

import tempfile
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.agents.tool_loop import opening
from grpo_jax.models.chat import ChatFormat
from grpo_jax.tasks.suite import Suite
from grpo_jax.types import ContextOverflow, InputError


def build_suite(config: ConfigDict) -> Suite:
    data = config.data
    sizes = {name: data[name] for name in ("seed", "num_train", "num_validation", "num_test")}
    if data.name == "helpdesk":
        if data.path:
            raise InputError("The helpdesk is generated, so it has no use for data.path.")
        from grpo_jax.tasks.helpdesk import helpdesk_suite

        return helpdesk_suite(**sizes)

    from grpo_jax.tasks.enron import enron_suite  # TFDS takes seconds to import.
    from grpo_jax.tasks.mail_sample import write_sample_maildir

    sizes |= {"max_hits": data.max_hits, "read_chars": data.read_chars}
    cache_dir = str(Path(config.system.cache_dir).expanduser())
    if data.path:
        return enron_suite(data.path, cache_dir=cache_dir, **sizes)
    if data.name == "enron":
        raise InputError("Set --config.data.path to the Enron maildir: a folder or an archive.")
    with tempfile.TemporaryDirectory() as folder:
        write_sample_maildir(Path(folder), data.seed)
        return enron_suite(folder, cache_dir=cache_dir, **sizes)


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
