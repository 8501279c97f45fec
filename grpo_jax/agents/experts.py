"""Whom an agent can ask for advice: a table of right answers, another model, or a person."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TextIO

from grpo_jax.text import printable
from grpo_jax.types import InputError, LanguageModel, Message, Options, Task

ABOUT = "about"  # The key in a task's context of what it asks about, such as a product.

_INSTRUCTIONS = "Write the short answer alone on the first line, and the reason on the second."


@dataclass(frozen=True)
class Advice:
    answer: str  # Empty if the expert does not know.
    explanation: str = ""


Expert = Callable[[Task], Awaitable[Advice]]


@dataclass(frozen=True)
class GoldExpert:
    """The agent's task has no reference, so the answer is looked up by the task's id."""

    advice: Mapping[str, Advice]

    async def __call__(self, task: Task) -> Advice:
        return self.advice.get(task.id, Advice(""))


@dataclass(frozen=True)
class ModelExpert:
    model: LanguageModel
    max_tokens: int

    async def __call__(self, task: Task) -> Advice:
        messages = [Message("system", _INSTRUCTIONS), Message("user", _question(task))]
        reply = await self.model.complete(messages, (), Options(self.max_tokens, temperature=0.0))
        answer, _, explanation = reply.content.strip().partition("\n")
        return Advice(answer.strip(), explanation.strip())


class PersonExpert:
    """Many episodes run at once, but the person sees one question at a time."""

    def __init__(self, keyboard: TextIO | None = None, screen: TextIO | None = None) -> None:
        self._keyboard, self._screen = keyboard, screen
        self._turn = asyncio.Lock()

    async def __call__(self, task: Task) -> Advice:
        shown = "\n".join(map(printable, _question(task).split("\n")))
        async with self._turn:
            answer = await self._ask(f"\n{shown}\nYour short answer (Enter if you do not know):")
            return Advice(answer, await self._ask("Why? (Enter to skip):") if answer else "")

    async def _ask(self, prompt: str) -> str:
        print(prompt, file=self._screen or sys.stderr, flush=True)
        line = await asyncio.to_thread((self._keyboard or sys.stdin).readline)
        if not line:
            raise InputError("The input ended before the expert had answered.")
        return line.encode(errors="replace").decode().strip()


def _question(task: Task) -> str:
    return "\n".join(filter(None, [task.context.get(ABOUT), task.prompt]))
