"""Sizes a request to a judge that writes its verdict, so that it fits the judge's context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpo_jax.stages.ruler_transcript import Transcript, fit
from grpo_jax.types import ContextOverflow, LanguageModel, Message, Options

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
