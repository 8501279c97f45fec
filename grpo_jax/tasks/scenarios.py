"""Scenarios of related tasks at an incident desk with a mailbox, for an agent that writes code."""

import functools
from collections.abc import Mapping

from grpo_jax.agents.skill_library import Library
from grpo_jax.agents.skills import DONE, NO_OUTPUT, SkillAgent
from grpo_jax.stages.skill_reward import skill_bonus
from grpo_jax.tasks import incident_log
from grpo_jax.tasks.enron import load_index
from grpo_jax.tasks.incident_dataset import load_incidents
from grpo_jax.tasks.scenario_demonstrations import demonstrate
from grpo_jax.tasks.scenario_tasks import chains, draw_tasks
from grpo_jax.tasks.scenario_verifier import verify
from grpo_jax.tasks.splits import stream_from
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.office import OfficeEnvironment, World
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.types import MemoryUse

_PLAIN = f"Write Python. Then reply {DONE}."
_WITH_SKILLS = f"Write a Python function unless one is defined, and call it. Then reply {DONE}."
# No scenario sends to a named person, so the example gives none of them away.
_EXAMPLE = """
Example:
User: For "A1", send its group to Jo.
You:
{code}
User: {result}
You: {done}"""
_PLAIN_CODE = 'send(get("A1", "group"), "Jo")'
_SKILL_CODE = 'def send_one(id):\n  send(get(id, "group"), "Jo")\nsend_one("A1")'


def load_world(log_path: str, mail_path: str, cache_dir: str, states: str = "") -> World:
    """The mailbox is the largest one."""
    incidents = load_incidents(incident_log.locate(log_path), cache_dir, states)
    mail = load_index(mail_path, cache_dir)
    mailbox = max(sorted(mail.mailboxes), key=lambda name: mail.mailboxes[name].size)
    return World(incident_log.take_snapshot(incidents), mail, mailbox)


def scenario_suite(
    world: World,
    sandbox: Sandbox,
    library: Library | None,
    *,
    sizes: Mapping[str, int],
    seed: int,
    chain_length: int = 2,
    memory_use: MemoryUse = "private",
    with_example: bool = False,
) -> Suite:
    """Without a library there are no skills, and the reward is the outcome's alone."""
    instructions, code = (_WITH_SKILLS, _SKILL_CODE) if library else (_PLAIN, _PLAIN_CODE)
    if with_example:
        instructions += _EXAMPLE.format(code=code, result=NO_OUTPUT, done=DONE)
    environment = OfficeEnvironment(world, instructions)
    tasks = draw_tasks(world, sizes, chain_length, seed)
    agent = functools.partial(SkillAgent, sandbox=sandbox, library=library)
    return Suite(
        environment,
        tasks["train"],
        tasks["validation"],
        tasks["test"],
        verify=functools.partial(verify, world),
        demonstrate=functools.partial(
            demonstrate, environment, agent, tasks["train"] if library else None
        ),
        stream=functools.partial(stream_from, [*tasks["validation"], *tasks["test"]]),
        agent=agent,
        chains=functools.partial(chains, chain_length),
        memory_use=memory_use if library else "unused",
        bonus=skill_bonus if library else None,
    )
