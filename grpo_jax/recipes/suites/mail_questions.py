"""A file of questions about a mailbox, such as `grpo-jax questions` writes, to train on."""

from ml_collections import ConfigDict

from grpo_jax.recipes.suites import cache_dir, split_sizes
from grpo_jax.tasks.art_e import mails_of, verify
from grpo_jax.tasks.art_e_questions import load_questions
from grpo_jax.tasks.splits import split_tasks
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.email import MailTools


def build(config: ConfigDict) -> Suite:
    index, tasks = load_questions(config.data.path, cache_dir(config))
    environment = MailTools(index, config.data.max_hits, config.data.read_chars).environment()
    splits = split_tasks(tasks, mails_of, {}, split_sizes(config), config.data.seed)
    return Suite(
        environment, splits.train, splits.validation, splits.test, verify, None, splits.stream
    )
