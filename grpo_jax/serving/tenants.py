"""Works out who is calling from a request's headers. Only digests of credentials are kept."""

import hashlib
import logging
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import parse_qsl

import pydantic

from grpo_jax.data import records
from grpo_jax.data.records import json_values
from grpo_jax.memory.records import digest
from grpo_jax.reuse import ACCEPTED_SECONDS
from grpo_jax.reuse.headers import KEY_NAME, HeaderRules
from grpo_jax.serving.http import Headers, Refused
from grpo_jax.serving.ledger import Ledger, Workers
from grpo_jax.types import InputError

# MERGED: Tracks what the provider last said of each credential, since a hit does not ask it.

# "unconfirmed" is a key that the provider has neither refused nor accepted lately.
Standing = Literal["accepted", "unconfirmed", "refused"]

_MAX_UNWRITTEN = 100_000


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
        self._note((*credential.refused, *credential.branches_to_audit), time.time())
        await self.write()

    def standing(self, credential: Credential, on_route: bool = False) -> Standing:
        """Returns what the provider last said. It reads the ledger, so call it in a worker."""
        if not self.are_checked:
            return "accepted"
        mark = credential.accepted_on_route if on_route else credential.accepted
        marks = (mark, credential.accepted, *credential.refused, *credential.branches_to_audit)
        # RAM is read first, since a verdict leaves it only once the ledger has it.
        unwritten = {name: self._unwritten.get(name, 0.0) for name in marks}
        written = self._ledger.verdicts(marks)
        at = {name: max(unwritten[name], written.get(name, 0.0)) for name in marks}
        if max(at[name] for name in credential.refused) > at[credential.accepted]:
            return "refused"
        doubted = max(at[name] for name in (*credential.refused, *credential.branches_to_audit))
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


# MERGED: Works out who is calling from a request's headers. Only digests of credentials are kept.

_USER_FIELDS = ("user", "safety_identifier")
_ACCOUNT_HEADERS = ("openai-organization", "openai-project")
# Any query parameter separates memories. These also separate tenants, as a key does.
_SECRET_PARAMETER = re.compile(r"auth|cred|jwt|key|pass|secret|sess|sig|ticket|token|^(code|sid)$")
_MAX_LOGGED_HEADERS = 1000

_log = logging.getLogger(__name__)


class _Named(pydantic.BaseModel, extra="forbid"):
    key_sha256: list[Annotated[str, pydantic.Field(pattern="^[0-9a-fA-F]{64}$")]]
    share_users: bool | None = None


@dataclass(frozen=True)
class Tenant:
    """One request's caller.

    Attributes:
      is_anonymous: it sent nothing that could be a credential.
      unknown_headers: the names of those that set it apart though they are not named like a key.
    """

    name: str
    shares_users: bool
    credential: Credential
    is_anonymous: bool
    unknown_headers: tuple[str, ...]

    def scope(self, context: Mapping[str, str], headers: Headers, query: str) -> dict[str, str]:
        """Returns a request's context, with all else that sets this caller's memory apart."""
        kept = {k: v for k, v in context.items() if not (self.shares_users and k in _USER_FIELDS)}
        route = _route(headers, query)
        return (
            kept | {"proxy.tenant": self.name} | ({"proxy.route": digest(route)} if route else {})
        )


class Tenants:
    """Gives each credential its tenant.

    Args:
      file: names tenants, each by the SHA-256 of its keys. Any other key is a tenant itself.
      harmless_headers: more headers that do not say who is calling.
    """

    def __init__(
        self,
        file: str | None = None,
        share_users: bool = False,
        harmless_headers: Collection[str] = (),
    ) -> None:
        self._share_users, self._rules = share_users, HeaderRules(harmless_headers)
        self._logged: set[str] = set()
        self._by_key: dict[str, tuple[str, bool]] = {}  # A name, and whether its users share.
        for name, named in (_read(Path(file)) if file else {}).items():
            shares = share_users if named.share_users is None else named.share_users
            for key in map(str.lower, named.key_sha256):
                if self._by_key.setdefault(key, (name, shares))[0] != name:
                    raise InputError(f"{file} gives one key to two tenants, one being {name!r}.")

    def of(self, headers: Headers, query: str = "") -> Tenant:
        keys, others = self._parts(headers, query)
        named = {self._by_key.get(key) for key in keys}
        if len(named) == 1 and (found := named.pop()):
            name, shares = f"name:{found[0]}", found[1]
        else:
            name, shares = f"key:{digest(keys)}", self._share_users
        if others:
            name += f"+{digest(others)}"
        parts = keys or [digest(pair) for pair in others]
        credential = Credential.of(name, parts, _route(headers, query))
        return Tenant(name, shares, credential, not parts, tuple(dict(others)))

    def log_unknown_headers(self, tenant: Tenant) -> None:
        """Names each header once, since one that is no credential keeps requests from matching."""
        for name in tenant.unknown_headers:
            if name not in self._logged and len(self._logged) < _MAX_LOGGED_HEADERS:
                self._logged.add(name)
                _log.warning(
                    "Requests that differ in %.80s share no memory, since it may be a credential."
                    " If it is not, add it to --harmless_headers.",
                    name,
                )

    def _parts(self, headers: Headers, query: str) -> tuple[list[str], list[tuple[str, str]]]:
        """Returns the SHA-256 of each key, and whatever else may identify the caller."""
        parameters = parse_qsl(query)
        keys = {_sha256(v) for name, v in (*headers, *parameters) if KEY_NAME.search(name)}
        rest = [p for p in headers if not KEY_NAME.search(p[0]) and p[0] not in _ACCOUNT_HEADERS]
        rest += [
            (f"?{name}", value)
            for name, value in parameters
            if _SECRET_PARAMETER.search(name.lower()) and not KEY_NAME.search(name)
        ]
        others = []
        for name, value in self._rules.identifying(rest):
            if (hashed := _sha256(value)) in self._by_key:  # The file may name a gateway's token.
                keys.add(hashed)
            else:
                others.append((name, value))
        return sorted(keys - {_sha256("")}), others


def _sha256(key: str) -> str:
    return hashlib.sha256(re.sub(r"(?i)^bearer\b", "", key).strip().encode()).hexdigest()


def _route(headers: Headers, query: str) -> list[tuple[str, str]]:
    route = [(name, value) for name, value in parse_qsl(query) if not KEY_NAME.search(name)]
    return route + sorted(pair for pair in headers if pair[0] in _ACCOUNT_HEADERS)


def _read(file: Path) -> dict[str, _Named]:
    text = records.decode(str(file), records.read_bytes(file))
    values = [value for _, value in json_values(str(file), text)]
    if len(values) != 1 or not text.lstrip().startswith("{"):
        raise InputError(f"{file} must hold one JSON object, with a key for each tenant.")
    try:
        return pydantic.TypeAdapter(dict[str, _Named]).validate_python(values[0])
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]  # Not its input, which may be a key given by mistake.
        raise InputError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
