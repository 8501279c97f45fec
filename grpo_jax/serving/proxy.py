"""Answers an HTTP request from the reuse engine, or relays the upstream's reply and reads it."""

import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from grpo_jax.reuse.conversations import CONVERSATION_HEADER, Thread
from grpo_jax.reuse.credentials import Verdict, verdict_of
from grpo_jax.reuse.handover import Attempts, Provider
from grpo_jax.reuse.recall import Decision
from grpo_jax.reuse.requests import Bypass, ChatRequest, read_request, user_of
from grpo_jax.reuse.tracking import Exchange, with_suffix
from grpo_jax.serving.chat_wire import (
    ChatWire,
    EventReader,
    Fields,
    ParsedReply,
    Wire,
    peek,
    reply_with,
    status_within,
    with_unique_id,
)
from grpo_jax.serving.episodes import OpenRound
from grpo_jax.serving.http import BrokenStream, Incoming, ProxyError, Reply, Upstream, memory_failed
from grpo_jax.serving.messages_wire import MessagesAttempts, MessagesWire
from grpo_jax.serving.responses_wire import OURS, ResponsesWire, with_stored_items
from grpo_jax.serving.service import RecentDecision, Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.types import Message

_MAX_TRACED_BYTES = 2**20  # Tracing a longer request would take more time than it could save.
_MAX_SHOWN_QUERY = 200
_CLIENT_LEFT = 499
_OTHER_ROUTE = {"x-reuse-action": "bypass", "x-reuse-reason": "other_route"}

_log = logging.getLogger(__name__)


