"""Works out who is calling from a request's headers, and keeps the provider's verdicts on keys.

Only digests of credentials are kept.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl

import pydantic

from grpo_jax.data import records
from grpo_jax.memory.records import digest
from grpo_jax.reuse.credentials import KEY_NAME, Credential, HeaderRules, Standing, Verdict
from grpo_jax.serving.http import Headers, ProxyError
from grpo_jax.serving.ledger import Ledger
from grpo_jax.serving.workers import Workers
from grpo_jax.types import InputError

_MAX_UNWRITTEN = 100_000
_USER_FIELDS = ("user", "safety_identifier")
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "anthropic-workspace-id")
# Any query parameter separates memories. These also separate tenants, as a key does.
_SECRET_PARAMETER = re.compile(r"auth|cred|jwt|key|pass|secret|sess|sig|ticket|token|^(code|sid)$")
_NO_KEY = hashlib.sha256().hexdigest()

_log = logging.getLogger(__name__)


class _Named(pydantic.BaseModel, extra="forbid"):
    key_sha256: list[Annotated[str, pydantic.Field(pattern="^[0-9a-fA-F]{64}$")]]
    share_users: bool | None = None


@dataclass(frozen=True)
class Tenant:
    """Holds one request's caller.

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
        self._share_users = share_users
        self.rules = HeaderRules(harmless_headers, "--harmless_headers")
        self._by_key: dict[str, tuple[str, bool]] = {}  # A name, and whether its users share.
        for name, named in (_read(Path(file)) if file else {}).items():
            shares = share_users if named.share_users is None else named.share_users
            for key in map(str.lower, named.key_sha256):
                if self._by_key.setdefault(key, (name, shares))[0] != name:
                    raise InputError(f"{file} gives one key to two tenants, one being {name!r}.")

    def of(self, headers: Headers, query: str = "") -> Tenant:
        """Returns the caller of a request with these headers and this query string."""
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
        for name, value in self.rules.identifying(rest):
            if (hashed := _sha256(value)) in self._by_key:  # The file may name a gateway's token.
                keys.add(hashed)
            else:
                others.append((name, value))
        return sorted(keys - {_NO_KEY}), others


class Keys:
    """Keeps the time of each verdict in the ledger, and in RAM until it has been written there."""

    def __init__(self, ledger: Ledger, workers: Workers) -> None:
        self.ledger, self._workers = ledger, workers
        self._unwritten: dict[str, float] = {}
        self.are_checked = True  # A model of our own has no provider, and takes any key.

    async def note(
        self,
        credential: Credential,
        verdict: Verdict | None,
        asked: float,
        was_doubted: bool = False,
    ) -> None:
        """Notes a verdict. One that changes a key's standing is written at once, for the others."""
        for mark, when in credential.marks_of(verdict, asked).items() if verdict else ():
            self._unwritten[mark] = max(when, self._unwritten.get(mark, 0.0))
        while len(self._unwritten) > _MAX_UNWRITTEN:  # Only while the ledger cannot be written.
            del self._unwritten[next(iter(self._unwritten))]
        if verdict == "refused" or (verdict and was_doubted):
            try:
                await self.write(self._workers)
            except Exception as error:
                _log.warning("The provider's verdict on a key could not be stored yet: %r", error)

    def standing(self, credential: Credential, on_route: bool = True) -> Standing:
        """Returns what the provider last said. It reads the ledger, so call it in a worker."""
        if not self.are_checked:
            return "accepted"
        # RAM is read first, since a verdict leaves it only once the ledger has it.
        unwritten = {mark: self._unwritten.get(mark, 0.0) for mark in credential.marks}
        written = self.ledger.verdicts(credential.marks)
        return credential.standing(lambda m: max(unwritten[m], written.get(m, 0.0)), on_route)

    def admit(self, credential: Credential) -> Standing:
        """Returns the standing, for a route that never asks the provider. Raises `ProxyError`."""
        standing = self.standing(credential, on_route=False)
        if standing == "refused":
            cause = "The provider has refused this key. It works again once a completion succeeds."
            raise ProxyError(401, "key_refused", cause)
        return standing

    async def write(self, workers: Workers) -> None:
        """Moves the verdicts from RAM to the ledger. If that fails, it raises and keeps them."""
        if not (verdicts := dict(self._unwritten)):
            return
        await workers.run(self.ledger.add_verdicts, verdicts)
        for mark, when in verdicts.items():
            if self._unwritten.get(mark) == when:
                del self._unwritten[mark]


def _sha256(key: str) -> str:
    return hashlib.sha256(re.sub(r"(?i)^bearer\b", "", key).strip().encode()).hexdigest()


def _route(headers: Headers, query: str) -> list[tuple[str, str]]:
    route = [(name, value) for name, value in parse_qsl(query) if not KEY_NAME.search(name)]
    return route + sorted(pair for pair in headers if pair[0] in _ACCOUNT_HEADERS)


def _read(file: Path) -> dict[str, _Named]:
    text = records.decode(str(file), records.read_bytes(file))
    values = [value for _, value in records.json_values(str(file), text)]
    if len(values) != 1 or not text.lstrip().startswith("{"):
        raise InputError(f"{file} must hold one JSON object, with a key for each tenant.")
    # The message names the field but not its value, which may be a key given by mistake.
    return records.checked(pydantic.RootModel[dict[str, _Named]], str(file), values[0], 3).root
