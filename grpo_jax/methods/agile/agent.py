"""AGILE's agent, the experts that it can ask, and the notes that it keeps in memory."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TextIO

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.agents.tool_loop import ToolLoop, drop_until_it_fits, opening, run_calls
from grpo_jax.tasks.short_answers import ABOUT, ASK, SEARCH, TOPIC
from grpo_jax.text import clip, printable, replace_surrogates
from grpo_jax.types import (
    ContextOverflow,
    Conversation,
    Entry,
    InputError,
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

_INSTRUCTIONS = "Write the short answer alone on the first line, and the reason on the second."
_ANSWER, _LESSON = "advice", "lesson"
_FORMAT_VERSION = 1
REFLECT = "Lesson?"
_ADVICE = "advice"  # The note that an advised episode carries.


@dataclass(frozen=True)
class Advice:
    """An expert's answer to one question."""

    answer: str  # Empty if the expert does not know.
    explanation: str = ""


Expert = Callable[[Task], Awaitable[Advice]]


@dataclass(frozen=True)
class GoldExpert:
    """An expert that looks the answer up by the task's id, since the agent sees no reference."""

    advice: Mapping[str, Advice]

    async def __call__(self, task: Task) -> Advice:
        """Returns the task's gold answer."""
        return self.advice.get(task.id, Advice(""))


@dataclass(frozen=True)
class ModelExpert:
    """An expert that is another language model."""

    model: LanguageModel
    max_tokens: int

    async def __call__(self, task: Task) -> Advice:
        """Returns the model's greedy answer and reason."""
        messages = [Message("system", _INSTRUCTIONS), Message("user", _question(task))]
        reply = await self.model.complete(messages, (), Options(self.max_tokens, temperature=0.0))
        answer, _, explanation = reply.content.strip().partition("\n")
        return Advice(answer.strip(), explanation.strip())


class PersonExpert:
    """An expert who is a person at the terminal, and is shown one question at a time."""

    def __init__(self, keyboard: TextIO | None = None, screen: TextIO | None = None) -> None:
        self._keyboard, self._screen = keyboard, screen
        self._turn = asyncio.Lock()

    async def __call__(self, task: Task) -> Advice:
        """Asks the person, and returns what they type."""
        shown = "\n".join(map(printable, _question(task).split("\n")))
        async with self._turn:
            answer = await self._ask(f"\n{shown}\nYour short answer (Enter if you do not know):")
            return Advice(answer, await self._ask("Why? (Enter to skip):") if answer else "")

    async def _ask(self, prompt: str) -> str:
        print(prompt, file=self._screen or sys.stderr, flush=True)
        line = await asyncio.to_thread((self._keyboard or sys.stdin).readline)
        if not line:
            raise InputError("The input ended before the expert had answered.")
        return replace_surrogates(line).strip()


def _question(task: Task) -> str:
    return "\n".join(filter(None, [task.context.get(ABOUT), task.prompt]))


@dataclass(frozen=True)
class Notebook:
    """What the agent keeps in memory: the expert's answers, and its own lessons from them.

    An answer is recalled only in its own context, such as one product, and a lesson in a whole
    topic.
    """

    min_similarity: float

    def read(self, memory: Memory, task: Task) -> list[str]:
        """Returns the lesson and the answer from the nearest questions, if they are near enough."""
        lesson, answer = (self._nearest(memory, task, kind) for kind in (_LESSON, _ANSWER))
        lines = [f"Note: {lesson.payload['text']}"] if lesson else []
        lines += [f"Earlier: {answer.query} -> {answer.payload['text']}"] if answer else []
        return [" ".join(line.split()) for line in lines]

    def recall(self, memory: Memory, task: Task) -> str:
        """Returns the earlier answer that `read` shows, or "" if it shows none."""
        answer = self._nearest(memory, task, _ANSWER)
        return answer.payload["text"] if answer else ""

    def write(self, memory: Memory, task: Task, answer: str, lesson: str) -> None:
        """Stores the answer to a task and the lesson from it, unless they are empty."""
        for kind, text in ((_ANSWER, answer), (_LESSON, lesson)):
            if text:
                payload = {"format_version": _FORMAT_VERSION, "text": text}
                memory.add(Entry(_partition(task, kind), kind, task.prompt, payload, 1.0))

    def _nearest(self, memory: Memory, task: Task, kind: str) -> Entry | None:
        hits = memory.search(_partition(task, kind), kind, task.prompt, 1)
        return next((hit.entry for hit in hits if hit.similarity >= self.min_similarity), None)


def _partition(task: Task, kind: str) -> str:
    topic = f"agile/{task.context.get(TOPIC, '')}"
    context = seeds.derive(json.dumps(dict(task.context), sort_keys=True))
    return f"{topic}/{context:016x}" if kind == _ANSWER else topic


def was_advised(episode: Trajectory) -> bool:
    """Says whether the expert was asked in an episode."""
    return _ADVICE in episode.notes


@dataclass(frozen=True)
class Advised:
    """An agent that reads its memory, and then answers, searches, or asks and reflects.

    After advice, the expert's answer is the episode's. If the expert explains it, the agent writes
    a lesson, in one turn beyond `max_turns`. A lesson that is cut off is not kept. Nor is advice
    that follows a search, since requests that read alike seldom have the same result.
    """

    model: LanguageModel
    max_turns: int
    expert: Expert
    settings: ConfigDict  # `config.agile`.
    forced: Container[str] = ()  # Ids of tasks that go straight to the expert.

    @property
    def notebook(self) -> Notebook | None:
        """Returns its notebook, or None if it has no memory, and so does not reflect."""
        return Notebook(self.settings.min_similarity) if self.settings.memory else None

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        """Runs one episode."""
        notes = self.notebook.read(memory, task) if self.notebook and memory is not None else []
        may_ask = self.settings.advice == "learned"
        tools = (*session.tools, ASK) if may_ask else session.tools

        async def respond(reply: Message) -> list[Message]:
            asks = may_ask and any(call.name == ASK.name for call in reply.tool_calls)
            return [] if asks else await run_calls(session, reply)

        def opening_with(notes: Sequence[str]) -> list[Message]:
            prompt = "\n".join(filter(None, [task.context.get(ABOUT), *notes, task.prompt]))
            return opening(replace(task, prompt=prompt), session)

        async def converse(notes: Sequence[str]) -> tuple[list[Message], Status]:
            messages, loop = opening_with(notes), ToolLoop(self.model, self.max_turns)
            return messages, await loop.converse(task, messages, tools, options, respond)

        if task.id in self.forced:
            messages = opening_with(notes)
        else:
            messages, status = await drop_until_it_fits(notes, converse)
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
        advice, settings = await self.expert(task), self.settings
        said, lesson = clip(advice.answer, settings.advice_chars), ""
        searched = any(call.name == SEARCH for m in messages for call in m.tool_calls)
        notebook = None if searched else self.notebook
        if reflects := settings.reflection and notebook and advice.answer and advice.explanation:
            said += f". {clip(advice.explanation, settings.advice_chars)}"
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
                lesson = "" if messages[-1].truncated else messages[-1].content
        if notebook and memory is not None:
            notebook.write(memory, task, advice.answer, lesson)
        conversation = Conversation(tuple(messages), tools)
        return Trajectory((conversation,), advice.answer, notes={_ADVICE: said})
