"""A generated helpdesk of mail, tickets and web pages: a tool task that needs no data.

Prompts, records and answers are a few tokens long, so a 135M model can train on a CPU. `world` has
the records, the tools and the nine families of questions. Seven need one call, and two need a value
from the first result for a second. No two splits share a case, and a quarter of the held-out
questions use wordings that training never does.

An episode succeeds, for a reward of 1, if it fetched the record that holds the answer and replied
with that value alone. A failure earns 0.2 times the share of needed records that it fetched, and an
unfinished episode 0. Each needless call costs 0.05, up to four.
"""

import functools
import itertools
import json
import random
from collections.abc import Mapping
from dataclasses import replace

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.tasks.helpdesk import world as questions
from grpo_jax.tasks.helpdesk.world import LINKS, NUM_CASES, TOOLS, HelpdeskWorld, normalise, render
from grpo_jax.tasks.suite import DemonstrationKind, Suite, split_sizes
from grpo_jax.types import Conversation, InputError, Message, Task, ToolCall, Trajectory, Verdict

# Each split has cases of its own, and held-out wordings. Neither depends on the splits' sizes.
_SPLITS = {
    "train": (range(0, 600), questions.TRAIN_WORDINGS),
    "validation": (range(600, 750), questions.VALIDATION_WORDINGS),
    "test": (range(750, 1000), questions.TEST_WORDINGS),
    "stream": (range(1000, NUM_CASES), questions.TEST_WORDINGS),
}
_REPEAT_SHARE = 0.2

_CREDIT_FOR_RECORDS = 0.2
_COST_OF_NEEDLESS_CALL = 0.05
_MAX_CALLS_CHARGED = 4  # So that a wasteful success still beats every failure.

# For "format" demonstrations.
_WRONG_TOOL_SHARE = 0.25
_SECOND_CALL_SHARE = 0.3  # As among the questions whose first result offers a second call.


def build(config: ConfigDict) -> Suite:
    """Returns `helpdesk_suite` for the config's seed and sizes."""
    if config.data.path:
        raise InputError("The helpdesk is generated, so it has no use for data.path.")
    return helpdesk_suite(seed=config.data.seed, sizes=split_sizes(config))


def helpdesk_suite(*, seed: int, sizes: Mapping[str, int]) -> Suite:
    """Returns the helpdesk, with `sizes` questions for "train", "validation" and "test".

    A task's reference is {"answer": text, "calls": [[tool, argument], ...]}.
    """
    world = HelpdeskWorld(seed)
    return Suite(
        environment=world.environment,
        train=_tasks(world, "train", sizes["train"], seed),
        validation=_tasks(world, "validation", sizes["validation"], seed),
        test=_tasks(world, "test", sizes["test"], seed),
        verify=functools.partial(_verify, world),
        demonstrate=functools.partial(_demonstrate, world),
        stream=functools.partial(_stream, world),
    )


def _tasks(world: HelpdeskWorld, split: str, n: int, seed: int) -> list[Task]:
    """Returns `n` distinct questions. The families take turns, so that any prefix is balanced."""
    cases, own_wordings = _SPLITS[split]
    most = len(cases) * len(questions.WORDINGS)
    if not 0 <= n <= most:
        raise InputError(f"The helpdesk has from 0 to {most} distinct {split} questions, not {n}.")
    rng = random.Random(seeds.derive("helpdesk tasks", split, seed))
    unasked = {family: rng.sample(cases, len(cases)) for family in questions.WORDINGS}
    tasks = []
    for index, family in zip(range(n), itertools.cycle(questions.WORDINGS)):
        *tools, field = family.split("_")
        case = unasked[family].pop()
        # 4 and the number of families are coprime, so every family gets its quarter.
        wordings = questions.WORDINGS[family][own_wordings if index % 4 == 3 else questions.TRAIN_WORDINGS]
        calls = [[tool, world.keys[tool][case]] for tool in tools]
        (_, first_key), (last_tool, last_key) = calls[0], calls[-1]
        reference = {"answer": world.records[last_tool][last_key][field], "calls": calls}
        prompt = rng.choice(wordings).format(first_key)
        task = Task(f"{split}-{index}", prompt, {}, family, reference, calls_needed=len(calls))
        tasks.append(task)
    return tasks


