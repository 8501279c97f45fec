"""Scores an episode by the user's reward functions, or else by the reference."""

import contextlib
import functools
import inspect
import itertools
import json
import numbers
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grpo_jax.tasks.own_environment import LOST_STATE, row_of
from grpo_jax.tasks.reference_match import matches_reference
from grpo_jax.types import InputError, Task, Trajectory, Verdict

Reward = Callable[..., Any]

# The names that metrics, summaries and reports already use beside a user's rewards.
_OUR_NAMES = """success reward verifier ruler length bonus mixed gain reward_gain chain_success
    right_tools tool_accuracy used_tools had_tool_error turns tokens tied_groups
    n tasks values positions clusters unjudged refused"""


def verify(rewards: Mapping[str, Reward], task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an episode by the mean of the rewards, and measures each under its name.

    Success is a finished episode with a 1 from each. An unfinished one is shown only to the rewards
    that ask for its `status`, and gets 0 from the others.
    """
    is_finished, scores = trajectory.status == "answered", dict.fromkeys(rewards, 0.0)
    if (state := trajectory.notes.get("state", "null")) != LOST_STATE:
        known = {"prompt": task.prompt, "answer": trajectory.answer, "reference": task.reference}
        known |= {"row": row_of(task), "calls": _calls(trajectory), "state": json.loads(state)}
        known["status"] = trajectory.status
        for name, reward in rewards.items():
            if is_finished or asks_for(reward, "status"):
                scores[name] = _score(name, reward, known, task)
    success = is_finished and min(scores.values()) == 1
    return Verdict(success, statistics.fmean(scores.values()), None, scores)


def verify_by_reference(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores an episode by how well its answer matches the reference."""
    return replace(verify({"reference": matches_reference}, task, trajectory), measures={})


def asks_for(reward: Reward, parameter: str) -> bool:
    return parameter in inspect.signature(reward).parameters


def by_name(rewards: Sequence[Reward]) -> dict[str, Reward]:
    """Gives each reward a distinct name to be reported under.

    A lambda is `reward_N`, by its place in the list. A name that is already one of ours gets the
    prefix `own_`, and a repeated one `_2`, `_3` and so on.
    """
    ours = {name + ending for name in _OUR_NAMES.split() for ending in ("", "_interval")}
    named, taken = dict[str, Reward](), set[str]()
    for place, reward in enumerate(rewards, 1):
        stem = _own_name(reward) or f"reward_{place}"
        stem = f"own_{stem}" if stem in ours else stem
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in options if taken.isdisjoint([name, f"{name}_interval"]))
        named[name] = reward
        taken |= {name, f"{name}_interval"}
    return named


def _own_name(reward: Reward) -> str:
    if isinstance(reward, functools.partial) and not hasattr(reward, "__name__"):
        return _own_name(reward.func)
    name = str(getattr(reward, "__name__", type(reward).__name__))
    return "" if name == "<lambda>" else name


def _calls(trajectory: Trajectory) -> list[dict[str, Any]]:
    calls = []
    for call, result in zip(trajectory.tool_calls, trajectory.results, strict=False):
        arguments = {}
        with contextlib.suppress(ValueError, TypeError):
            arguments = dict(json.loads(call.arguments))
        made = {"name": call.name, "arguments": arguments}
        calls.append(made | {"result": result.content, "is_error": result.is_error})
    return calls


def _score(name: str, reward: Reward, known: dict[str, Any], task: Task) -> float:
    where = f"Your reward {name}, for task {task.id},"
    try:
        score = reward(**{key: known[key] for key in inspect.signature(reward).parameters})
    except Exception as error:
        raise InputError(f"{where} raised {error!r}.") from None
    if not isinstance(score, numbers.Real | np.bool_) or not 0 <= float(score) <= 1:
        raise InputError(f"{where} gave {score!r}, not a number from 0 to 1.")
    return float(score)
