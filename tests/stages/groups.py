"""Small groups, and a way to run a stage on one."""

import asyncio

from grpo_jax.testing import calling
from grpo_jax.types import Conversation, Group, Message, Task, Trajectory

TASK = Task("t", "Who wrote?", family="secret family", reference="secret reference")


def attempt(answer="", result="from Ada", **fields):
    messages = (
        Message("system", "Search the mail."),
        Message("user", TASK.prompt),
        calling("search", words="gas"),
        Message("tool", result),
        Message("assistant", answer, reasoning="secret reasoning"),
    )
    return Trajectory((Conversation(messages),), answer, **fields)


def run(stage, attempts, seed=0):
    return asyncio.run(stage(Group((TASK,), tuple((a,) for a in attempts), seed)))
