"""`MemoryClient`: the reuse engine in front of the `openai` SDK, for an existing agent."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import types
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import openai
import pydantic
from openai.types.chat import ChatCompletionChunk

from grpo_jax.memory.records import digest
from grpo_jax.memory.store import Store
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET, WASTE_BUDGET
from grpo_jax.reuse.client_completions import Completion, Completions, SdkCall, never_raising
from grpo_jax.reuse.credentials import Credential, HeaderRules
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.examples import with_note
from grpo_jax.reuse.handover import Attempts, Providers
from grpo_jax.reuse.links import CONVERSATION_HEADER, Thread
from grpo_jax.reuse.recall import Decision, declined
from grpo_jax.reuse.requests import Bypass, read_request, user_of
from grpo_jax.types import InputError

_FIRST_TENANT = "default"

_log = logging.getLogger(__name__)


class MemoryClient:
    """Wraps an `openai.OpenAI` or `AsyncOpenAI`, and answers from memory where that is safe.

    Only `chat.completions.create` and `chat.completions.stream` are changed. Other methods, and
    the copies that `with_options` makes, have no memory. A turn from memory reports no usage. If
    the memory fails, the request goes to the model. A conversation is followed by its content, or
    by `extra_headers={"x-conversation-id": ...}`.

    Args:
      store: a folder, which is made if need be, or a `postgresql://` URL.
      replayable_tools: the tools that memory may call. Name only those that have no side effects,
        and that any of the tenant's users may call.
      error_budget: the share of reused episodes that may get a wrong turn.
      waste_budget: the share of look-ups' reads that may be wasted. 0 turns look-ups off.
      examples: shows the model the nearest successful conversation, after a user's message.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      rollout: the percentage of episodes that memory may serve. The rest are in shadow: the model
        answers, and `stats` counts how its turns compare with memory's. "shadow" is 0, and needs
        no ratings. "off" neither reads nor stores episodes.
      reuse_unrated: counts the model's own episodes as good until they are rated.
      redact: takes each text and returns what may be stored. If it fails, nothing is stored. An
        episode is reused only up to its first message that was changed.
      embedder: a BERT's Hugging Face name or folder, or "hashing". Changing it re-embeds the store.
      max_entries: above this many, the least useful episodes are deleted.
      max_age_days: episodes older than this are deleted.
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
        waste_budget: float = WASTE_BUDGET,
        examples: bool = False,
        audit_rate: float = AUDIT_RATE,
        rollout: str | float = 100,
        reuse_unrated: bool = False,
        redact: Callable[[str], str] | None = None,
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
        self._tenant, self._rules = tenant, HeaderRules(harmless_headers, "harmless_headers")
        self._reuse = Reuse(
            Store(store, embedder, max_entries=max_entries, max_age_days=max_age_days),
            error_budget=error_budget,
            waste_budget=waste_budget,
            examples=examples,
            audit_rate=audit_rate,
            rollout=rollout,
            reuse_unrated=reuse_unrated,
            redact=redact,
        )
        self._client, self._replayable = client, frozenset(replayable_tools)
        self._completions, self._providers = Completions(self._reuse), Providers()
        self._scope_of = functools.lru_cache(1024)(self._find_scope)
        create = self._create_async if isinstance(client, openai.AsyncOpenAI) else self._create
        completions = _Overlay(client.chat.completions, create=create)
        if helper := getattr(type(client.chat.completions), "stream", None):
            completions.stream = functools.partial(helper, completions)  # It calls our `create`.
        self.chat = _Overlay(client.chat, completions=completions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def feedback(self, completion_id: str, reward: float) -> None:
        """Rates one round of a conversation or all of it, from 0 to 1.

        A completion's id rates its round: the latest user message and the turns up to that reply.
        It may be any of the last 10,000, and a stream's id is in its chunks. If the reply broke
        off, was refused or is empty, the rating goes to the round's turns before it.

        A `trajectory_id`, or the `x-conversation-id` that was sent, rates the latest round and
        each earlier one that has no rating of its own. Only a 1 makes a round reusable.

        The rating is on disk when this returns. `StoreUnavailable` says to send it again.
        """
        self._completions.rate(completion_id, reward)

    def trajectory_id(self, completion_id: str) -> str:
        """Returns the id of this completion's conversation, which `feedback` also takes."""
        return self._completions.find(completion_id).round.episode.id

    def explain(self, completion_id: str) -> Decision:
        """Returns what memory decided for this completion, and why."""
        completion = self._completions.find(completion_id)
        if (done := completion.exchange) is None:
            why = declined(completion.bypass)
            return replace(why, reason=f"the request went straight to the model: {why.reason}")
        return self._reuse.explain(done.decision, done.episode.partition, done.request.query)

    def stats(self) -> dict[str, int]:
        """Returns these counts, since the client was made.

        - `replay`, `adapt`, `look_up`, `regenerate`: turns, by what memory decided.
        - `audit`, `shadow`: turns that memory could have served, and left to the model as an audit
          or because of the rollout.
        - `audited_repeats`, `model_disagreed`: audited turns that were exact repeats, and those
          in which the model differed from its own stored turn.
        - `audits_wrong`: the other audited turns in which the model differed.
        - `checked`, `wrong`, `wrong_calls`: episodes with a turn that was compared, those in
          which one differed, and those in which a call differed.
        - `drifts`: times that memory backed off because the traffic changed.
        """
        return self._reuse.stats()

    def wait(self) -> None:
        """Returns once learning has caught up with the feedback."""
        self._reuse.wait()

    def close(self) -> None:
        """Closes the memory. The wrapped client stays open."""
        self._reuse.close()

    def _create(self, **fields: Any) -> Any:
        get_key = None if self._tenant else _key_function(self._client)
        call = self._begin(_listed(fields), get_key and get_key())
        source = None
        if (reply := call.from_memory()) is None:
            reply, source = self._ask(call)
        if call.is_streamed:
            return _Stream(call, reply, source)
        call.on_reply(reply)
        return reply

    async def _create_async(self, **fields: Any) -> Any:
        get_key = None if self._tenant else _key_function(self._client)
        key = get_key and await _awaited(get_key())
        call = await asyncio.to_thread(self._begin, _listed(fields), key)
        source = None
        if (reply := call.from_memory()) is None:
            reply, source = await self._ask_async(call)
        if call.is_streamed:
            return _AsyncStream(call, reply if source else _chained(reply), source)
        await asyncio.to_thread(call.on_reply, reply)
        return reply

    def _ask(self, call: SdkCall) -> tuple[Any, Any]:
        """Returns the provider's completion or chunks, and what the SDK itself returned.

        The request is sent again in another form while our turns in it are refused.
        """
        while True:
            try:
                reply = self._client.chat.completions.create(**call.to_send())
                if call.may_be_refused and call.is_streamed:  # The refusal may be its first event.
                    chunks = iter(reply)
                    first = list(itertools.islice(chunks, 1))
                    call.should_retry(None)
                    return itertools.chain(first, chunks), reply
                if not (call.may_be_refused and call.should_retry(reply)):
                    return reply, reply
            except openai.APIError as error:
                if not call.should_retry(error):
                    raise

    async def _ask_async(self, call: SdkCall) -> tuple[Any, Any]:
        while True:
            try:
                reply = await self._client.chat.completions.create(**call.to_send())
                if call.may_be_refused and call.is_streamed:
                    chunks = aiter(reply)
                    first = await anext(chunks, None)
                    call.should_retry(None)
                    return _chained([] if first is None else [first], chunks), reply
                if not (call.may_be_refused and call.should_retry(reply)):
                    return reply, reply
            except openai.APIError as error:
                if not call.should_retry(error):
                    raise

    def _begin(self, fields: dict[str, Any], key: str | None) -> SdkCall:
        call = SdkCall(fields, self._completions)
        with never_raising("The memory failed, so the model was asked."):
            given, identity = self._as_data(fields), _identity(self._client, key, self._rules)
            extras = [given.get("extra_headers"), given.get("extra_query")]
            call.credential = Credential.of(identity, [identity], extras)
            call.provider = self._providers.of(identity, given.get("model"))
            call.attempts = Attempts(call.provider, {"messages": given["messages"]})
            self._follow(call, given, identity)
            try:
                with self._reuse.store.as_of_now():
                    self._decide(call, given, identity, call.credential)
            except Bypass as bypass:
                call.completion.bypass = str(bypass)
        return call

    def _follow(self, call: SdkCall, given: Mapping[str, Any], identity: str) -> None:
        """Places a call in its conversation."""
        headers = [*(call.fields.get("extra_headers") or {}).items(), *_headers(self._client)]
        names = (v for k, v in headers if k.lower() == CONVERSATION_HEADER and _is_given(v))
        name, caller = str(next(names, "")).strip(), self._tenant or identity
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # It is malformed.
            call.thread = Thread(caller, user_of(given), given["messages"], name)
            call.completion = Completion(self._completions.conversations.follow(call.thread), name)

    def _decide(
        self, call: SdkCall, given: Mapping[str, Any], identity: str, credential: Credential
    ) -> None:
        """Lets the engine decide, and adds its example to the request. Raises `Bypass`."""
        request, round = read_request(given, self._replayable), call.completion.round
        request = replace(request, context={**request.context, **self._scope_of(identity)})
        self._completions.drop_forgotten()
        exchange = self._reuse.begin(request, round.episode, call.provider, round)
        call.completion.exchange = exchange
        # Whoever makes this client can read the store anyway, so a new key is served.
        standing = credential.standing(self._reuse.store.verdict_time)
        self._reuse.resolve(exchange, standing in ("accepted", "new"))
        if exchange.example and call.provider:
            shown = {"messages": with_note(given["messages"], *exchange.example)}
            call.fields, call.attempts = call.fields | shown, Attempts(call.provider, shown)
            exchange.example = None

    def _as_data(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the request as plain data, with digests for the fields that may hold a key."""
        given = {name: value for name, value in fields.items() if _is_given(value)}
        given["messages"] = list(map(_plain, given.get("messages", ())))
        for name in given.keys() & {"extra_headers", "extra_query"}:
            extra = {k: str(v) for k, v in given.pop(name).items() if _is_given(v)}
            is_header = name == "extra_headers"
            kept = {k: v for k, v in extra.items() if not (is_header and self._rules.varies(k))}
            if is_header:
                self._rules.warn_of(name for name, _ in self._rules.identifying(kept.items()))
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
        self._rules.warn_of(name for name, _ in self._rules.identifying(_headers(self._client)))
        return {"client.tenant": f"key:{identity}"}


class _Overlay(types.SimpleNamespace):
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **changed: Any) -> None:
        super().__init__(_original=original, **changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _Stream(openai.Stream[ChatCompletionChunk]):
    """Yields `chunks` and shows each to `call`. `source` is the SDK's own stream, if any."""

    def __init__(self, call: SdkCall, chunks: Iterable[Any], source: Any) -> None:
        self._call, self._chunks, self._source = call, iter(chunks), source
        self.response = _response_of(source)

    def __iter__(self) -> Iterator[ChatCompletionChunk]:
        return self

    def __next__(self) -> ChatCompletionChunk:
        try:
            chunk = next(self._chunks)
        except Exception as error:
            self._call.finish(None if isinstance(error, StopIteration) else error)
            raise
        self._call.on_chunk(chunk)
        return chunk

    def close(self) -> None:
        self._call.finish()
        getattr(self._source, "close", self.response.close)()


class _AsyncStream(openai.AsyncStream[ChatCompletionChunk]):
    """The same as `_Stream`, for an asynchronous client."""

    def __init__(self, call: SdkCall, chunks: Any, source: Any) -> None:
        self._call, self._chunks, self._source = call, aiter(chunks), source
        self.response = _response_of(source)

    def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        return self

    async def __anext__(self) -> ChatCompletionChunk:
        try:
            chunk = await anext(self._chunks)
        except Exception as error:
            has_ended = isinstance(error, StopAsyncIteration)
            await asyncio.to_thread(self._call.finish, None if has_ended else error)
            raise
        self._call.on_chunk(chunk)
        return chunk

    async def close(self) -> None:
        if hasattr(self._source, "close"):
            await _awaited(self._source.close())
        await asyncio.to_thread(self._call.finish)


def _response_of(source: Any) -> Any:
    return getattr(source, "response", None) or httpx.Response(200)


async def _chained(first: list[Any], rest: AsyncIterator[Any] | None = None) -> AsyncIterator[Any]:
    for chunk in first:
        yield chunk
    if rest is not None:
        async for chunk in rest:
            yield chunk


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _is_given(value: Any) -> bool:
    return value is not None and not isinstance(value, openai.NotGiven | openai.Omit)


def _key_function(client: Any) -> Callable[[], Any] | None:
    """Returns the function that the client asks for its key at each request, if it has one."""
    names = ("_azure_ad_token_provider", "_api_key_provider")
    return next((found for name in names if callable(found := getattr(client, name, None))), None)


def _headers(client: Any) -> list[tuple[str, str]]:
    """Returns the headers and cookies that the client sends with every request."""
    http = getattr(client, "_client", None)
    headers = [
        pair for part in ((http, "headers"), (client, "default_headers")) for pair in _pairs(*part)
    ]
    jar = getattr(getattr(http, "cookies", None), "jar", ())
    # A cookie that has a domain was probably set by a reply, and comes and goes.
    return headers + [("cookie", f"{c.name}={c.value}") for c in jar if not c.domain]


def _identity(client: Any, key: str | None, rules: HeaderRules) -> str:
    """Returns a digest of the client's settings that may decide whom the provider sees.

    `key` is what the client's `_key_function` gives just now.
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
    return digest([texts, url, rules.identifying(_headers(client)), query, logins])


def _mapping(owner: Any, name: str) -> Mapping[str, Any]:
    return found if isinstance(found := getattr(owner, name, None), Mapping) else {}


def _pairs(owner: Any, name: str) -> list[tuple[str, str]]:
    return [(key, str(value)) for key, value in _mapping(owner, name).items() if _is_given(value)]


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
