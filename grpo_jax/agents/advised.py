"""AGILE's agent: it reads its memory, and then answers, searches, or asks and reflects."""

import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from grpo_jax.agents.experts import ABOUT, Expert
from grpo_jax.agents.notebook import Notebook
from grpo_jax.agents.tool_loop import ToolLoop, opening, run_calls
from grpo_jax.text import clip
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    LanguageModel,
    Memory,
    Message,
    Options,
    Session,
    Task,
    Tool,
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
        notes = self.notebook.read(memory, task) if self.notebook and memory is not None else []
        return await self._attempt(task, session, memory, options, notes)

    async def _attempt(
        self,
        task: Task,
        session: Session,
        memory: Memory | None,
        options: Options,
        notes: Sequence[str],
    ) -> Trajectory:
        tools = (*session.tools, ASK) if self.may_ask else session.tools
        prompt = "\n".join(filter(None, [task.context.get(ABOUT), *notes, task.prompt]))
        messages = opening(replace(task, prompt=prompt), session)

        async def respond(reply: Message) -> list[Message]:
            asks = self.may_ask and any(call.name == ASK.name for call in reply.tool_calls)
            return [] if asks else await run_calls(session, reply)

        if task.id not in self.forced:
            loop = ToolLoop(self.model, self.max_turns)
            try:
                status = await loop.converse(task, messages, tools, options, respond)
            except ContextOverflow:
                if not notes:
                    raise
                return await self._attempt(task, session, memory, options, notes[:-1])
            if status != "answered" or not messages[-1].tool_calls:
                answer = messages[-1].content if status == "answered" else ""
                return Trajectory((Conversation(tuple(messages), tools),), answer, status)
        return await self._take_advice(task, messages, tools, memory, options)

    async def _take_advice(
        self,
        task: Task,
        messages: list[Message],
        tools: tuple[Tool, ...],
        memory: Memory | None,
        options: Options,
    ) -> Trajectory:
        advice = await self.expert(task)
        said, lesson = clip(advice.answer, self.advice_chars), ""
        reflects = self.reflects and self.notebook and advice.answer
        if reflects and advice.explanation:
            said += f". {clip(advice.explanation, self.advice_chars)}"
        shown = f"{said}\n{REFLECT}" if reflects else said
        if not (calls := messages[-1].tool_calls):  # The advice was forced.
            messages[-1] = Message("user", f"{messages[-1].content}\nExpert: {shown}")
        for call in calls:  # Endpoints want a result for every call.
            result = shown if call.name == ASK.name else "Not run."
            messages.append(Message("tool", result, tool_call_id=call.id))
        if reflects:
            options = replace(options, context=task.context)
            with contextlib.suppress(ContextOverflow):  # The answer is worth keeping alone.
                messages.append(await self.model.complete(tuple(messages), tools, options))
                lesson = messages[-1].content
        if self.notebook and memory is not None:
            self.notebook.write(memory, task, advice.answer, lesson)
        conversation = Conversation(tuple(messages), tools)
        return Trajectory((conversation,), advice.answer, notes={_ADVICE: said})
