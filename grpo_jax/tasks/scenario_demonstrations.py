"""Episodes written by rule: define a function, call one that is there, or repair one that fails."""

import functools
import random
from collections.abc import Callable, Sequence

from grpo_jax.agents.skill_library import Skill
from grpo_jax.agents.skills import DONE, SkillAgent
from grpo_jax.tasks.scenario_procedures import Procedure
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.types import Agent, Environment, LanguageModel, Task, Trajectory

# What the library offers, and how often.
_OFFERS = {"nothing": 0.4, "fitting": 0.45, "another": 0.1, "broken": 0.05}
_WRONG_NAMES = {"assign": "move", "resolve": "close", "send": "mail"}
_MOST_TURNS = 3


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
        return functools.partial(make_agent(model, _MOST_TURNS).attempt, skills=skills)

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
