"""Scores an episode by the user's reward functions, or else by the reference."""

import contextlib
import inspect
import json
import numbers
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpo_jax.tasks.own_environment import LOST_STATE, row_of
from grpo_jax.tasks.own_module import name_of
from grpo_jax.types import InputError, Task, Trajectory, Verdict

_NUMBER = r"(?<!\w)-?(?:\d+(?:[.,]\d+)*|(?<!\.)\.\d+)(?!\w)"
# Those of C++, C#, A-, x < 5 and 2*3, but not Markdown's.
_SIGN = r"[+<>=^]|(?<=\w)[#-](?!\w)|(?<=\d)\*(?=\d)|(?<=\d )\*(?= \d)"
_WORD = re.compile(rf"{_NUMBER}|\w+|{_SIGN}")


def verify(rewards: Sequence[Callable[..., Any]], task: Task, trajectory: Trajectory) -> Verdict:
    """The reward is their mean, and success is a 1 from each."""
    if (state := trajectory.notes.get("state", "null")) == LOST_STATE:
        return Verdict(False, 0.0, False)
    known = {"prompt": task.prompt, "answer": trajectory.answer, "reference": task.reference}
    known |= {"row": row_of(task), "calls": _calls(trajectory), "state": json.loads(state)}
    scores = [_score(reward, known, task) for reward in rewards]
    return Verdict(min(scores) == 1, statistics.fmean(scores), made_no_error(trajectory))


def made_no_error(trajectory: Trajectory) -> bool:
    return not any(message.is_error for message in trajectory.messages)


def matches_reference(answer: str, reference: Any) -> float:
    """1 for the same words in the same order, or else half their F1. Any of a list will do."""
    if isinstance(reference, list):
        return max(matches_reference(answer, one) for one in reference)
    given, wanted = _words(answer), _words(str(reference))
    shared = (Counter(given) & Counter(wanted)).total()
    return 1.0 if given == wanted else shared / (len(given) + len(wanted))


def _words(text: str) -> list[str]:
    """3.0 is 3, and 0.5 is .5."""
    words = _WORD.findall(text.casefold()) or [text.strip()]
    return [re.sub(r"(?<=\d)\.0$|(?<!\w)0(?=\.\d*[1-9])", "", word) for word in words]


def _calls(trajectory: Trajectory) -> list[dict[str, Any]]:
    calls = []
    for call, result in zip(trajectory.tool_calls, trajectory.results, strict=False):
        arguments = {}
        with contextlib.suppress(ValueError, TypeError):
            arguments = dict(json.loads(call.arguments))
        made = {"name": call.name, "arguments": arguments}
        calls.append(made | {"result": result.content, "is_error": result.is_error})
    return calls


def _score(reward: Callable[..., Any], known: dict[str, Any], task: Task) -> float:
    where = f"Your reward {name_of(reward)}, for task {task.id},"
    try:
        score = reward(**{name: known[name] for name in inspect.signature(reward).parameters})
    except Exception as error:
        raise InputError(f"{where} raised {error!r}.") from None
    if not isinstance(score, numbers.Real | np.bool_) or not 0 <= float(score) <= 1:
        raise InputError(f"{where} gave {score!r}, not a number from 0 to 1.")
    return float(score)
