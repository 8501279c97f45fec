"""The plain agent: call tools until there is an answer."""

import asyncio
import contextlib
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
    """Returns an episode's first messages: the instructions, if any, and the task.

    A task's own system message follows the instructions in one message, since many chat templates
    take only one.
    """
    said, instructions = list(task.messages or [Message("user", task.prompt)]), session.instructions
    if instructions and said[0].role == "system":
        own = said.pop(0).content
        instructions = own if instructions in own else f"{instructions}\n\n{own}"
    # A conversation may begin with the assistant's greeting, but a chat template may not.
    has_system = instructions or said[0].role == "assistant"
    return [Message("system", instructions), *said] if has_system else said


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
    """An agent that runs the model's tool calls until it writes a message with none: the answer.

    Attributes:
      max_turns: the most messages that the model writes in an episode.
      user: replies to each answer, or returns None to end the episode.
    """

    model: LanguageModel
    max_turns: int = 10
    user: Callable[[Sequence[Message]], Awaitable[str | None]] | None = None

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode."""
        messages = opening(task, session)

        async def respond(reply: Message) -> list[Message]:
            if reply.tool_calls or self.user is None:
                return await run_calls(session, reply)
            said = await self.user(tuple(messages))
            return [] if said is None else [Message("user", said)]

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
