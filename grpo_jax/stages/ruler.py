"""Scores attempts with a language model that sees no reference answer, as OpenPipe's RULER does.

`ruler(judge)` is the stage. The rest is what all judges share: the transcript that they are shown,
how it is shortened to fit, and how a failed request is tried again.
"""

import bisect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

from grpo_jax import seeds
from grpo_jax.models.call_syntax import CallText, CompactSyntax, to_json
from grpo_jax.stages.base import Outcome, per_task
from grpo_jax.types import (
    ContextOverflow,
    Group,
    LanguageModel,
    Message,
    ModelError,
    Options,
    Stage,
    Task,
    Trajectory,
)

_MIN_STEP_CHARS = 60  # Fewer characters of each step would leave nothing to judge.
_MAX_OVERFLOWS = 16
_SHRINK = 0.7  # The share of the text that is kept after an overflow.
_GROWTH = 4  # The factor by which a reply's allowance grows after it has run out.
_CHARS_PER_TOKEN = 4
_MIN_CROWDING_CHARS = 4000  # A text with fewer characters is not why a reply had no room.


class TranscriptStep(NamedTuple):
    """Holds one step of a transcript: what kind it is, and its text."""

    kind: Literal["system", "user", "agent", "call", "result", "error", "answer", "unfinished"]
    text: str


Transcript = tuple[TranscriptStep, ...]


def transcribe(task: Task, trajectory: Trajectory) -> Transcript:
    """Returns what a judge is shown of a trajectory: no rewards, no ids and no reasoning.

    It leaves out the task's prompt, unless that is one message of a conversation. It always ends
    in an "answer" or "unfinished" step.
    """
    steps: list[TranscriptStep] = []
    for conversation in trajectory.conversations:
        for message in conversation.messages:
            if message.role == "tool":
                steps.append(
                    TranscriptStep("error" if message.is_error else "result", message.content)
                )
            elif message.role == "assistant":
                steps += [TranscriptStep("agent", message.content)] if message.content else []
                for call in message.tool_calls:
                    calls = [CallText(call.name, call.arguments)]
                    steps.append(
                        TranscriptStep("call", CompactSyntax().write("", calls, conversation.tools))
                    )
            elif task.messages or message.content != task.prompt:
                steps.append(TranscriptStep(message.role, message.content))
    if trajectory.status != "answered":
        return (*steps, TranscriptStep("unfinished", trajectory.status.replace("_", " ")))
    if steps[-1:] == [TranscriptStep("agent", trajectory.answer)]:
        steps.pop()
    return (*steps, TranscriptStep("answer", trajectory.answer))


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

    lengths = range(_MIN_STEP_CHARS, limit)
    fitting = bisect.bisect_right(lengths, limit, key=lambda length: len(cut_to(length)))
    if not fitting:
        raise ContextOverflow(f"Even shortened, the text to judge exceeds {limit} characters.")
    return cut_to(lengths[fitting - 1]), True


def as_evidence(document: Any) -> str:
    """Returns JSON for a judge to read, in which no text can leave its string.

    Every "<" is escaped, so that no text spells one of the server's control tokens either.
    """
    return to_json(document).replace("<", "\\u003c")


def _cut(step: TranscriptStep, length: int) -> TranscriptStep:
    if len(step.text) <= length:
        return step
    gap = " [cut] "
    half = (length - len(gap)) // 2
    return TranscriptStep(step.kind, step.text[:half] + gap + step.text[-half:])


@dataclass(frozen=True)
class Judgement:
    """Holds a judge's score for one transcript, and its reason."""

    score: float | None  # From 0 to 1; None if the judge failed.
    reason: str
    shortened: bool = False  # The judge saw the transcript with long texts cut.


class Judge(Protocol):
    """Scores the transcripts of one task's attempts. The task has no reference."""

    async def __call__(
        self, task: Task, transcripts: Sequence[Transcript], seed: int
    ) -> Sequence[Judgement]:
        """Returns one judgement for each of the distinct transcripts, in their order."""


def ruler(judge: Judge) -> Stage:
    """Returns a stage that sets the reward and the note "ruler". Equal attempts are judged once.

    A failed judgement leaves a note and no reward. If any attempt finished, the unfinished ones
    score 0 whatever the judge says. If none did, the judge's scores stand, since they are the only
    sign of progress.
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


class BadReply(Exception):
    """Says what was wrong with a judge's reply. It quotes none of it, as the judge may be told."""


class TruncatedReply(BadReply):
    """Says that a judge's reply ran out of tokens."""


async def ask_judge(
    ask: Callable[[Sequence[Exception]], Awaitable[list[Judgement]]],
    tries: int,
    retry_on: tuple[type[Exception], ...],
    count: int = 1,
) -> list[Judgement]:
    """Returns the judgements of the first try that succeeds, or else `count` failed ones.

    An error that every later request would meet too, such as a refused key, is raised.

    Args:
      ask: makes one try, given the failures of the earlier ones.
      tries: the most tries that are made.
      retry_on: the failures after which another try is worth making.
      count: how many transcripts `ask` judges.
    """
    failures: list[Exception] = []
    for _ in range(tries):
        try:
            return await ask(failures)
        except (BadReply, ContextOverflow, ModelError) as failure:
            failures.append(failure)
            if not isinstance(failure, retry_on):
                break
    return [Judgement(None, f"The judge failed. {failures[-1]}")] * count


@dataclass
class ThinkingTokens:
    """Counts the tokens that a judge has needed beyond its verdict, as reasoning models do."""

    count: int = 0


@dataclass
class JudgeRequest:
    """Sizes a request to fit the judge's context, and keeps that size from one try to the next.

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
        # A smaller reply is known to be no use.
        self._min_tokens = min(self.needed, self.max_tokens)

    async def send(
        self, instructions: str, transcripts: Sequence[Transcript], options: Options
    ) -> str:
        """Returns the text of the reply.

        Raises `TruncatedReply` if it is cut off, and then the next request leaves it more room.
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
            raise TruncatedReply("The reply ran out of tokens.")
        self.thinking.count = max(self.thinking.count, self._tokens - self.needed)
        return reply.content

    def _shrink(self, characters: int) -> None:
        """Reduces the reply's spare tokens or the text, whichever frees more of the context."""
        spare = (self._tokens - self._min_tokens) // 2
        if spare * _CHARS_PER_TOKEN > (1 - _SHRINK) * characters:
            self._tokens -= spare
        else:
            self.characters = int(_SHRINK * characters)

    def _grow(self, characters: int, written: int) -> None:
        """Allows a longer reply, and also cuts the text if the reply ended below its allowance.

        Some servers take any prompt that fits, and end the reply where the context ends.
        """
        if 0 < written < self._tokens and characters > _MIN_CROWDING_CHARS:
            self.characters = int(_SHRINK * characters)
        self._min_tokens, self._tokens = self._tokens, min(_GROWTH * self._tokens, self.max_tokens)
