"""SAGE's scenarios, with the skill agent and its reward."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.data.cache import built_once
from grpo_jax.data.splits import stream_from
from grpo_jax.methods.sage.agent import DONE, NO_OUTPUT, SkillAgent, trace_of
from grpo_jax.methods.sage.library import Library, Skill
from grpo_jax.methods.sage.office import OfficeEnvironment, World
from grpo_jax.methods.sage.scenarios import Procedure, chains, draw_tasks, verify
from grpo_jax.stages.base import with_rewards
from grpo_jax.tasks.enron import load_index
from grpo_jax.tasks.incidents import load_incidents
from grpo_jax.tasks.incidents import log as incident_log
from grpo_jax.tasks.incidents.log import write_sample_log
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import DemonstrationKind, Suite, cache_dir, play, split_sizes
from grpo_jax.tools.python import build_sandbox
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.types import Agent, Environment, Group, LanguageModel, MemoryUse, Task, Trajectory

# MERGED: SAGE's skill-integrated reward.


async def skill_bonus(group: Group) -> Group:
    """Sets "bonus", so that with the verifier's r it makes SAGE's reward. For a chain of two:

        R1 = r1 + [r1 = 1][r2 = 1] u        R2 = r2 + [r2 = 1] u

    where u is 1 if task 2 used a skill made in task 1. In a longer chain, a success earns 1 for
    using any earlier task's skill, and 1 if any later success used one of its own. An episode
    without code has R = -1.
    """
    return replace(group, chains=tuple(map(_with_bonuses, group.chains)))


def _with_bonuses(chain: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
    traces = [trace_of(episode) for episode in chain]
    solved = [episode.rewards["success"] == 1 for episode in chain]
    handed_on = [
        (maker, user)
        for user in range(len(chain))
        for maker in range(user)
        if solved[user] and set(traces[maker].saved) & set(traces[user].used)
    ]
    makers, users = {pair[0] for pair in handed_on}, {pair[1] for pair in handed_on}

    def bonus(k: int) -> float:
        if not traces[k].has_code:
            return -1 - chain[k].rewards["verifier"]
        return float(solved[k] * ((k in makers) + (k in users)))

    return tuple(with_rewards(episode, bonus=bonus(k)) for k, episode in enumerate(chain))


# MERGED: Episodes written by rule: define a function, call one that is there, or repair one that fails.

# What the library offers, and how often.
_OFFERS = {"nothing": 0.4, "fitting": 0.45, "another": 0.1, "broken": 0.05}
_WRONG_NAMES = {"assign": "move", "resolve": "close", "send": "mail"}
_MAX_TURNS = 3


async def demonstrate(
    environment: Environment,
    make_agent: Callable[[LanguageModel, int], SkillAgent],
    train: Sequence[Task] | None,
    task: Task,
    kind: DemonstrationKind,
    seed: int,
) -> Trajectory:
    """Each solves its task. Skills that do not fit come from `train`; None writes no functions.

    In a "format" one, a coin decides whether a fitting skill is called or written again.
    """
    reference, rng = task.reference, random.Random(seed)
    if train is None:
        offered, steps = "", [reference.procedure.script(reference.target, reference.subject)]
    else:
        offered, steps = _with_skills(task, rng.choice(train).reference.procedure, kind, rng)
    name = offered.removeprefix("def ").partition("(")[0]
    skills = [Skill(name, offered)] if offered else []

    def agent(model: LanguageModel) -> Agent:
        return functools.partial(make_agent(model, _MAX_TURNS).attempt, skills=skills)

    return await play(environment, task, lambda turn, _: [*steps, DONE][turn], agent)


def _with_skills(
    task: Task, other: Procedure, kind: DemonstrationKind, rng: random.Random
) -> tuple[str, list[str]]:
    procedure: Procedure = task.reference.procedure
    source = procedure.definition()
    call = procedure.call(task.reference.target, task.reference.subject)
    define = f"{source}\n{call}"
    match rng.choices(list(_OFFERS), list(_OFFERS.values()))[0]:
        case "fitting":
            return source, [define if kind == "format" and rng.random() < 0.5 else call]
        case "another" if other != procedure:
            return other.definition(), [define]
        case "broken":
            first = procedure.changing_tools[0]  # So that it fails before it has done anything.
            return source.replace(f"  {first}(", f"  {_WRONG_NAMES[first]}(", 1), [call, define]
    return "", [define]


# MERGED: Scenarios of related tasks at an incident desk with a mailbox, for an agent that writes code.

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


# MERGED: SAGE's scenarios, with the skill agent and its reward.


def build(config: ConfigDict) -> Suite:
    settings, data = config.sage, config.data
    library = Library(settings.retrieval, settings.max_skills, settings.min_similarity)
    sandbox = build_sandbox(config)

    def made_up(name: str, write: Callable[[Path, int], None]) -> str:
        """Kept, so that it is not indexed again."""
        folder = f"sample-{name}-v1-{data.seed}"
        return str(built_once(cache_dir(config), folder, lambda draft: write(draft, data.seed)))

    log = data.path or made_up("incidents", write_sample_log)
    mail = data.mail_path or made_up("mail", write_sample_maildir)
    world = load_world(log, mail, cache_dir(config), data.states)
    return scenario_suite(
        world,
        sandbox,
        library if settings.skills else None,
        sizes=split_sizes(config),
        seed=data.seed,
        chain_length=settings.chain_length,
        memory_use=settings.library,
        with_example=settings.example,
    )
