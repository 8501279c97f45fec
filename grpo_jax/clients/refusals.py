"""Lets a batch of paid work go on when a provider refuses some of it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from grpo_jax.types import ContextOverflow, InputError, ModelError

Result = TypeVar("Result")

_AT_ONCE = 16
_MIN_TO_STOP = 10  # Fewer refusals than this may be bad luck, however early they come.

_log = logging.getLogger(__name__)


class Refused(ModelError):
    """A provider refused one request, as a content filter does, and would refuse it again."""


class Refusals:
    """Runs the jobs of one batch, counts those that fail, and stops once most of them do.

    Jobs start a few at a time, so that a server that refuses everything gets few requests.

    Args:
      jobs: what the jobs are called in a message, such as "tasks".
    """

    def __init__(self, jobs: str) -> None:
        self._jobs, self._slots = jobs, asyncio.Semaphore(_AT_ONCE)
        self._started, self._reasons = 0, list[str]()
        self._fatal: InputError | None = None

    async def run(self, job: Callable[[], Awaitable[Result]]) -> Result:
        """Returns the job's result. Raises `ModelError` if it alone is lost, else `InputError`."""
        async with self._slots:
            if self._fatal:
                raise self._fatal
            self._started += 1
            try:
                return await job()
            except (ModelError, ContextOverflow) as error:
                self._reasons.append(str(error))
                if len(self._reasons) >= _MIN_TO_STOP and self._most_failed():
                    self._fatal = InputError(self._problem())
                raise self._fatal or ModelError(str(error)) from None
            except InputError as error:
                self._fatal = error
                raise

    def report(self) -> None:
        """Logs the failures at the end of the batch, or raises `InputError` if most jobs failed."""
        if self._most_failed():
            raise InputError(self._problem())
        if self._reasons:
            _log.warning("%s", self._problem())

    def _most_failed(self) -> bool:
        return 2 * len(self._reasons) > self._started

    def _problem(self) -> str:
        count = f"{len(self._reasons)} of {self._started} {self._jobs}"
        return f"{count} failed. The first: {self._reasons[0]}"
