"""Tracks what the provider last said of each credential, since a hit does not ask it."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from grpo_jax.memory.records import digest
from grpo_jax.reuse.defaults import ACCEPTED_SECONDS
from grpo_jax.serving.http import Refused
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.workers import Workers

# "unconfirmed" is a key that the provider has neither refused nor accepted lately.
Standing = Literal["accepted", "unconfirmed", "refused"]

_MAX_UNWRITTEN = 100_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Credential:
    """Holds the digests under which the provider's verdicts on one caller are kept.

    Attributes:
      accepted: marks the acceptance of all its parts together.
      accepted_on_route: the same, with this organization, project and query string.
      refused: marks the refusal of each of its keys, within its tenant.
      doubted: marks the refusal of each key with any other headers. A 401 does not say which part
        was wrong, and the users of a gateway may share a key, so the others are only asked again.
    """

    accepted: str
    accepted_on_route: str
    refused: tuple[str, ...]
    doubted: tuple[str, ...]

    @classmethod
    def of(cls, tenant: str, parts: Sequence[str], route: object) -> "Credential":
        """`parts` are digests of its keys, or of its other headers if it has no key."""
        return cls(
            digest(["accepted", tenant, parts]),
            digest(["accepted", tenant, parts, route]),
            tuple(digest(["refused", tenant, part]) for part in parts or [""]),
            tuple(digest(["doubted", part]) for part in parts),
        )


class Keys:
    """Keeps the time of each verdict in the ledger, and in RAM until it has been written there."""

    def __init__(self, ledger: Ledger, workers: Workers) -> None:
        self._ledger, self._workers = ledger, workers
        self._unwritten: dict[str, float] = {}
        self.are_checked = True  # A model of our own has no provider, and takes any key.

    def accept(self, credential: Credential, asked: float) -> None:
        """Notes a completion. It counts from when it was `asked`, so a later 401 outranks it."""
        self._note((credential.accepted, credential.accepted_on_route), asked)

    async def refuse(self, credential: Credential) -> None:
        """Notes a 401, and writes it at once so that it outlasts a crash."""
        self._note((*credential.refused, *credential.doubted), time.time())
        await self.write()

    def standing(self, credential: Credential, on_route: bool = False) -> Standing:
        """Returns what the provider last said. It reads the ledger, so call it in a worker."""
        if not self.are_checked:
            return "accepted"
        mark = credential.accepted_on_route if on_route else credential.accepted
        marks = (mark, credential.accepted, *credential.refused, *credential.doubted)
        # RAM is read first, since a verdict leaves it only once the ledger has it.
        unwritten = {name: self._unwritten.get(name, 0.0) for name in marks}
        written = self._ledger.verdicts(marks)
        at = {name: max(unwritten[name], written.get(name, 0.0)) for name in marks}
        if max(at[name] for name in credential.refused) > at[credential.accepted]:
            return "refused"
        doubted = max(at[name] for name in (*credential.refused, *credential.doubted))
        is_recent = at[mark] > doubted and 0 <= time.time() - at[mark] < ACCEPTED_SECONDS
        return "accepted" if is_recent else "unconfirmed"

    async def admit(self, credential: Credential) -> Standing:
        """Returns the standing, for a route that never asks the provider. Raises `Refused`."""
        try:
            standing = await self._workers.run(self.standing, credential)
        except Exception as error:
            _log.warning("A key could not be looked up: %r", error)
            raise Refused(503, "memory_failed", "The memory cannot be read just now.") from None
        if standing == "refused":
            cause = "The provider has refused this key. It works again once a completion succeeds."
            raise Refused(401, "key_refused", cause)
        return standing

    async def write(self) -> None:
        if not (verdicts := dict(self._unwritten)):
            return
        try:
            await self._workers.run(self._ledger.add_verdicts, verdicts)
        except Exception as error:
            _log.warning("The provider's verdicts on keys could not be stored yet: %r", error)
            return
        for mark, when in verdicts.items():
            if self._unwritten.get(mark) == when:
                del self._unwritten[mark]

    def _note(self, marks: Iterable[str], when: float) -> None:
        for mark in marks:
            self._unwritten[mark] = max(when, self._unwritten.get(mark, 0.0))
        while len(self._unwritten) > _MAX_UNWRITTEN:  # Only while the ledger cannot be written.
            del self._unwritten[next(iter(self._unwritten))]
