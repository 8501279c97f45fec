"""A judge for small local models, which can tell Yes from No but cannot write a list of scores."""

import asyncio
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_jax.stages.ruler import Judgement
from grpo_jax.stages.ruler_transcript import Step, Transcript, fit
from grpo_jax.types import ContextOverflow, Message, ModelError, ScoringModel, Task

_RUBRIC = "You check an agent's answer against its tool results. Reply Yes or No."
_QUESTION = "Is that answer correct? Yes or No."
_HALVINGS = 3


@dataclass(frozen=True)
class VerdictJudge:
    """Scores each attempt alone, as P(Yes) / (P(Yes) + P(No)).

    What the attempts share comes first and little follows them, so a prefix cache does most of
    the work.

    Attributes:
      rubric: the system prompt. Empty gives a general one.
      max_characters: the most that is shown of an attempt. It halves if the context overflows.
    """

    model: ScoringModel
    rubric: str = ""
    max_characters: int = 6000

    async def __call__(
        self, task: Task, transcripts: Sequence[Transcript], seed: int
    ) -> list[Judgement]:
        return await asyncio.gather(*(self._judge(task, steps) for steps in transcripts))

    async def _judge(self, task: Task, transcript: Transcript) -> Judgement:
        limit, request, problem = self.max_characters, "", ""
        for _ in range(_HALVINGS + 1):
            try:
                request, shortened = fit(functools.partial(_render, task), [transcript], limit)
                messages = [Message("system", self.rubric or _RUBRIC), Message("user", request)]
                yes, no = await self.model.score(messages, ["Yes", "No"])
            except ContextOverflow as overflow:
                problem, limit = str(overflow), min(limit, len(request) or limit) // 2
            except ModelError as error:
                return Judgement(None, f"The judge failed. {error}")
            else:
                reason = f"log P(Yes) = {yes:.2f}, log P(No) = {no:.2f}"
                score = (1 + math.tanh((yes - no) / 2)) / 2  # A sigmoid that cannot overflow.
                return Judgement(None if math.isnan(score) else score, reason, shortened)
        return Judgement(None, f"The judge failed. {problem}")


def _render(task: Task, transcripts: Sequence[Transcript]) -> str:
    """The question stands next to the answer, where a small model compares the two best."""
    (transcript,) = transcripts
    *steps, answer = (_line(*_as_shown(step)) for step in transcript if step.kind != "system")
    return "\n".join([*steps, _line("Question", task.prompt), answer, _QUESTION])


def _as_shown(step: Step) -> tuple[str, str]:
    if step.kind == "unfinished":
        return "Answer", f"none, {step.text}"
    return step.kind.capitalize(), step.text or "none"


def _line(label: str, text: str) -> str:
    """One line for each step, so that no text can pose as another step."""
    return f"{label}: {' | '.join(text.splitlines())}"
