"""What a planner and its executor are told, and how a plan is read.

    user       Who owns ticket 4821?
    assistant  Step: ticket 4821
    user       Result: owner: Tom; status: open
    assistant  Answer: Tom

A good case is shown as an earlier exchange of this form, so that a small model need only go on.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_jax.text import clip
from grpo_jax.types import Message, Session

_PLANNER = (
    "You plan, and a colleague uses the tools. Write one 'Step: ...' a line. "
    "Once the results hold the answer, write 'Answer: ...'."
)
_EXECUTOR = "Do each step with a tool, and report what you find."
_LAST_CALL = "Answer now."
_LABEL = re.compile(r"^[-*#\d. \t]*(step|answer)[ \d*]*:(?:\*\*)?[ \t]*(.*)", re.I | re.M)
_DESCRIPTION_CHARS = 160


@dataclass(frozen=True)
class Subtask:
    text: str
    result: str


Plan = tuple[Subtask, ...]  # Of one cycle.


@dataclass(frozen=True)
class Case:
    """An attempt as the planner saw it."""

    question: str
    plans: tuple[Plan, ...]
    answer: str = ""
    succeeded: bool = False

    @property
    def steps(self) -> list[str]:
        return [subtask.text for plan in self.plans for subtask in plan]


def planner_prompt(
    session: Session, cases: Sequence[Case], question: str, plans: Sequence[Plan], is_last: bool
) -> list[Message]:
    """What most episodes share comes first, since a cached prefix costs nothing."""
    tools = (f"{t.name}: {clip(t.description, _DESCRIPTION_CHARS)}" for t in session.tools)
    messages = [Message("system", _lines(_PLANNER, *tools, session.instructions))]
    for case in cases:
        if case.succeeded:
            messages += _exchange(case.question, case.plans)
            messages.append(Message("assistant", f"Answer: {case.answer}"))
    # A failure is not put in the planner's own mouth, where it would be copied.
    warnings = [_warning(case) for case in cases if not case.succeeded]
    *earlier, last = _exchange(_lines(*warnings, question), plans)
    return [*messages, *earlier, Message("user", _lines(last.content, _LAST_CALL * is_last))]


def executor_opening(session: Session) -> Message:
    return Message("system", _lines(_EXECUTOR, session.instructions))


def read_reply(reply: Message) -> list[str] | str:
    """The subtasks, or else the answer. An answer after a step is a guess, and is passed over."""
    text = reply.content.rpartition("\n")[0] if reply.truncated else reply.content
    steps: list[str] = []
    for label in _LABEL.finditer(text):
        if label[1].lower() == "answer":
            return steps or text[label.start(2) :].strip()
        steps += filter(None, [label[2].strip()])
    return steps or text.strip()


def _exchange(question: str, plans: Sequence[Plan]) -> list[Message]:
    messages = [Message("user", question)]
    for plan in plans:
        # Further lines are indented, so that one result cannot pose as two.
        results = (f"Result: {textwrap.indent(subtask.result, ' ').strip()}" for subtask in plan)
        messages.append(Message("assistant", _lines(*(f"Step: {s.text}" for s in plan))))
        messages.append(Message("user", _lines(*results)))
    return messages


def _warning(case: Case) -> str:
    attempt = " -> ".join([case.question, *case.steps, case.answer or "no answer"])
    return f"(This failed: {' '.join(attempt.split())})"


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
