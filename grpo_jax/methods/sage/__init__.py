"""SAGE (arXiv 2512.17102): an agent that writes functions, and is paid for reusing them.

The agent acts by writing Python, and a function that ran becomes a skill for later tasks. GRPO
trains it on chains of related tasks, and `skill_bonus` pays when one task's skill solves another.
The paper uses AppWorld. The scenarios here are ours, at an incident desk with a mailbox.
"""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax import methods, seeds
from grpo_jax.data.cache import built_once
from grpo_jax.data.splits import stream_from
from grpo_jax.methods.sage.agent import (
    DONE,
    MISFITS,
    NO_OUTPUT,
    Library,
    Skill,
    SkillAgent,
    ngram_overlap,
    trace_of,
)
from grpo_jax.methods.sage.scenarios import (
    OfficeData,
    OfficeEnvironment,
    draw_tasks,
    training_chains,
    verify,
)
from grpo_jax.stages.base import with_rewards
from grpo_jax.tasks.enron import load_index
from grpo_jax.tasks.incidents.log import load_snapshot, write_sample_log
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import DemonstrationKind, Suite, cache_dir, play, split_sizes
from grpo_jax.tools.python import build_sandbox
from grpo_jax.training.drawing import chains_of
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import Agent, Chain, Environment, Group, LanguageModel, Task, Trajectory

# What a demonstration is shown first, and how often.
_OFFERS = {"nothing": 0.25, "fitting": 0.25, "misfit": 0.5}
_MISFIT_CANDIDATES = 24  # Misfits are the nearest of this many tasks' functions.
_MAX_TURNS = 3  # In a demonstration.
_PLAIN = f"Write Python. Then reply {DONE}."
_WITH_SKILLS = f"Write a Python function unless one fits, and call it. Then reply {DONE}."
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


async def build(config: ConfigDict, suite: Suite) -> Trainer:
    """Returns the trainer for SAGE's scenarios."""
    return await methods.build_grpo(config, suite)  # It adds `parts`.


def parts(config: ConfigDict, suite: Suite) -> methods.Parts:
    """Returns the chains, the memory and the bonus that this method adds to GRPO.

    A scenario's tasks are one family, and evaluation attempts them as one chain.
    """
    settings = config.sage
    chains = training_chains(suite.train, settings.chain_length)
    if not settings.skills:
        return methods.Parts(chains=chains, evaluation_chains=chains_of)

    def with_misfits(chain: Chain) -> Chain:
        rng = random.Random(seeds.derive(config.data.seed, "misfits", chain[0].id))
        if rng.random() >= settings.misfits:
            return chain
        sources = "\n\n".join(_misfits(chain[0], suite.train, rng)[: settings.max_skills])
        return tuple(replace(task, context={**task.context, MISFITS: sources}) for task in chain)

    return methods.Parts(
        chains=list(map(with_misfits, chains)),
        evaluation_chains=chains_of,
        memory_use=settings.library,
        bonus=skill_bonus,
    )


def _misfits(task: Task, train: Sequence[Task], rng: random.Random) -> list[str]:
    """Returns the functions of some other training procedures, the nearest in wording first."""
    drawn = rng.choices(train, k=_MISFIT_CANDIDATES)
    drawn.sort(key=lambda other: -ngram_overlap(task.prompt, other.prompt))
    procedures = dict.fromkeys(other.reference.procedure for other in drawn)
    return [x.definition() for x in procedures if x != task.reference.procedure]


def build_scenarios(config: ConfigDict) -> Suite:
    """Returns the scenarios, with the agent that writes code as their default agent."""
    settings, sandbox, library = config.sage, build_sandbox(config), Library(config.sage)
    agent = functools.partial(
        SkillAgent, sandbox=sandbox, library=library if settings.skills else None
    )
    instructions, code = (_WITH_SKILLS, _SKILL_CODE) if settings.skills else (_PLAIN, _PLAIN_CODE)
    if settings.example:
        instructions += _EXAMPLE.format(code=code, result=NO_OUTPUT, done=DONE)
    world = _load_world(config)
    environment = OfficeEnvironment(world, instructions)
    tasks = draw_tasks(world, split_sizes(config), settings.chain_length, config.data.seed)
    others = tasks["train"] if settings.skills else None
    return Suite(
        environment,
        tasks["train"],
        tasks["validation"],
        tasks["test"],
        verify=functools.partial(verify, world),
        demonstrate=functools.partial(_demonstrate, environment, agent, others, library),
        stream=functools.partial(stream_from, [*tasks["validation"], *tasks["test"]]),
        agent=agent,
    )


def _load_world(config: ConfigDict) -> OfficeData:
    """Returns the user's incidents and their largest mailbox. Without a path, either is made up."""
    data, cache = config.data, cache_dir(config)

    def sample(name: str, write: Callable[[Path, int], None]) -> str:
        folder = f"sample-{name}-v1-{data.seed}"  # It is kept, so that it is not indexed again.
        return str(built_once(cache, folder, lambda draft: write(draft, data.seed)))

    snapshot = load_snapshot(data.path or sample("incidents", write_sample_log), data.states)
    mail = load_index(data.mail_path or sample("mail", write_sample_maildir), cache)
    mailbox = max(sorted(mail.mailboxes), key=lambda name: mail.mailboxes[name].size)
    return OfficeData(snapshot, mail, mailbox)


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


async def _demonstrate(
    environment: Environment,
    make_agent: Callable[[LanguageModel, int], SkillAgent],
    train: Sequence[Task] | None,
    library: Library,
    task: Task,
    kind: DemonstrationKind,
    seed: int,
) -> Trajectory:
    """Returns an episode that solves the task, and never runs a skill that does not fit.

    Such skills come from `train`. With None, it writes no functions. A "correct" one calls a skill
    that fits, and otherwise defines one. In a "format" one that is shown skills, a coin decides
    whether it starts with the call. If no skill fits, that call fails on its name.
    """
    procedure, rng = task.reference.procedure, random.Random(seed)
    values = task.reference.target, task.reference.subject
    sources, steps = list[str](), [procedure.script(*values)]
    if train is not None:
        (offer,) = rng.choices(list(_OFFERS), list(_OFFERS.values()))
        fits, source, call = offer == "fitting", procedure.definition(), procedure.call(*values)
        if offer != "nothing":
            misfits = _misfits(task, train, rng)
            sources = [source, *misfits] if fits else misfits
        steps = [f"{source}\n{call}"]
        calls_first = fits if kind == "correct" else bool(sources) and rng.random() < 0.5
        if calls_first:
            steps = [call] if fits else [call, *steps]
    skills = list(map(Skill.of, sources[: library.settings.max_skills]))

    def agent(model: LanguageModel) -> Agent:
        return functools.partial(make_agent(model, _MAX_TURNS).attempt, skills=skills)

    return await play(environment, task, lambda turn, _: [*steps, DONE][turn], agent)
