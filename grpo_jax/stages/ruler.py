"""RULER: rewards from a language model that sees the attempts, and no reference answer."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from grpo_jax import seeds
from grpo_jax.models.call_syntax import CallText, CompactSyntax
from grpo_jax.stages.base import Outcome, per_task
from grpo_jax.types import (
    ContextOverflow,
    Group,
    LanguageModel,
    Message,
    Options,
    Stage,
    Task,
    Trajectory,
)

# MERGED: What a judge is shown of a trajectory: no rewards, no ids, no private reasoning.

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
                    calls = [CallText(call.name, call.arguments)]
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


# MERGED: RULER: rewards from a language model that sees the attempts, and no reference answer.


@dataclass(frozen=True)
class Judgement:
    score: float | None  # From 0 to 1; None if the judge failed.
    reason: str
    shortened: bool = False  # The judge saw the transcript with long texts cut.


class Judge(Protocol):
    async def __call__(
        self, task: Task, transcripts: Sequence[Transcript], seed: int
    ) -> Sequence[Judgement]:
        """Returns one judgement for each of the distinct transcripts, in their order."""


def ruler(judge: Judge) -> Stage:
    """Sets the reward and the note "ruler". A failed judgement leaves a note and no reward.

    Beside a finished attempt, an unfinished one scores 0, however the judge likes it. Where none
    finished, the judge's scores stand: they are relative, and the only sign of progress.
    """

    async def score(task: Task, attempts: Sequence[Trajectory], seed: int) -> Outcome:
        transcripts = [transcribe(task, attempt) for attempt in attempts]
        distinct = list(dict.fromkeys(transcripts))
        judgements = await judge(task.blind(), distinct, seed)
        by_transcript = dict(zip(distinct, judgements, strict=True))
        counts = {
            "judge/judgements": len(judgements),
            "judge/failures": sum(judgement.score is None for judgement in judgements),
            "judge/shortened": sum(judgement.shortened for judgement in judgements),
        }
        pairs = zip(attempts, transcripts, strict=True)
        any_finished = any(attempt.status == "answered" for attempt in attempts)
        return [_record(a, by_transcript[seen], any_finished) for a, seen in pairs], counts

    return per_task(score)


async def score_together(
    judge: Judge, task: Task, attempts: Sequence[Trajectory]
) -> list[float | None]:
    """Returns the judge's scores, to be reported. Attempts that are all unfinished tie at 0."""
    if all(attempt.status != "answered" for attempt in attempts):
        return [0.0] * len(attempts)
    group = Group((task,), tuple((attempt,) for attempt in attempts), seeds.derive(task.prompt))
    return [attempt.rewards.get("ruler") for attempt in (await ruler(judge)(group)).trajectories]


def _record(attempt: Trajectory, judgement: Judgement, any_finished: bool) -> Trajectory:
    rewards = {name: reward for name, reward in attempt.rewards.items() if name != "ruler"}
    if judgement.score is not None:
        is_behind = any_finished and attempt.status != "answered"
        rewards["ruler"] = 0.0 if is_behind else judgement.score
    return replace(attempt, rewards=rewards, notes={**attempt.notes, "ruler": judgement.reason})


# MERGED: Sizes a request to a judge that writes its verdict, so that it fits the judge's context.

_MAX_OVERFLOWS = 16
_SHRINK = 0.7  # What is kept of the text after an overflow.
_GROWTH = 4  # Of the reply's tokens, after it ran out of them.
_CHARS_PER_TOKEN = 4
_MIN_TO_CROWD = 4000  # Fewer characters than this are not why a reply had no room.


@dataclass
class ThinkingTokens:
    """How many tokens a judge has turned out to need beyond its verdict, as reasoning models do."""

    count: int = 0


@dataclass
class JudgeRequest:
    """One judgement's request. It starts small, and keeps its size from one try to the next.

    Attributes:
      render: writes the transcripts as the user's message.
      characters: the most that is sent of them. It falls when the context overflows.
      needed: the tokens that the verdict takes.
      max_tokens: the most that the judge may write, if it runs out of fewer.
      thinking: shared by a judge's requests, so that each need not find it out again.
      shortened: whether the last request had text cut.
    """

    model: LanguageModel
    render: Callable[[Sequence[Transcript]], str]
    characters: int
    needed: int
    max_tokens: int
    thinking: ThinkingTokens
    shortened: bool = False

    def __post_init__(self) -> None:
        self._tokens = min(self.needed + self.thinking.count, self.max_tokens)
        self._least = min(self.needed, self.max_tokens)  # A smaller reply is known to be no use.

    async def send(
        self, instructions: str, transcripts: Sequence[Transcript], options: Options
    ) -> Message:
        """Returns the reply. If it is cut off, the next request leaves it more room.

        Raises `ContextOverflow` if the transcripts do not fit even when they are shortened.
        """
        overflows = 0
        while True:
            text, self.shortened = fit(self.render, transcripts, self.characters)
            messages = [Message("system", instructions), Message("user", text)]
            try:
                sized = replace(options, max_tokens=self._tokens)
                reply = await self.model.complete(messages, (), sized)
                break
            except ContextOverflow:
                if (overflows := overflows + 1) == _MAX_OVERFLOWS:
                    raise
                self._shrink(len(text))
        if reply.truncated:
            self._grow(len(text), reply.usage.completion_tokens)
        else:
            self.thinking.count = max(self.thinking.count, self._tokens - self.needed)
        return reply

    def _shrink(self, characters: int) -> None:
        """Takes from the reply's spare tokens or from the text, whichever gives back more."""
        spare = (self._tokens - self._least) // 2
        if spare * _CHARS_PER_TOKEN > (1 - _SHRINK) * characters:
            self._tokens -= spare
        else:
            self.characters = int(_SHRINK * characters)

    def _grow(self, characters: int, written: int) -> None:
        """Allows a longer reply, and also cuts the text if the reply ended below its allowance.

        Some servers take any prompt that fits, and end the reply where the context ends.
        """
        if 0 < written < self._tokens and characters > _MIN_TO_CROWD:
            self.characters = int(_SHRINK * characters)
        self._least, self._tokens = self._tokens, min(_GROWTH * self._tokens, self.max_tokens)
