"""Who is calling. Only digests of credentials are kept."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl

import pydantic

from grpo_jax.memory.records import digest
from grpo_jax.serving.http import Headers
from grpo_jax.tasks import text_files
from grpo_jax.tasks.json_values import json_values
from grpo_jax.types import InputError

_CREDENTIAL = re.compile(r"^(authorization|key)$|(api|virtual|subscription)[-_]?key$")
_USER_FIELDS = ("user", "safety_identifier")
_ACCOUNT_HEADERS = ("openai-organization", "openai-project")


class _Named(pydantic.BaseModel, extra="forbid"):
    key_sha256: list[Annotated[str, pydantic.Field(pattern="^[0-9a-fA-F]{64}$")]]
    share_users: bool | None = None


@dataclass(frozen=True)
class Tenant:
    name: str
    shares_users: bool

    def scope(self, context: Mapping[str, str], headers: Headers, query: str) -> dict[str, str]:
        """A request's context, with all that else sets this caller's memory apart."""
        kept = {k: v for k, v in context.items() if not (self.shares_users and k in _USER_FIELDS)}
        route = [(name, value) for name, value in parse_qsl(query) if not _CREDENTIAL.search(name)]
        route += sorted(pair for pair in headers if pair[0] in _ACCOUNT_HEADERS)
        return (
            kept | {"proxy.tenant": self.name} | ({"proxy.route": digest(route)} if route else {})
        )


class Tenants:
    """`file` names tenants, each by the SHA-256 of its keys. Any other key is a tenant itself."""

    def __init__(self, file: str | None = None, share_users: bool = False) -> None:
        self._share_users = share_users
        self._by_key: dict[str, Tenant] = {}
        for name, named in (_read(Path(file)) if file else {}).items():
            shares = share_users if named.share_users is None else named.share_users
            for key in map(str.lower, named.key_sha256):
                other = self._by_key.setdefault(key, Tenant(f"name:{name}", shares))
                if other.name != f"name:{name}":
                    raise InputError(f"{file} gives one key to two tenants, one being {name!r}.")

    def of(self, headers: Headers, query: str = "") -> Tenant:
        given = (value for name, value in (*headers, *parse_qsl(query)) if _CREDENTIAL.search(name))
        keys = {re.sub(r"(?i)^bearer\b", "", value).strip() for value in given} - {""}
        hashes = sorted(hashlib.sha256(key.encode()).hexdigest() for key in keys)
        named = {self._by_key.get(found) for found in hashes}
        if len(named) == 1 and (tenant := named.pop()):
            return tenant
        return Tenant(f"key:{digest(hashes)}", self._share_users)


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
