"""A memory in front of the `openai` SDK's client, for an agent that is already written."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import logging
import time
import types
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import openai
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from grpo_jax.clients.openai_wire import error_status, read_reply, write_completion
from grpo_jax.clients.streams import StreamedCompletion, chunks_of
from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse import ACCEPTED_SECONDS, AUDIT_RATE, ERROR_BUDGET
from grpo_jax.reuse.client_completions import Completion, Completions
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.handover import Attempts, Provider, Providers
from grpo_jax.reuse.headers import KEY_NAME, HeaderRules
from grpo_jax.reuse.recall import Decision
from grpo_jax.reuse.requests import Bypass, read_request
from grpo_jax.types import InputError, ModelError

# MERGED: Adapts `MemoryClient` to the `openai` SDK: who a client calls as, and streams that we read.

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


# MERGED: A memory in front of the `openai` SDK's client, for an agent that is already written.

_FIRST_TENANT = "default"

_log = logging.getLogger(__name__)


class MemoryClient:
    """Wraps an `openai.OpenAI` or `AsyncOpenAI`.

    Only `chat.completions.create` and `chat.completions.stream` are changed.

    Args:
      store: a folder, which is made if need be.
      replayable_tools: those that may be called on memory's word. Name only tools that have no
        side effects, and that any of the tenant's users may call.
      error_budget: the share of reused episodes that may get a wrong turn.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      embedder: a BERT's Hugging Face name or folder, or "hashing". Changing it re-embeds.
      max_entries: above it, the least useful episodes go.
      max_age_days: older episodes go.
      tenant: names whose memory this is, so that it outlasts a change of key. Without it, each
        key, base URL and set of default headers is a tenant. A store's first caller is "default".
      harmless_headers: more headers that do not say who is calling.
    """

    def __init__(
        self,
        client: Any,
        store: str | Path,
        *,
        replayable_tools: Collection[str] = (),
        error_budget: float = ERROR_BUDGET,
        audit_rate: float = AUDIT_RATE,
        embedder: str | None = None,
        max_entries: int | None = None,
        max_age_days: float | None = None,
        tenant: str | None = None,
        harmless_headers: Collection[str] = (),
    ) -> None:
        if isinstance(replayable_tools, str):
            raise InputError("replayable_tools is a list of names, not one string.")
        if tenant is not None and not (isinstance(tenant, str) and tenant.strip()):
            raise InputError(f'tenant is a name such as "acme", not {tenant!r}.')
        self._tenant, self._rules = tenant, HeaderRules(harmless_headers)
        opened = Store(store, embedder, max_entries=max_entries, max_age_days=max_age_days)
        self._reuse = Reuse(opened, error_budget=error_budget, audit_rate=audit_rate)
        self._client, self._replayable = client, frozenset(replayable_tools)
        self._completions = Completions(self._reuse)
        self._providers = Providers()
        self._logged_headers: set[str] = set()
        self._scope_of = functools.lru_cache(1024)(self._find_scope)
        create = self._create_async if isinstance(client, openai.AsyncOpenAI) else self._create
        completions = Overlay(client.chat.completions, create=create)
        if helper := getattr(type(client.chat.completions), "stream", None):
            completions.stream = functools.partial(helper, completions)  # It calls our `create`.
        self.chat = Overlay(client.chat, completions=completions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def feedback(self, completion_id: str, reward: float) -> None:
        """Rates the episode that this completion ended, from 0 to 1. Only a 1 is reused."""
        self._completions.rate(completion_id, reward)

    def explain(self, completion_id: str) -> Decision:
        """Returns what memory decided for this completion, and why."""
        if (done := self._completions.find(completion_id)) is None:
            return Decision("regenerate", "the request went straight to the model")
        return self._reuse.explain(done.decision, done.origin.partition, done.request.query)

    def stats(self) -> dict[str, int]:
        return self._reuse.stats()

    def wait(self) -> None:
        """Returns once learning has caught up with the feedback."""
        self._reuse.wait()

    def close(self) -> None:
        """Closes the memory. The client stays open."""
        self._reuse.close()

    def _create(self, **fields: Any) -> Any:
        get_key = None if self._tenant else key_function(self._client)
        call = self._begin(_listed(fields), get_key and get_key())
        source = None
        if (reply := call.from_memory()) is None:
            reply, source = self._ask(call)
        if call.is_streamed:
            return Stream(_overheard(call, reply), source)
        call.hear(reply)
        return reply

    async def _create_async(self, **fields: Any) -> Any:
        get_key = None if self._tenant else key_function(self._client)
        key = get_key and await awaited(get_key())
        call = await asyncio.to_thread(self._begin, _listed(fields), key)
        source = None
        if (reply := call.from_memory()) is None:
            reply, source = await self._ask_async(call)
        if call.is_streamed:
            return AsyncStream(_overheard_async(call, reply if source else _chained(reply)), source)
        await asyncio.to_thread(call.hear, reply)
        return reply

    def _ask(self, call: "_Call") -> tuple[Any, Any]:
        """Returns the provider's completion or chunks, and what the SDK itself returned.

        The request is sent again in another form while our turns in it are refused.
        """
        while True:
            try:
                reply = self._client.chat.completions.create(**call.to_send())
                if not call.awaits_verdict:
                    return reply, reply
                if call.is_streamed:  # Its refusal may be its first event.
                    chunks = iter(reply)
                    first = list(itertools.islice(chunks, 1))
                    call.is_refused(None)
                    return itertools.chain(first, chunks), reply
                if not call.is_refused(reply):
                    return reply, reply
            except openai.APIError as error:
                if not call.is_refused(error):
                    raise

    async def _ask_async(self, call: "_Call") -> tuple[Any, Any]:
        while True:
            try:
                reply = await self._client.chat.completions.create(**call.to_send())
                if not call.awaits_verdict:
                    return reply, reply
                if call.is_streamed:
                    chunks = aiter(reply)
                    first = await anext(chunks, None)
                    call.is_refused(None)
                    return _chained([] if first is None else [first], chunks), reply
                if not call.is_refused(reply):
                    return reply, reply
            except openai.APIError as error:
                if not call.is_refused(error):
                    raise

    def _begin(self, fields: dict[str, Any], key: str | None) -> "_Call":
        """Asks the memory. If that fails the request goes to the model, as the agent must go on."""
        call = _Call(fields, self._completions)
        try:
            given = self._given(fields)
            identity = identity_of(self._client, key, self._rules)
            extras = [given.get("extra_headers"), given.get("extra_query")]
            call.key = KeyStanding(self._reuse.store, identity, extras)
            call.provider = self._providers.of(identity, given.get("model"))
            call.attempts = Attempts(call.provider, {"messages": given["messages"]})
            request = read_request(given, self._replayable)
            request = replace(request, context={**request.context, **self._scope_of(identity)})
            origin = self._completions.origin_of(request)
            call.completion = Completion(
                request, Decision("regenerate", "the memory failed"), origin
            )
            if not call.key.may_be_served:
                decision = Decision("regenerate", "the provider has not accepted this key lately")
            else:
                decision = self._reuse.decide(
                    request.messages,
                    request.tools,
                    request.model,
                    request.context,
                    request.allows,
                    call.provider.takes_calls,
                )
            call.completion.decision = decision
            if decision.message:
                origin.add_entry(decision.source)
                call.provider.note_served(decision.message)
                if call.provider.seen is None:
                    call.provider.presume_from(self._reuse.source_of(decision))
        except Bypass:
            pass
        except Exception:
            _log.exception("The memory failed, so the model was asked.")
        return call

    def _given(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the request as plain data, with digests for the fields that may hold a key."""
        given = {name: value for name, value in fields.items() if is_given(value)}
        given["messages"] = list(map(_plain, given.get("messages", ())))
        for name in given.keys() & {"extra_headers", "extra_query"}:
            extra = {k: str(v) for k, v in given.pop(name).items() if is_given(v)}
            is_header = name == "extra_headers"
            kept = {k: v for k, v in extra.items() if not (is_header and self._rules.varies(k))}
            if is_header:
                self._log_headers(name for name, _ in self._rules.identifying(kept.items()))
            if kept or not extra:
                given[name] = digest(kept)
        return given

    def _find_scope(self, identity: str) -> dict[str, str]:
        """Returns what sets this caller's memory apart from that of the store's other callers.

        The first caller needs nothing, so it is also served the entries that name no tenant.
        """
        if self._tenant not in (None, _FIRST_TENANT):
            return {"client.tenant": f"name:{self._tenant}"}
        if self._reuse.store.claim(identity) or self._tenant:
            return {}
        _log.warning(
            "This client shares no memory with the store's first caller, since its key, base URL"
            " or default headers differ. If it is the same caller, pass tenant=%r to MemoryClient.",
            _FIRST_TENANT,
        )
        self._log_headers(name for name, _ in self._rules.identifying(headers_of(self._client)))
        return {"client.tenant": f"key:{identity}"}

    def _log_headers(self, names: Iterable[str]) -> None:
        """Names each header once, since one that is no credential keeps requests from matching."""
        for name in names:
            if name not in self._logged_headers and not KEY_NAME.search(name):
                self._logged_headers.add(name)
                _log.warning(
                    "Requests that differ in %.80s share no memory, since it may be a credential."
                    " If it is not, add it to harmless_headers.",
                    name,
                )