def _stream(world: HelpdeskWorld, n: int, seed: int) -> list[Task]:
    """Returns `n` queries, of which a fifth repeat the k-th distinct one with weight 1 / k."""
    rng = random.Random(seeds.derive("helpdesk stream", seed))
    num_repeats = round(_REPEAT_SHARE * n)
    fresh = _tasks(world, "stream", n - num_repeats, seed)
    rng.shuffle(fresh)
    repeats = set(rng.sample(range(1, n), num_repeats))
    asked: list[Task] = []
    queries = []
    for position in range(n):
        if position in repeats:
            (task,) = rng.choices(asked, [1 / k for k in range(1, len(asked) + 1)])
        else:
            task = fresh.pop()
            asked.append(task)
        queries.append(replace(task, id=f"stream-{position}"))
    return queries


def _verify(world: HelpdeskWorld, task: Task, trajectory: Trajectory) -> Verdict:
    needed = task.reference["calls"]
    right_tools = [call.name for call in trajectory.tool_calls] == [tool for tool, _ in needed]
    if trajectory.status != "answered":
        return Verdict(False, 0.0, right_tools)
    results = {message.content for message in trajectory.results}
    fetched = [render(world.records[tool][key]) in results for tool, key in needed]
    success = (
        fetched[-1]  # A lucky guess is no success.
        and normalise(trajectory.answer) == normalise(task.reference["answer"])
    )
    credit = 1.0 if success else _CREDIT_FOR_RECORDS * sum(fetched) / len(fetched)
    needless = min(len(trajectory.tool_calls) - sum(fetched), _MAX_CALLS_CHARGED)
    return Verdict(success, max(0.0, credit - _COST_OF_NEEDLESS_CALL * needless), right_tools)


def _random_solution(world: HelpdeskWorld, task: Task, seed: int) -> tuple[list[list[str]], str]:
    """Returns the calls and answer of a "format" demonstration.

    A quarter call a wrong tool. The rest make the right first call, sometimes follow its link to a
    second record, and answer with a random field.
    """
    rng = random.Random(seeds.derive("helpdesk format", task.id, seed))
    tool, key = task.reference["calls"][0]
    if rng.random() < _WRONG_TOOL_SHARE:
        return [[rng.choice([other for other in TOOLS if other != tool]), key]], "unknown"
    calls = [[tool, key]]
    if tool in LINKS and rng.random() < _SECOND_CALL_SHARE:
        field, next_tool = LINKS[tool]
        tool, key = next_tool, world.records[tool][key][field]
        calls.append([tool, key])
    return calls, rng.choice(list(world.records[tool][key].values()))


async def _demonstrate(
    world: HelpdeskWorld, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    if kind == "correct":
        calls, answer = task.reference["calls"], task.reference["answer"]
    elif kind == "format":
        calls, answer = _random_solution(world, task, seed)
    else:
        raise InputError(f"Demonstrations are 'format' or 'correct', not {kind!r}.")
    async with world.environment.open(task.blind()) as session:
        parameter = {tool.name: tool.parameters["required"][0] for tool in session.tools}
        messages = [Message("system", session.instructions), Message("user", task.prompt)]
        for index, (tool, key) in enumerate(calls):
            call = ToolCall(f"call_{index}", tool, json.dumps({parameter[tool]: key}))
            messages += [Message("assistant", tool_calls=(call,)), await session.call(call)]
        messages.append(Message("assistant", answer))
        return Trajectory((Conversation(tuple(messages), session.tools),), answer)
