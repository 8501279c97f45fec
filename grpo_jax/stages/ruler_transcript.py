"""What a judge is shown of a trajectory: no rewards, no ids, no private reasoning."""

import bisect
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from grpo_jax.models.call_syntax import Call
from grpo_jax.models.compact_syntax import CompactSyntax
from grpo_jax.types import ContextOverflow, Task, Trajectory

_SHORTEST_CUT = 60  # Less than this of each text leaves nothing to judge.


class Step(NamedTuple):
    kind: Literal["system", "user", "agent", "call", "result", "error", "answer", "unfinished"]
    text: str


Transcript = tuple[Step, ...]


def transcribe(task: Task, trajectory: Trajectory) -> Transcript:
    """Leaves out the task's prompt, and always ends in an "answer" or "unfinished" step."""
    steps: list[Step] = []
    for conversation in trajectory.conversations:
        for message in conversation.messages:
            if message.role == "tool":
                steps.append(Step("error" if message.is_error else "result", message.content))
            elif message.role == "assistant":
                steps += [Step("agent", message.content)] if message.content else []
                for call in message.tool_calls:
                    calls = [Call(call.name, call.arguments)]
                    steps.append(Step("call", CompactSyntax().write("", calls, conversation.tools)))
            elif message.content != task.prompt:
                steps.append(Step(message.role, message.content))
    if trajectory.status != "answered":
        return (*steps, Step("unfinished", trajectory.status.replace("_", " ")))
    if steps[-1:] == [Step("agent", trajectory.answer)]:
        steps.pop()
    return (*steps, Step("answer", trajectory.answer))


def fit(
    render: Callable[[Sequence[Transcript]], str], transcripts: Sequence[Transcript], limit: int
) -> tuple[str, bool]:
    """Renders within `limit` characters, cutting the middle of the longest texts if it must.

    Returns the text, and whether anything was cut.
    """
    if len(whole := render(transcripts)) <= limit:
        return whole, False

    def cut_to(length: int) -> str:
        return render([tuple(_cut(step, length) for step in steps) for steps in transcripts])

    lengths = range(_SHORTEST_CUT, limit)
    fitting = bisect.bisect_right(lengths, limit, key=lambda length: len(cut_to(length)))
    if not fitting:
        raise ContextOverflow(f"Even shortened, the text to judge exceeds {limit} characters.")
    return cut_to(lengths[fitting - 1]), True


def _cut(step: Step, length: int) -> Step:
    if len(step.text) <= length:
        return step
    gap = " [cut] "
    half = (length - len(gap)) // 2
    return Step(step.kind, step.text[:half] + gap + step.text[-half:])
