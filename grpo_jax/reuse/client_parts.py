"""Adapts `MemoryClient` to the `openai` SDK: who a client calls as, and streams that we read."""

import inspect
import time
import types
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

import httpx
import openai
from openai.types.chat import ChatCompletionChunk

from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse.defaults import ACCEPTED_SECONDS
from grpo_jax.reuse.headers import HeaderRules

_RENEWAL_SECONDS = 10  # An acceptance is written at most this often.


class KeyStanding:
    """Reads and updates what the provider last said of one request's key.

    A 401 counts against the whole client, since it does not say which credential was wrong. A
    completion clears only the `extras` (headers and query) that it was asked with.
    """

    def __init__(self, store: Store, identity: str, extras: Any) -> None:
        self._store, self._asked = store, time.time()
        self._accepted = digest(["accepted", identity, extras])
        self._refused = digest(["refused", identity])
        accepted, refused = store.verdict_time(self._accepted), store.verdict_time(self._refused)
        age, is_new = self._asked - accepted, not (accepted or refused)
        self.may_be_served = is_new or (accepted > refused and 0 <= age < ACCEPTED_SECONDS)
        self._is_fresh = self.may_be_served and age < _RENEWAL_SECONDS

    def accept(self) -> None:
        """Notes a completion. It counts from when it was asked, so a later 401 outranks it."""
        if not self._is_fresh:
            self._store.note_verdict(self._accepted, self._asked)
            self._is_fresh = True

    def refuse(self) -> None:
        self._store.note_verdict(self._refused, time.time())


def is_given(value: Any) -> bool:
    return value is not None and not isinstance(value, openai.NotGiven | openai.Omit)


def key_function(client: Any) -> Callable[[], Any] | None:
    """Returns the function that the client asks for its key at each request, if it has one."""
    names = ("_azure_ad_token_provider", "_api_key_provider")
    return next((found for name in names if callable(found := getattr(client, name, None))), None)


def headers_of(client: Any) -> list[tuple[str, str]]:
    """Returns the headers and cookies that the client sends with every request."""
    http = getattr(client, "_client", None)
    headers = [
        pair for part in ((http, "headers"), (client, "default_headers")) for pair in _pairs(*part)
    ]
    jar = getattr(getattr(http, "cookies", None), "jar", ())
    # A cookie that has a domain was probably set by a reply, and comes and goes.
    return headers + [("cookie", f"{c.name}={c.value}") for c in jar if not c.domain]


def identity_of(client: Any, key: str | None, rules: HeaderRules) -> str:
    """Returns a digest of the client's settings that may decide whom the provider sees.

    `key` is what the client's `key_function` gives just now.
    """
    http = getattr(client, "_client", None)
    login = getattr(getattr(http, "auth", None), "__dict__", {})
    logins = [
        sorted((name, value) for name, value in fields.items() if isinstance(value, str))
        for fields in (login, _mapping(client, "workload_identity"))
    ]
    keys = [key] if key else [getattr(client, n, None) for n in ("api_key", "_azure_ad_token")]
    query = sorted([*_pairs(client, "default_query"), *_pairs(http, "params")])
    url, texts = str(getattr(client, "base_url", "")), [k for k in keys if isinstance(k, str)]
    return digest([texts, url, rules.identifying(headers_of(client)), query, logins])


def _mapping(owner: Any, name: str) -> Mapping[str, Any]:
    return found if isinstance(found := getattr(owner, name, None), Mapping) else {}


def _pairs(owner: Any, name: str) -> list[tuple[str, str]]:
    return [(key, str(value)) for key, value in _mapping(owner, name).items() if is_given(value)]


class Overlay(types.SimpleNamespace):
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **changed: Any) -> None:
        super().__init__(_original=original, **changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Stream(openai.Stream[ChatCompletionChunk]):
    """Yields `chunks`, and is otherwise the stream `source`. A reply from memory has no source."""

    def __init__(self, chunks: Iterable[Any], source: Any = None) -> None:
        self._chunks, self._source = iter(chunks), source
        self.response = _response_of(source)

    def __next__(self) -> ChatCompletionChunk:
        return next(self._chunks)

    def __iter__(self) -> Iterator[ChatCompletionChunk]:
        return self

    def close(self) -> None:
        getattr(self._source, "close", self.response.close)()


class AsyncStream(openai.AsyncStream[ChatCompletionChunk]):
    """`Stream`, for an asynchronous client."""

    def __init__(self, chunks: AsyncIterator[Any], source: Any = None) -> None:
        self._chunks, self._source = chunks, source
        self.response = _response_of(source)

    async def __anext__(self) -> ChatCompletionChunk:
        return await anext(self._chunks)

    def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        return self

    async def close(self) -> None:
        if hasattr(self._source, "close"):
            await awaited(self._source.close())


async def awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _response_of(source: Any) -> Any:
    return getattr(source, "response", None) or httpx.Response(200)
