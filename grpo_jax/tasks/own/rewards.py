"""Checks a task file's reward functions, and scores episodes with them.

A reward scores one episode, or is written for TRL and scores a list of them. It may be async, and
may give any finite number, or None for "not scored". Plain functions are called in the run's own
thread, since they may use signals or a connection that was made on import. Async ones run side by
side, on the event loop of the user's tools.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import logging
import math
import numbers
import statistics
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from grpo_jax.clients.openai_wire import write_message
from grpo_jax.tasks.own import trl
from grpo_jax.tasks.own.scoring import LOST_STATE
from grpo_jax.tasks.own.users import row_of
from grpo_jax.types import InputError, Task, Trajectory, Verdict

Function = Callable[..., Any]

_PARAMETERS = ("prompt", "answer", "reference", "row", "calls", "messages", "state", "status")
# The names that metrics, summaries and reports already use beside a user's rewards.
_OUR_NAMES = """success reward verifier ruler length bonus mixed gain reward_gain chain_success
    right_tools tool_accuracy used_tools had_tool_error turns tokens tied_groups
    n tasks values positions clusters unjudged unscored refused labels demonstrations
    by_family by_calls by_calls_made cut_results"""
_SUCCESS = "success"  # The name of a SUCCESS function that is not one of the rewards.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reward:
    """Holds one of the user's reward functions, with what its signature says.

    Attributes:
      parameters: whether each of its named parameters must be given.
      takes_all: it has `**kwargs`.
      is_batched: it was written for TRL.
    """

    name: str
    function: Function
    parameters: Mapping[str, bool]
    takes_all: bool
    is_batched: bool
    weight: float = 1.0

    def scores(self, attempt: Trajectory) -> bool:
        """Returns whether it is called on this attempt. Any other attempt gets 0 from it."""
        if attempt.notes.get("state") == LOST_STATE:
            return False
        if attempt.status == "answered" or "status" in self.parameters:
            return True
        return self.is_batched and attempt.status != "failed"  # TRL scores what was cut off, too.


@dataclass(frozen=True)
class Scoring:
    """Holds a task file's rewards, and how they make one reward and one success.

    Attributes:
      is_sum: the reward is the weighted sum of the scores, and not their mean.
      success: the least reward of a success, or the function that must give one at least 1. With
        None, each reward that has a positive weight must.
    """

    rewards: Sequence[Reward] = ()
    is_sum: bool = False
    success: float | Reward | None = None


def read_scoring(source: str, names: Mapping[str, Any]) -> Scoring:
    """Checks `REWARDS`, `REWARD_WEIGHTS` and `SUCCESS` among the `names` of the task file."""
    functions = names.get("REWARDS", names.get("reward_funcs", ()))
    functions = [functions] if callable(functions) else list(functions)
    rewards = [_reward(source, *named) for named in by_name(functions).items()]
    if not rewards:
        if "REWARD_WEIGHTS" in names:
            raise InputError(f"{source}: REWARD_WEIGHTS needs REWARDS.")
        return Scoring()
    is_trl = any(reward.is_batched for reward in rewards)
    weights = names.get("REWARD_WEIGHTS", names.get("reward_weights") if is_trl else None)
    if weights is not None:
        values = list(map(_number, weights)) if isinstance(weights, list | tuple) else []
        if len(values) != len(rewards) or not all(map(math.isfinite, values)) or not any(values):
            raise InputError(
                f"{source}: REWARD_WEIGHTS is {weights!r}. Give a list with a finite number for "
                f"each of the {len(rewards)} rewards, not all of them 0."
            )
        rewards = [replace(r, weight=w) for r, w in zip(rewards, values, strict=True)]
    success = names.get("SUCCESS")
    if callable(success):
        listed = (reward for reward in rewards if reward.function is success)
        success = next(listed, None) or _reward(source, _SUCCESS, success)
    elif isinstance(success, bool) or not math.isfinite(_number(success)):
        if success is not None:
            _log.warning("%s: SUCCESS is not read: it is neither a number nor a function.", source)
        success = None
    return Scoring(rewards, is_trl or weights is not None, success)


def _reward(source: str, name: str, function: Function) -> Reward:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"{source}: the reward {function!r} is not a Python function.") from None
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    parameters = {p.name: p.default is p.empty for p in named}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in listed)
    is_batched = any(mark in parameters for mark in trl.MARKS) or (takes_all and not named)
    if not is_batched and any(parameters[p] for p in parameters.keys() - set(_PARAMETERS)):
        raise InputError(
            f"{source}: the reward {name} must be a function of any of {', '.join(_PARAMETERS)}, "
            "or take `completions` as in TRL."
        )
    return Reward(name, function, parameters, takes_all, is_batched)


def by_name(rewards: Sequence[Function]) -> dict[str, Function]:
    """Gives each reward a distinct name to be reported under.

    A lambda is `reward_N`, by its place in the list. A name that is already one of ours gets the
    prefix `own_`, and a repeated one `_2`, `_3` and so on.
    """
    ours = {name + ending for name in _OUR_NAMES.split() for ending in ("", "_interval")}
    named, taken = dict[str, Function](), set[str]()
    for place, reward in enumerate(rewards, 1):
        stem = _own_name(reward) or f"reward_{place}"
        stem = f"own_{stem}" if stem in ours else stem
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in options if taken.isdisjoint([name, f"{name}_interval"]))
        named[name] = reward
        taken |= {name, f"{name}_interval"}
    return named


def _own_name(reward: Function) -> str:
    if isinstance(reward, functools.partial) and not hasattr(reward, "__name__"):
        return _own_name(reward.func)
    name = str(getattr(reward, "__name__", type(reward).__name__))
    return "" if name == "<lambda>" else name


@dataclass
class _Call:
    """Holds one call of a reward: the places of its attempts, its result and what it logged."""

    reward: Reward
    places: Sequence[int]
    result: Any = None
    logged: dict[str, float] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(number := _number(value)):
            self.logged[f"{self.reward.name}/{name}"] = number


class OwnVerifier:
    """Scores episodes with the user's rewards, and measures each of those under its name.

    Args:
      batches: writes the arguments of the rewards that were written for TRL.
      on_loop: awaits a coroutine of the user's.
    """

    def __init__(
        self,
        scoring: Scoring,
        batches: trl.TrlBatches,
        on_loop: Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]],
    ) -> None:
        self._scoring, self._batches, self._on_loop = scoring, batches, on_loop
        self._called = list(scoring.rewards)
        if isinstance(scoring.success, Reward) and scoring.success.name == _SUCCESS:
            self._called.append(scoring.success)
        self._need_thread: set[str] = set()
        self._has_warned = scoring.success is not None
        for reward in (reward for reward in self._called if reward.is_batched):
            for name in (name for name, is_required in reward.parameters.items() if is_required):
                # In a reward for TRL, `answer` and `reference` can only mean columns.
                if not (batches.has(name) or name in ("calls", "messages", "state", "status")):
                    raise InputError(
                        f"The reward {reward.name} takes {name}, which is not a column of the "
                        f"prompts. They have {', '.join(['prompt', *batches.columns])}."
                    )

    def __call__(self, task: Task, trajectory: Trajectory) -> Verdict:
        """Returns the verdict on one episode, and blocks while any async reward runs."""
        calls = self._start(task, [trajectory])
        if any(inspect.isawaitable(call.result) for call in calls):
            _in_thread(lambda: asyncio.run(self._finish(task, calls)))
        return self._verdicts(task, [trajectory], calls)[0]

    async def score(self, task: Task, attempts: Sequence[Trajectory]) -> list[Verdict]:
        """Returns a verdict on each attempt."""
        calls = self._start(task, attempts)
        await self._finish(task, calls)
        return self._verdicts(task, attempts, calls)

    def _start(self, task: Task, attempts: Sequence[Trajectory]) -> list[_Call]:
        """Calls every reward. The result of an async one has yet to be awaited."""
        calls = []
        for reward in self._called:
            places = [i for i, attempt in enumerate(attempts) if reward.scores(attempt)]
            # A stored episode has lost its ids, so it keeps the score that it got from them.
            if "completion_ids" in reward.parameters:
                stored = [i for i in places if reward.name in attempts[i].rewards]
                stored = [i for i in stored if not any(t.tokens for t in attempts[i].turns)]
                calls += [_Call(reward, [i], [attempts[i].rewards[reward.name]]) for i in stored]
                places = [i for i in places if i not in stored]
            for some in [places] if reward.is_batched and places else [[i] for i in places]:
                calls.append(call := _Call(reward, some))
                given = self._arguments(call, task, [attempts[i] for i in some])
                if not reward.takes_all:
                    given = {name: x for name, x in given.items() if name in reward.parameters}
                try:
                    call.result = self._call(reward, given)
                except Exception as error:
                    raise _failure(reward, task, error) from None
        return calls

    def _arguments(self, call: _Call, task: Task, attempts: list[Trajectory]) -> dict[str, Any]:
        named = call.reward.parameters
        if not call.reward.is_batched:
            return _known(task, attempts[0])
        known = [_known(task, attempt) for attempt in attempts]
        ours = named.keys() & {"calls", "messages", "state", "status"}
        lists = {name: [one[name] for one in known] for name in ours}
        return lists | self._batches.arguments(task, attempts, named, call.log_metric)

    def _call(self, reward: Reward, arguments: dict[str, Any]) -> Any:
        """Calls a reward. One that runs an event loop of its own cannot do so in the run's."""
        if reward.name not in self._need_thread:
            try:
                return reward.function(**arguments)
            except RuntimeError as error:
                if not ("loop" in str(error) and "running" in str(error)):
                    raise
                self._need_thread.add(reward.name)
        return _in_thread(lambda: reward.function(**arguments))

    async def _finish(self, task: Task, calls: Sequence[_Call]) -> None:
        async def awaited(call: _Call) -> None:
            call.result = await call.result

        waiting = [call for call in calls if inspect.isawaitable(call.result)]
        running = (self._on_loop(awaited(call)) for call in waiting)
        outcomes = await asyncio.gather(*running, return_exceptions=True)
        for call, outcome in zip(waiting, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise _failure(call.reward, task, outcome) from None

    def _verdicts(
        self, task: Task, attempts: Sequence[Trajectory], calls: Sequence[_Call]
    ) -> list[Verdict]:
        scores = [{reward.name: 0.0 for reward in self._called} for _ in attempts]
        for call in calls:
            for place, score in zip(call.places, _checked(call, task), strict=True):
                if score is None:
                    del scores[place][call.reward.name]
                else:
                    scores[place][call.reward.name] = score
                scores[place] |= call.logged
        return list(map(self._verdict, attempts, scores))

    def _verdict(self, attempt: Trajectory, scores: dict[str, float]) -> Verdict:
        """Combines one attempt's scores, which lack the rewards that gave None."""
        scoring, measures = self._scoring, {k: v for k, v in scores.items() if k != _SUCCESS}
        counted = [reward for reward in scoring.rewards if reward.weight and reward.name in scores]
        if not counted:
            return Verdict(False, None, None, measures)
        terms = [reward.weight * scores[reward.name] for reward in counted]
        total = math.fsum(terms) if scoring.is_sum else statistics.fmean(terms)
        if isinstance(scoring.success, Reward):
            success = scores.get(scoring.success.name, 0) >= 1
        elif scoring.success is not None:
            success = total >= scoring.success or math.isclose(total, scoring.success)
        else:
            deciding = {r.name: scores[r.name] for r in counted if r.weight > 0}
            success = min(deciding.values(), default=0) >= 1
            self._warn_of_scale(deciding)
        is_finished = attempt.status == "answered" and attempt.notes.get("state") != LOST_STATE
        return Verdict(success and is_finished, total, None, measures)

    def _warn_of_scale(self, scores: Mapping[str, float]) -> None:
        for name, score in scores.items():
            if not (0 <= score <= 1 or self._has_warned):
                self._has_warned = True
                _log.warning(
                    "Your reward %s gave %g, and success is at least 1 from each reward. If that "
                    "does not suit its scale, set SUCCESS in the task file.",
                    name,
                    score,
                )


def _in_thread(function: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _failure(reward: Reward, task: Task, error: BaseException) -> InputError:
    """Logs the traceback of a reward's exception, and returns the error that stops the run."""
    where = f"Your reward {reward.name}, for task {task.id},"
    _log.error("%s raised an exception.", where, exc_info=error)
    hint = ""
    if reward.is_batched and not task.messages and isinstance(error, TypeError | IndexError):
        hint = (
            " A prompt that is text has completions that are text. For lists of messages, set "
            "data.columns=messages=COLUMN."
        )
    return InputError(f"{where} raised {error!r}.{hint}")


def _checked(call: _Call, task: Task) -> list[float | None]:
    """Returns a call's score for each of its attempts. In TRL's rewards, NaN is None too."""
    where = f"Your reward {call.reward.name}, for task {task.id},"
    results, is_batched = [call.result], call.reward.is_batched
    if is_batched:
        results = []
        with contextlib.suppress(TypeError):
            results = list(call.result)
        if len(results) != len(call.places):
            raise InputError(
                f"{where} gave {call.result!r} for {len(call.places)} completions. Return a list "
                "with a score for each."
            )
    scores: list[float | None] = []
    for result in results:
        score = _number(result)
        is_missing = result is None or (is_batched and result != result)
        if not (is_missing or math.isfinite(score)):
            raise InputError(f"{where} gave {result!r}, not a finite number or None.")
        scores.append(None if is_missing else score)
    return scores


def _number(value: Any) -> float:
    """Returns a number of Python's or of an array library's as a float, and all else as NaN."""
    with contextlib.suppress(ValueError, TypeError, RuntimeError, OverflowError):
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, numbers.Real | Decimal):
            return float(value)
    return math.nan


def _known(task: Task, attempt: Trajectory) -> dict[str, Any]:
    """Returns all that a reward may ask for about an episode. Tools' results are whole."""
    messages = [replace(m, content=m.whole or m.content) for m in attempt.messages]
    return {
        "prompt": task.prompt,
        "answer": attempt.answer,
        "reference": task.reference,
        "row": row_of(task),
        "calls": _calls(attempt),
        "messages": list(map(write_message, messages)),
        "state": json.loads(attempt.notes.get("state", "null")),
        "status": attempt.status,
    }


def _calls(attempt: Trajectory) -> list[dict[str, Any]]:
    """Returns the policy's calls with their results. One that was never answered has ""."""
    calls: list[dict[str, Any]] = []
    waiting: list[tuple[str, dict[str, Any]]] = []  # Two calls may have one id.
    for message in (message for message in attempt.messages if not message.given):
        for call in message.tool_calls:
            arguments = {}
            with contextlib.suppress(ValueError, TypeError):
                arguments = dict(json.loads(call.arguments))
            calls.append(
                {"name": call.name, "arguments": arguments, "result": "", "is_error": False}
            )
            waiting.append((call.id, calls[-1]))
        ids = [id for id, _ in waiting]
        if message.role == "tool" and message.tool_call_id in ids:
            _, answered = waiting.pop(ids.index(message.tool_call_id))
            answered.update(result=message.whole or message.content, is_error=message.is_error)
    return calls
