"""Works out who is calling from a request's headers. Only digests of credentials are kept."""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl

import pydantic

from grpo_jax.memory.records import digest
from grpo_jax.reuse.headers import KEY_NAME, HeaderRules
from grpo_jax.serving.http import Headers
from grpo_jax.serving.keys import Credential
from grpo_jax.tasks import text_files
from grpo_jax.tasks.json_values import json_values
from grpo_jax.types import InputError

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
    text = text_files.decode(str(file), text_files.read_bytes(file))
    values = [value for _, value in json_values(str(file), text)]
    if len(values) != 1 or not text.lstrip().startswith("{"):
        raise InputError(f"{file} must hold one JSON object, with a key for each tenant.")
    try:
        return pydantic.TypeAdapter(dict[str, _Named]).validate_python(values[0])
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]  # Not its input, which may be a key given by mistake.
        raise InputError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