class _Call:
    """Follows one request from memory's decision to the end of its reply. Nothing here raises."""

    def __init__(self, fields: dict[str, Any], completions: Completions) -> None:
        self.fields, self._completions = fields, completions
        self.is_streamed = bool(fields.get("stream"))
        self.key: KeyStanding | None = None
        self.provider: Provider | None = None
        self.attempts: Attempts | None = None
        self.completion: Completion | None = None  # None if memory does not understand it.
        self._id = ""
        self._stream: StreamedCompletion | None = StreamedCompletion()  # None once it is broken.

    def from_memory(self) -> Any:
        """Returns the completion or the chunks that memory serves, or None."""
        if not self.completion or not (message := self.completion.decision.message):
            return None
        id = f"chatcmpl-memory-{uuid.uuid4().hex}"
        body = write_completion(id, self.completion.request.model, message)
        body = self.provider.with_placeholders(body) if self.provider else body
        if self.is_streamed:
            return [ChatCompletionChunk.model_validate(c) for c in chunks_of(self.fields, body)]
        return ChatCompletion.model_validate(body)

    @property
    def awaits_verdict(self) -> bool:
        """Whether the provider may refuse the request for a turn that memory wrote."""
        return bool(self.attempts and self.attempts.holds_our_turn)

    def to_send(self) -> dict[str, Any]:
        return self.fields | ((self.attempts and self.attempts.changed) or {})

    def is_refused(self, outcome: Any) -> bool:
        """Takes the SDK's error or completion. Returns whether `to_send` is now another form."""
        if isinstance(outcome, openai.APIError):
            status: int | None = _status_of(outcome)
            text = f"{outcome} {outcome.body}"
            self._note_status(status)
        else:
            body = outcome.to_dict(warnings=False) if hasattr(outcome, "to_dict") else outcome
            status, text = error_status(body), str(body)
        return bool(self.attempts and self.attempts.try_again(status, text))

    def hear(self, reply: Any) -> None:
        """Takes a whole completion, and gives it an id of its own."""
        with _never_raising():
            if isinstance(reply, pydantic.BaseModel) or hasattr(reply, "id"):
                given = getattr(reply, "id", None)
                self._id = reply.id = self._completions.add(given, self.completion)
                self._read(reply.to_dict(mode="json", warnings=False))
        self.finish()

    def hear_chunk(self, chunk: Any) -> None:
        """Takes a stream's next chunk. An agent may stop reading at the finish reason."""
        stream, self._stream = self._stream, None
        with _never_raising():
            if not self._id and (getattr(chunk, "id", None) or getattr(chunk, "choices", None)):
                self._id = self._completions.add(getattr(chunk, "id", None), self.completion)
            if self._id:
                chunk.id = self._id
            if stream:
                stream.add(chunk.to_dict(mode="json", warnings=False))
                if body := stream.body():
                    self._read(body)
                self._stream = stream
        if self._stream is None:
            self.break_off()

    def break_off(self, error: Exception | None = None) -> None:
        if isinstance(error, openai.APIError):
            self._note_status(_status_of(error))
        if self.completion:
            self.completion.reply = None

    def finish(self) -> None:
        if self.completion and self._id:
            with _never_raising():
                self._completions.finish(self._id, self.completion)

    def _read(self, body: Mapping[str, Any]) -> None:
        reply = self.completion.decision.message if self.completion else None
        if not reply:
            self._note_status(error_status(body))
            with contextlib.suppress(ModelError):
                reply = read_reply(json.dumps(body), "call")
                if self.provider:
                    self.provider.observe(body["choices"][0]["message"])
        if self.completion:
            self._completions.set_reply(self.completion, reply)

    def _note_status(self, status: int | None) -> None:
        with _never_raising():
            if self.key and status == 401:
                self.key.refuse()
            elif self.key and status is None:
                self.key.accept()


