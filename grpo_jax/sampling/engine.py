"""Batches the requests of concurrent episodes onto one sampler."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from grpo_jax.sampling.sampler import Request, Sampler
from grpo_jax.types import ContextOverflow

_LINGER_SECONDS = 0.002


class Engine:
    """The sampler runs in a thread, so that tools and judges go on while it decodes."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._pending: dict[Request, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)  # Its own, since slow tools can fill asyncio's.

    async def run(self, request: Request) -> Request:
        """Returns the request with its `ids` and `logprobs` filled in."""
        needed, slots = len(request.prompt) + request.max_tokens, self.sampler.sizes.cache_slots
        if needed > slots:
            raise ContextOverflow(f"{needed} tokens do not fit a cache of {slots}.")
        if request.budget > 0:
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            done = self._pending[request] = asyncio.get_running_loop().create_future()
            await done
        return request

    async def _drive(self) -> None:
        active: list[Request] = []
        try:
            while True:
                await self._linger()
                self._pending = {r: done for r, done in self._pending.items() if not done.done()}
                if not self._pending:
                    return
                active = [request for request in active if request in self._pending]
                waiting = [request for request in self._pending if request not in active]
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._thread, self.sampler.advance, active, waiting)
                for request in active:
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
