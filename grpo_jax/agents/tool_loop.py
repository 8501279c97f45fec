"""The plain agent: call tools until there is an answer."""

import asyncio
from dataclasses import dataclass, replace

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
    Trajectory,
)


def opening(task: Task, session: Session) -> list[Message]:
    system = [Message("system", session.instructions)] if session.instructions else []
    return [*system, Message("user", task.prompt)]


@dataclass(frozen=True)
class ToolLoop:
    """A message without tool calls is the answer. Calls in one message run concurrently."""

    model: LanguageModel
    max_turns: int = 10

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        options = replace(options, context=task.context)
        messages = opening(task, session)

        def end(status: Status, answer: str = "") -> Trajectory:
            return Trajectory((Conversation(tuple(messages), session.tools),), answer, status)

        for turn in range(self.max_turns):
            try:
                reply = await self.model.complete(tuple(messages), session.tools, options)
            except ContextOverflow as overflow:
                if turn == 0:
                    raise ContextOverflow(f"Task {task.id}: {overflow}") from None
                return end("out_of_context")
            messages.append(reply)
            if reply.truncated:
                return end("truncated")
            if not reply.tool_calls:
                return end("answered", reply.content)
            messages += await asyncio.gather(*map(session.call, reply.tool_calls))
        return end("out_of_turns")
