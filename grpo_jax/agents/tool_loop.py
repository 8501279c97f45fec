"""The plain agent: call tools until there is an answer."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Status,
    Task,
    Tool,
    Trajectory,
)

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")


def opening(task: Task, session: Session) -> list[Message]:
    """Returns an episode's first messages: the instructions, if any, and the task."""
    system = [Message("system", session.instructions)] if session.instructions else []
    return [*system, Message("user", task.prompt)]


async def run_calls(session: Session, reply: Message) -> list[Message]:
    """Runs a reply's tool calls concurrently, and returns their results in order."""
    return await asyncio.gather(*map(session.call, reply.tool_calls))


async def drop_until_it_fits(
    items: Sequence[_Item], attempt: Callable[[Sequence[_Item]], Awaitable[_Outcome]]
) -> _Outcome:
    """Returns `attempt(items)`, and drops the last item each time that the context overflows.

    `items` are what a memory recalled, best first. With none left, `ContextOverflow` is raised.
    """
    for count in range(len(items), 0, -1):
        with contextlib.suppress(ContextOverflow):
            return await attempt(items[:count])
    return await attempt(items[:0])


@dataclass(frozen=True)
class ToolLoop:
    """An agent that runs the model's tool calls until it writes a message with none: the answer."""

    model: LanguageModel
    max_turns: int = 10

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode."""
        messages, respond = opening(task, session), functools.partial(run_calls, session)
        status = await self.converse(task, messages, session.tools, options, respond)
        answer = messages[-1].content if status == "answered" else ""
        return Trajectory((Conversation(tuple(messages), session.tools),), answer, status)

    async def converse(
        self,
        task: Task,
        messages: list[Message],
        tools: Sequence[Tool],
        options: Options,
        respond: Callable[[Message], Awaitable[list[Message]]],
    ) -> Status:
        """Adds turns to `messages` until one gets no response. Raises if the opening overflows."""
        options = replace(options, context=task.context)
        for turn in range(self.max_turns):
            try:
                reply = await self.model.complete(tuple(messages), tools, options)
            except ContextOverflow as overflow:
                if turn == 0:
                    raise ContextOverflow(f"Task {task.id}: {overflow}") from None
                return "out_of_context"
            messages.append(reply)
            if reply.truncated:
                return "truncated"
            if not (response := await respond(reply)):
                return "answered"
            messages += response
        return "out_of_turns"
