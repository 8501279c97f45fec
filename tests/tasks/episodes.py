"""Scripted episodes in a suite's environment."""

import asyncio

from grpo_jax.runs.config import load_config
from grpo_jax.tasks.suite import build_suite, play


def act(suite, task, *turns):
    """The episode in which the model writes `turns`, and its verdict."""

    def agent(model):
        return suite.agent(model, len(turns))

    episode = asyncio.run(play(suite.environment, task, lambda turn, _: turns[turn], agent))
    return episode, suite.verify(task, episode)


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def demonstrated(suite, tasks, kind):
    """Each task's demonstration, and its verdict."""

    async def run():
        return [await suite.demonstrate(task, kind, 0) for task in tasks]

    return [(d, suite.verify(t, d)) for t, d in zip(tasks, asyncio.run(run()), strict=True)]


def every_task(suite):
    return [*suite.train, *suite.validation, *suite.test]


def suite_at(name, path, cache_dir="", **data):
    """The named suite on the data at `path`, with every task unless `data` gives sizes."""
    data = {"num_train": 999, "num_validation": 999, "num_test": 999} | data
    fields = {f"data.{key}": value for key, value in (data | {"name": name, "path": path}).items()}
    cache = {"system.cache_dir": cache_dir} if cache_dir else {}
    return build_suite(load_config("quickstart", fields | cache))
