"""Demonstrations as the examples that teach a frozen planner and executor their formats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_jax.agents.planner_prompts import Case, Subtask
from grpo_jax.models.call_syntax import json_object
from grpo_jax.types import Message, ToolCall, Trajectory


@dataclass(frozen=True)
class Examples:
    planner: tuple[Case, ...] = ()
    executor: tuple[Message, ...] = ()


def most_varied(shown: Sequence[Trajectory], count: int) -> list[int]:
    """Indices of `count` demonstrations: one for each sequence of tools, the shortest first.

    Among those with one sequence, the fewer guessed arguments the better. Next, the further into
    the last result the answer stands: a small model otherwise learns to copy a result's start.
    """
    order = sorted(range(len(shown)), key=lambda i: (_guesses(shown[i]), -_answer_place(shown[i])))
    routes = [tuple(call.name for call, _ in _calls(shown[index])) for index in order]

    def rank(place: int) -> tuple[int, bool, int]:
        return routes[:place].count(routes[place]), not routes[place], len(routes[place])

    return [order[place] for place in sorted(range(len(order)), key=rank)[:count]]


def as_examples(solved: Sequence[tuple[str, Trajectory]], with_reports: bool) -> Examples:
    """From (question, demonstration). Each call becomes a cycle with one subtask."""
    cases, work = [], list[Message]()
    for question, episode in solved:
        plans = []
        for call, result in _calls(episode):
            subtask, id = Subtask(_in_words(call), result.content), f"example_{len(work)}"
            plans.append((subtask,))
            work.append(Message("user", subtask.text))
            work.append(Message("assistant", tool_calls=(replace(call, id=id),)))
            work.append(replace(result, tool_call_id=id))
            work += [Message("assistant", result.content)] if with_reports else []
        cases.append(Case(question, tuple(plans), episode.answer, succeeded=True))
    return Examples(tuple(cases), tuple(work))


def _calls(episode: Trajectory) -> list[tuple[ToolCall, Message]]:
    messages = episode.conversations[0].messages
    calls = (call for message in messages for call in message.tool_calls)
    return list(zip(calls, (m for m in messages if m.role == "tool"), strict=False))


def _guesses(episode: Trajectory) -> int:
    """How many of its calls' arguments stand in no earlier message."""
    seen, count = "", 0
    for message in episode.conversations[0].messages:
        for call in message.tool_calls:
            values = (json_object(call.arguments) or {}).values()
            count += sum(str(value).casefold() not in seen for value in values)
        seen += f"\n{message.content.casefold()}"
    return count


def _answer_place(episode: Trajectory) -> int:
    calls = _calls(episode)
    return calls[-1][1].content.find(episode.answer) if calls else -1


def _in_words(call: ToolCall) -> str:
    arguments = json_object(call.arguments) or {}
    labelled = (f"{name}: {value}" for name, value in arguments.items())
    values = ", ".join(map(str, arguments.values()) if len(arguments) == 1 else labelled)
    return " ".join(f"{call.name} {values}".split())
