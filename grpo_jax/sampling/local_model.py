"""Runs a decoder on this host's devices as a `LanguageModel`, batching concurrent episodes."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from grpo_jax.models.chat import ChatFormat
from grpo_jax.models.decoder import Weights
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.sampling.scheduler import SamplingRequest
from grpo_jax.types import ContextOverflow, Message, Options, Tokens, Tool, Usage

_LINGER_SECONDS = 0.002
# The end of a prompt whose template opens a thought, even with thinking off.
_OPEN_THOUGHT = re.compile(
    r"([<\[◁]\|?)([\w:]*(?:think|thought|reason)\w*\|?[>\]▷])\s*\Z", re.IGNORECASE
)
_TAG_TOKENS = 32


class SamplingEngine:
    """Batches the requests of concurrent episodes onto one sampler.

    The sampler runs in a thread, so that tools and judges go on while it decodes.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._pending: dict[SamplingRequest, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)  # Slow tools can fill asyncio's own pool.

    async def run(self, request: SamplingRequest) -> SamplingRequest:
        """Returns the request with its `ids` and `logprobs` filled in."""
        needed, slots = len(request.prompt) + request.max_tokens, self.sampler.sizes.longest
        if needed > slots:
            raise ContextOverflow(f"{needed} tokens do not fit a cache of {slots}.")
        if request.budget > 0:
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            done = self._pending[request] = asyncio.get_running_loop().create_future()
            await done
        return request

    async def idle(self) -> None:
        """Waits until no request is pending and no pass is running."""
        if self._driver is not None and not self._driver.done():
            await asyncio.wait([self._driver])

    async def _drive(self) -> None:
        """Advances the sampler until no request is pending. An error fails every pending one."""
        try:
            while True:
                await self._linger()
                self._pending = {r: done for r, done in self._pending.items() if not done.done()}
                if not self._pending:
                    return
                requests, loop = list(self._pending), asyncio.get_running_loop()
                await loop.run_in_executor(self._thread, self.sampler.advance, requests)
                for request in requests:
                    if request.budget == 0 and not self._pending[request].done():
                        self._pending[request].set_result(None)
        except Exception as error:
            self.sampler.forget()  # The index may name slots that were never written.
            for done in self._pending.values():
                if not done.done():
                    done.set_exception(error)

    async def _linger(self) -> None:
        """Waits while requests keep coming, so that quick tools rejoin the very next batch."""
        while True:
            before = len(self._pending)
            for _ in range(16):  # An episode takes several turns of the event loop to come back.
                await asyncio.sleep(0)
            await asyncio.sleep(_LINGER_SECONDS)
            if len(self._pending) == before:
                return


class LocalModel:
    """Completes and scores conversations with a local sampler, within `context` tokens."""

    def __init__(self, sampler: Sampler, chat: ChatFormat, context: int) -> None:
        self.sampler, self.chat, self.context = sampler, chat, context
        self._engine = SamplingEngine(sampler)
        self._version = 0

    def load(self, weights: Weights, version: int = 0) -> None:
        """Samples from `weights` from now on, and marks the sampled tokens with `version`."""
        self.sampler.load(weights)
        self._version = version

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        """Returns the next assistant message, with its token ids and log-probabilities.

        If the thinking outlasts its budget, the closing tokens are inserted and marked as forced.
        Raises `ContextOverflow` if the prompt leaves no room for a reply.
        """
        prompt = self.chat.prompt(messages, tools, options.thinking)
        limit = min(options.max_tokens, self._room_after(prompt, 1))
        ids: list[int] = []
        logprobs: list[float] = []
        forced: tuple[int, ...] = ()

        async def sample(up_to: int) -> bool:
            request = SamplingRequest(
                (*prompt, *ids), up_to - len(ids), options.temperature, options.seed
            )
            await self._engine.run(request)
            ids.extend(request.ids)
            logprobs.extend(request.logprobs)
            return request.stopped

        stopped, closing = False, self.chat.thinking_end
        budget = options.thinking_budget if options.thinking and closing else None
        if budget is not None and max(budget, 1) + len(closing) < limit:
            stopped = await sample(max(budget, 1))  # The model opens its thinking itself.
            if not stopped and self.chat.is_thinking(ids):
                forced = tuple(range(len(ids), len(ids) + len(closing)))
                ids.extend(closing)
                logprobs.extend([0.0] * len(closing))
        if not stopped:
            await sample(limit)
        return replace(
            self.chat.parse(ids, tools, options.thinking),
            tokens=Tokens(prompt, tuple(ids), tuple(logprobs), forced, self._version),
            usage=Usage(len(prompt), len(ids)),
        )

    async def score(self, messages: Sequence[Message], continuations: Sequence[str]) -> list[float]:
        """Returns the log-probability that the answer starts with each text.

        If the template opens a thought, it is closed first, so that the answer is what is scored.
        """
        prompt = self.chat.prompt(messages, ())
        if closing := _closing_tag(self.chat.decode(prompt[-_TAG_TOKENS:])):
            prompt += self.chat.encode(f"\n{closing}\n\n")
        endings = [self.chat.encode(text) for text in continuations]
        self._room_after(prompt, max(map(len, endings), default=0))
        requests = [SamplingRequest(prompt, len(ids), forced=ids) for ids in endings]
        return [sum(r.logprobs) for r in await asyncio.gather(*map(self._engine.run, requests))]

    async def idle(self) -> None:
        """Waits until the sampler has stopped, as it does soon after its requests are cancelled."""
        await self._engine.idle()

    def _room_after(self, prompt: tuple[int, ...], needed: int) -> int:
        if (room := self.context - len(prompt)) < needed:
            raise ContextOverflow(
                f"A prompt of {len(prompt)} tokens leaves no room in a context of {self.context}. "
                "Shorten it, or raise the model's `context`."
            )
        return room


def _closing_tag(prompt: str) -> str:
    """Returns the tag that ends the thought which `prompt` has just opened, or "" if it has not."""
    opened = _OPEN_THOUGHT.search(prompt)
    if opened is None or opened[2].lower().startswith("end"):
        return ""
    bracket, name = opened.groups()
    if start := re.match("begin|start", name, re.IGNORECASE):  # Such as <|begin_of_thought|>.
        return bracket + ("END" if start[0].isupper() else "end") + name[start.end() :]
    return f"{bracket}/{name}"