class Proxy:
    """Produces the reply to each request. Leaving a method's block ends the upstream call."""

    def __init__(self, service: Service, upstream: Upstream) -> None:
        self._service, self._upstream, self._responses = service, upstream, service.responses

    @contextlib.asynccontextmanager
    async def complete(
        self, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> AsyncIterator[Reply]:
        """Answers a request for a completion, from memory or from the upstream."""
        keeps_state = isinstance(wire, ResponsesWire)
        if keeps_state and OURS.encode() in incoming.body:
            with contextlib.suppress(Exception):  # The agent must not fail for want of its memory.
                await self._service.drop_forgotten()
        with contextlib.suppress(Exception):  # What is malformed is the provider's to refuse.
            full = self._responses.spell_out(tenant.name, fields) if keeps_state else fields
            if full is not fields:
                fields, incoming = full, replace(incoming, body=json.dumps(full).encode())
        call, status = _HttpCall(self._service, wire, tenant, incoming, fields), _CLIENT_LEFT
        await call.begin()
        episode = call.opened.round.episode
        try:
            async with contextlib.AsyncExitStack() as stack:
                if message := await call.decide():
                    body = wire.write(fields, message)
                    if keeps_state:
                        self._responses.keep(tenant.name, episode, fields, body, len(incoming.body))
                    elif isinstance(wire, ChatWire):
                        body = call.provider.with_placeholders(body)
                    call.on_reply(ParsedReply(body["id"], message))
                    reply = reply_with(wire, fields, body)
                else:
                    if (shown := call.with_example()) is not None:
                        fields, incoming = shown, replace(incoming, body=json.dumps(shown).encode())
                    attempts = self._attempts(wire, call.provider, fields)
                    reply = await stack.enter_async_context(self._ask(incoming, attempts))
                    reply = await call.relay(reply)
                status = reply.status
                ours = {"x-trajectory-id": episode.id, "x-reuse-action": call.action}
                yield reply.with_headers(ours | {"x-reuse-reason": call.code})
        finally:
            call.end(status)

    @contextlib.asynccontextmanager
    async def other_route(self, tenant: Tenant, incoming: Incoming) -> AsyncIterator[Reply]:
        """Relays any other request. Its success says nothing of the key, which it may not need."""
        if ours := await self._stored_response(tenant, incoming):
            yield ours.with_headers(_OTHER_ROUTE)
            return
        self._service.metrics.bypasses.labels("other_route").inc()
        async with self._upstream.open(incoming) as reply:
            self._service.metrics.requests.labels("bypass", reply.status).inc()
            await self._service.keys.note(tenant.credential, verdict_of(reply.status), time.time())
            yield reply.with_headers(_OTHER_ROUTE)

    def _attempts(
        self, wire: Wire, provider: Provider, fields: Fields
    ) -> Attempts | MessagesAttempts:
        if isinstance(wire, MessagesWire):
            return MessagesAttempts(provider, fields, self._service.reuse.shows_examples)
        return Attempts(provider, fields, wire.history)

    @contextlib.asynccontextmanager
    async def _ask(
        self, incoming: Incoming, attempts: Attempts | MessagesAttempts
    ) -> AsyncIterator[Reply]:
        """Sends a request upstream, and again in another form while our turns in it are refused."""
        while True:
            changed = attempts.changed
            sent = replace(incoming, body=json.dumps(changed).encode()) if changed else incoming
            async with self._upstream.open(sent) as reply:
                if attempts.holds_our_turn:
                    reply, status, error = await peek(reply)
                    if attempts.try_again(status, error):
                        continue
                yield reply
                return

    async def _stored_response(self, tenant: Tenant, incoming: Incoming) -> Reply | None:
        if not self._responses.has(tenant.name, incoming):
            return None
        try:
            standing = await self._service.keys.admit(tenant.credential)
            await self._service.drop_forgotten()
        except ProxyError as refused:
            return refused.reply_to(incoming)
        except Exception:
            return memory_failed().reply_to(incoming)
        if standing != "accepted" and incoming.method != "DELETE":
            cause = "The provider has not accepted this key lately. Ask for a completion first."
            return ProxyError(403, "key_unconfirmed", cause).reply_to(incoming)
        return self._responses.answer(tenant.name, incoming)


class _HttpCall:
    """Carries one request between HTTP and the engine. No method raises.

    Call `begin` and `decide`, then `on_reply` for memory's reply or `relay` for the upstream's, and
    always `end`.
    """

    opened: OpenRound

    def __init__(
        self, service: Service, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> None:
        self._service, self._wire, self._tenant = service, wire, tenant
        self._incoming, self._fields = incoming, fields
        model = [incoming.deployment, fields.get("model")]
        self.provider = service.providers.of(tenant.name, model)
        self.action, self.code, self._reason = "bypass", "unreadable", ""
        self._exchange: Exchange | None = None  # None for a bypass.
        self._claims: dict[str, bool] = {}  # By completion id, whether it is this reply's alone.
        self._unshown: RecentDecision | None = None  # Until the key is known to be good.
        self._asked, self._deciding = time.time(), 0.0

    async def begin(self) -> None:
        """Finds the conversation and the round that this request goes on with, or begins them."""
        tenant, fields = self._tenant.name, self._fields
        name = dict(self._incoming.headers).get(CONVERSATION_HEADER, "").strip()
        try:
            self._thread = Thread(tenant, user_of(fields), self._wire.transcript(fields), name)
        except Exception:  # What is malformed is the provider's to refuse.
            self._thread = Thread(tenant, user_of(fields), (), name)
        self.opened = await self._service.episodes.begin_turn(tenant, self._thread, name)
        self._earlier_turn = self.opened.last_turn

    async def decide(self) -> Message | None:
        """Returns the reply if memory serves it."""
        started, message = time.perf_counter(), None
        try:
            decided = await self._service.workers.run(self._ask_engine, self._read())
        except Bypass as bypass:
            self.code = str(bypass)
        except Exception as error:  # The agent must not fail for want of its memory.
            _log.warning("The memory failed, so the request went upstream: %r", error)
            self.code = "memory_failed"
        else:
            self._exchange, self._unshown, is_accepted = decided
            decision = self._exchange.decision
            self.action, self.code, self._reason = decision.action, decision.code, decision.reason
            message = decision.message
            if is_accepted:
                self._show()
        self._decided = time.perf_counter()
        self._deciding = self._decided - started
        return message

    def with_example(self) -> Fields | None:
        """Returns the request with the conversation's example in it, or None if it has none."""
        if not (self._exchange and (example := self._exchange.example)):
            return None
        self._exchange.example = None  # It is another episode's text, which a forget would miss.
        try:
            return self._wire.with_note(self._fields, *example)
        except Exception as error:
            _log.warning("The example could not be shown: %r", error)
            return None

    async def relay(self, reply: Reply) -> Reply:
        """Returns the upstream's reply, and reads it on its way. An unreadable one is relayed too.

        The one change is to a chat completion's id that the tenant has been given before.
        """
        if reply.status != 200:
            await self._on_verdict(verdict_of(reply.status))
            return reply
        is_chat, chunks = isinstance(self._wire, ChatWire), reply.chunks()
        if reply.is_stream:
            chunks = with_unique_id(chunks, self._unique_id) if is_chat else chunks
            return replace(reply, body=self._relay_stream(chunks))
        try:
            body = b"".join([chunk async for chunk in chunks])
        except BrokenStream:
            broke_off = ProxyError(502, "upstream_broke_off", "The upstream's reply was cut short.")
            return broke_off.reply_to(self._incoming)
        with contextlib.suppress(Exception):
            data = json.loads(body)
            await self._on_verdict(verdict_of(status_within(data), data))
            parsed = self._wire.read(data)
            if is_chat and (id := await self._unique_id(parsed.id)) != parsed.id:
                parsed, body = replace(parsed, id=id), json.dumps(data | {"id": id}).encode()
            await self._on_upstream_reply(parsed)
        return replace(reply, body=body)

    def on_reply(self, parsed: ParsedReply | None) -> None:
        """Takes the reply so far. Call it before the client has it, since it may go on at once."""
        service, opened, exchange = self._service, self.opened, self._exchange
        opened.last_turn = self._earlier_turn
        service.note_new_text(opened.round.episode)
        if exchange:
            exchange.on_reply(parsed.message if parsed else None)
        if parsed is None:
            return
        if parsed.id:
            service.episodes.add_alias(opened, parsed.id)
        service.episodes.note_reply(opened, self._thread, parsed.message)
        if exchange and exchange.reply:
            # As when live, a round that memory would have ended costs no judgement. Nor does a
            # later round, unless it can become an example.
            is_the_models = self.action == "regenerate" and not exchange.is_shadowed
            is_of_use = exchange.request.is_first_round or service.reuse.shows_examples
            opened.last_turn = exchange
            opened.to_judge = service.has_judge and is_the_models and is_of_use

    def end(self, status: int) -> None:
        """Counts and logs the request."""
        service, tenant, exchange = self._service, self._tenant, self._exchange
        service.episodes.end_turn(self.opened, exchange)
        service.metrics.requests.labels(self.action, status).inc()
        if exchange is None:
            service.metrics.bypasses.labels(self.code).inc()
            service.accounts.count(tenant.name, "bypass", **{self.code: 1})
        else:
            seconds = (self._deciding, time.perf_counter() - self._decided)
            service.accounts.add_exchange(tenant.name, exchange, len(self._incoming.body), *seconds)
            findings = service.reuse.compare(exchange)
            service.accounts.count(tenant.name, exchange.episode.mode, **dict.fromkeys(findings, 1))
            # The proposal holds other episodes' text, which a forget would not find here.
            exchange.decision = Decision(exchange.decision.action, self._reason, code=self.code)
        id = self.opened.round.episode.id
        facts = {"tenant": tenant.name, "trajectory_id": id, "status": status}
        facts |= {"action": self.action, "reason": self._reason or self.code, "code": self.code}
        if tenant.unknown_headers:
            facts["identity_headers"] = tenant.unknown_headers
        _log.info("turn", extra={"facts": facts | {"deciding_ms": round(1000 * self._deciding, 1)}})

    def _read(self) -> ChatRequest:
        incoming, service = self._incoming, self._service
        if service.reuse.rollout == "off":  # Before any worker is needed, as they may be stuck.
            raise Bypass("off")
        if len(incoming.body) > _MAX_TRACED_BYTES:
            raise Bypass("too_long")
        try:
            request = read_request(self._wire.as_chat(self._fields), service.replayable)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise Bypass("unreadable") from None
        scope = self._tenant.scope(request.context, incoming.headers, incoming.query)
        if incoming.deployment:
            scope["reuse.deployment"] = incoming.deployment
        return replace(request, context=scope)

    def _ask_engine(self, request: ChatRequest) -> tuple[Exchange, RecentDecision | None, bool]:
        """Returns the exchange, its row of the status page, and whether the key is accepted."""
        reuse, round = self._service.reuse, self.opened.round
        forgets, episode = reuse.store.forgets, round.episode
        exchange = reuse.begin(request, episode, self.provider, round)
        is_accepted = self._service.keys.standing(self._tenant.credential) == "accepted"
        decision = reuse.resolve(exchange, is_accepted)
        if decision.message and isinstance(self._wire, ResponsesWire):
            stored = reuse.source_of(decision)
            message = with_stored_items(decision.message, request.messages, stored)
            exchange.decision = replace(decision, message=message)
        if episode.check_forgotten(reuse.store, request):
            return exchange, None, is_accepted
        query = (reuse.redact(request.query) if reuse.redact else request.query)[:_MAX_SHOWN_QUERY]
        row = (self._tenant.name, time.time(), episode.id, query, decision.action, decision.reason)
        return exchange, RecentDecision(*row, forgets), is_accepted

    async def _relay_stream(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        events, parse, is_readable = EventReader(), self._wire.stream_parser(), True

        async def read(chunk: bytes) -> None:
            nonlocal is_readable
            try:
                for event in events.feed(chunk) if is_readable else ():
                    await self._on_verdict(verdict_of(status_within(event), event))
                    if parsed := parse(event):
                        await self._on_upstream_reply(parsed)
            except Exception:
                is_readable = False
                self.on_reply(None)

        async for chunk in chunks:
            await read(chunk)
            yield chunk
        await read(b"\n\n")  # Some servers leave out the last event's blank line.

    async def _on_upstream_reply(self, parsed: ParsedReply) -> None:
        self.provider.observe(parsed.as_sent)
        if parsed.id and not await self._claim(parsed.id):
            self._service.episodes.note_repeated(self.opened, parsed.id)
            parsed = replace(parsed, id="")
        self.on_reply(parsed)

    async def _on_verdict(self, verdict: Verdict | None) -> None:
        await self._service.keys.note(self._tenant.credential, verdict, self._asked)
        if verdict == "accepted":
            self._show()

    async def _unique_id(self, given: str) -> str:
        return given if not given or await self._claim(given) else with_suffix(given)

    async def _claim(self, id: str) -> bool:
        if id not in self._claims:
            self._claims[id] = await self._service.episodes.claim(self.opened, id)
        return self._claims[id]

    def _show(self) -> None:
        if self._unshown:
            self._service.show(self._unshown)
            self._unshown = None
