"""AGILE's agent: it reads its memory, and then answers, searches, or asks and reflects."""

import asyncio
import contextlib
from collections.abc import Container
from dataclasses import dataclass, replace

from grpo_jax.agents.experts import ABOUT, Expert
from grpo_jax.agents.notebook import Notebook
from grpo_jax.agents.tool_loop import opening
from grpo_jax.tools.email import clip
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
    ToolCall,
    Trajectory,
)

ASK = Tool("ask", "Ask an expert, at a cost.", {"type": "object", "properties": {}})
REFLECT = "Lesson?"
_ADVICE = "advice"  # The note that an advised episode carries.


def was_advised(episode: Trajectory) -> bool:
    return _ADVICE in episode.notes


@dataclass(frozen=True)
class Advised:
    """The expert's answer is the episode's. The lesson after it takes a turn beyond `max_turns`."""

    model: LanguageModel
    max_turns: int
    expert: Expert
    notebook: Notebook | None  # None for no memory, and so for no reflection.
    reflects: bool = True
    may_ask: bool = True
    forced: Container[str] = ()  # Ids of tasks that go straight to the expert.
    advice_chars: int = 400

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        options = replace(options, context=task.context)
        tools = (*session.tools, ASK) if self.may_ask else session.tools
        notes = self.notebook.read(memory, task) if self.notebook and memory is not None else []
        prompt = "\n".join(filter(None, [task.context.get(ABOUT), *notes, task.prompt]))
        messages = opening(replace(task, prompt=prompt), session)

        def end(status: Status, answer: str = "", **notes: str) -> Trajectory:
            return Trajectory((Conversation(tuple(messages), tools),), answer, status, notes=notes)

        async def take_advice(calls: tuple[ToolCall, ...]) -> Trajectory:
            advice = await self.expert(task)
            said, lesson = clip(advice.answer, self.advice_chars), ""
            reflects = self.reflects and self.notebook and advice.answer
            if reflects and advice.explanation:
                said += f". {clip(advice.explanation, self.advice_chars)}"
            shown = f"{said}\n{REFLECT}" if reflects else said
            if not calls:
                messages[-1] = Message("user", f"{prompt}\nExpert: {shown}")
            for call in calls:  # Endpoints want a result for every call.
                result = shown if call.name == ASK.name else "Not run."
                messages.append(Message("tool", result, tool_call_id=call.id))
            if reflects:
                with contextlib.suppress(ContextOverflow):  # The answer is worth keeping alone.
                    messages.append(await self.model.complete(tuple(messages), tools, options))
                    lesson = messages[-1].content
            if self.notebook and memory is not None:
                self.notebook.write(memory, task, advice.answer, lesson)
            return end("answered", advice.answer, **{_ADVICE: said})

        if task.id in self.forced:
            return await take_advice(())
        for turn in range(self.max_turns):
            try:
                reply = await self.model.complete(tuple(messages), tools, options)
            except ContextOverflow as overflow:
                if turn == 0 and not notes:
                    raise ContextOverflow(f"Task {task.id}: {overflow}") from None
                return end("out_of_context")
            messages.append(reply)
            if reply.truncated:
                return end("truncated")
            if not reply.tool_calls:
                return end("answered", reply.content)
            if self.may_ask and any(call.name == ASK.name for call in reply.tool_calls):
                return await take_advice(reply.tool_calls)
            messages += await asyncio.gather(*map(session.call, reply.tool_calls))
        return end("out_of_turns")