def _overheard(call: _Call, chunks: Any) -> Iterator[Any]:
    try:
        for chunk in chunks:
            call.hear_chunk(chunk)
            yield chunk
    except Exception as error:
        call.break_off(error)
        raise
    call.finish()


async def _overheard_async(call: _Call, chunks: Any) -> AsyncIterator[Any]:
    try:
        async for chunk in chunks:
            call.hear_chunk(chunk)
            yield chunk
    except Exception as error:
        call.break_off(error)
        raise
    await asyncio.to_thread(call.finish)


async def _chained(first: list[Any], rest: AsyncIterator[Any] | None = None) -> AsyncIterator[Any]:
    for chunk in first:
        yield chunk
    if rest is not None:
        async for chunk in rest:
            yield chunk


def _status_of(error: openai.APIError) -> int:
    """Returns 0 if there was no reply. An error inside a stream has its status in its body."""
    return getattr(error, "status_code", None) or error_status({"error": error.body}) or 0


@contextlib.contextmanager
def _never_raising() -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.exception("An episode could not be remembered.")


def _listed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turns iterators into lists, since both we and the SDK read them."""
    once = {k: list(v) for k in ("messages", "tools") if isinstance(v := fields.get(k), Iterator)}
    return {**fields, **once}


def _plain(message: Any) -> Any:
    """Returns a message as the SDK would send it."""
    if isinstance(message, pydantic.BaseModel):
        return message.model_dump(mode="json", exclude_unset=True, warnings=False)
    if isinstance(message, Mapping) and isinstance(
        calls := message.get("tool_calls"), list | tuple
    ):
        return {**message, "tool_calls": list(map(_plain, calls))}
    return message
