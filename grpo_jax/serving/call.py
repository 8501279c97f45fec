"""Takes one request for a completion through the engine, reads its reply, and stores its turn."""

import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from grpo_jax.reuse.credentials import Verdict, verdict_of
from grpo_jax.reuse.links import CONVERSATION_HEADER, Thread
from grpo_jax.reuse.recall import Decision, declined
from grpo_jax.reuse.requests import Bypass, ChatRequest, read_request, user_of
from grpo_jax.reuse.tracking import Exchange, with_suffix
from grpo_jax.serving import stored_responses
from grpo_jax.serving.chat_wire import (
    ChatWire,
    EventReader,
    Fields,
    ParsedReply,
    Wire,
    status_within,
    with_unique_id,
)
from grpo_jax.serving.episodes import OpenTurn, alias_of
from grpo_jax.serving.http import BrokenStream, Incoming, ProxyError, Reply
from grpo_jax.serving.responses_wire import (
    OURS,
    KeptResponse,
    ResponsesWire,
    with_stored_items,
)
from grpo_jax.serving.service import Service
from grpo_jax.serving.status import RecentDecision
from grpo_jax.serving.tenants import Tenant
from grpo_jax.types import Message, Usage

_MAX_TRACED_BYTES = 2**20  # Tracing a longer request would take more time than it could save.
_MAX_SHOWN_QUERY = 200

_log = logging.getLogger(__name__)


class HttpCall:
    """Carries one request between HTTP and the engine. No method raises.

    Call `begin` and `decide`, then `relay` if the upstream replies, and always `end`. The turn is
    stored before the client has its reply, since the next request may go to another process.
    """

    turn: OpenTurn

    def __init__(
        self, service: Service, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> None:
        self._service, self._wire, self._tenant = service, wire, tenant
        self._incoming, self._fields = incoming, fields
        model = [incoming.deployment, fields.get("model")]
        self.provider = service.providers.of(tenant.name, model)
        self.action, self.code, self._reason = "bypass", "unreadable", ""
        self._exchange: Exchange | None = None  # None if there is nothing to store.
        self._reply: Message | None = None  # So far, whole or not.
        self._saved: object = None  # `_progress` when the turn was last stored.
        self._claims: dict[str, bool] = {}  # By completion id, whether it is this reply's alone.
        self._unshown: tuple[int, RecentDecision] | None = None  # Until the key is accepted.
        self._findings: list[str] = []  # Until they have been counted.
        self._is_doubted = self._is_counted = self._to_judge = False
        self._asked, self._deciding, self._decided = time.time(), 0.0, time.perf_counter()

    async def begin(self) -> None:
        """Finds the conversation and the round that this request goes on with, or begins them."""
        tenant, fields = self._tenant.name, self._fields
        name = dict(self._incoming.headers).get(CONVERSATION_HEADER, "").strip()
        try:
            thread = Thread(tenant, user_of(fields), self._wire.transcript(fields), name)
        except Exception:  # What is malformed is the provider's to refuse.
            thread = Thread(tenant, user_of(fields), (), name)
        self.turn = await self._service.episodes.begin(tenant, thread, name)
        for mark in self.turn.round.episode.answers:  # Another process may have served them.
            self.provider.answers.keep(mark, None)

    async def decide(self) -> Fields | None:
        """Returns the reply's body if memory serves it."""
        service, started, request, body = self._service, time.perf_counter(), None, None
        try:
            request = self._read()
            if self.turn.is_lost:
                raise LookupError("Its conversation could not be looked up.")
            await service.batches.embed(service.reuse.store, request)
            decided = await service.workers.run(self._ask_engine, request)
        except Bypass as bypass:
            self.code = str(bypass)
        except Exception as error:  # The agent must not fail for want of its memory.
            if not service.breaker.is_open:
                _log.warning("The memory failed, so the request went upstream: %r", error)
            self.code, size = "memory_failed", len(self._incoming.body)
            if request:
                with contextlib.suppress(Exception):
                    self._exchange = service.episodes.without_memory(self.turn, request, size)
        else:
            self._exchange, body, self._unshown, is_accepted = decided
            decision, self._is_doubted = self._exchange.decision, not is_accepted
            self.action, self.code, self._reason = decision.action, decision.code, decision.reason
            if is_accepted:
                self._show()
        self._decided = time.perf_counter()
        self._deciding = self._decided - started
        if body and self._exchange and (message := self._exchange.decision.message):
            if not message.tool_calls:
                self.turn.round.episode.add_answer(self.provider.mark_of(message.content))
            self.turn.aliases.append(alias_of(self._tenant.name, body["id"]))
            self._on_reply(message)
            await self._finish()
        return body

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
            await self._finish()
            return reply
        is_chat, chunks = isinstance(self._wire, ChatWire), reply.chunks()
        if reply.is_stream:
            if not self.turn.is_stored:  # The client may break the stream off, and rate it.
                await self._save()
            chunks = with_unique_id(chunks, self._unique_id) if is_chat else chunks
            return replace(reply, body=self._relay_stream(chunks))
        try:
            body = b"".join([chunk async for chunk in chunks])
        except BrokenStream:
            await self._finish()
            broke_off = ProxyError(502, "upstream_broke_off", "The upstream's reply was cut short.")
            return broke_off.reply_to(self._incoming)
        given = ""
        with contextlib.suppress(Exception):
            data = json.loads(body)
            await self._on_verdict(verdict_of(status_within(data), data))
            parsed = self._wire.read(data)
            await self._on_upstream_reply(parsed)
            given = parsed.id
        await self._finish(given)
        if given and is_chat and (id := await self._unique_id(given)) != given:
            body = json.dumps(data | {"id": id}).encode()
        return replace(reply, body=body)

    def end(self, status: int) -> None:
        """Counts and logs the request."""
        service, tenant, exchange = self._service, self._tenant, self._exchange
        self._count()
        is_done = self._saved == self._progress and not self._findings
        service.episodes.end(self.turn, None if is_done else self._finish())
        service.metrics.requests.labels(self.action, status).inc()
        if exchange:
            # The proposal holds other episodes' text, which a forget would not find in the backlog.
            exchange.decision = Decision(exchange.decision.action, self._reason, code=self.code)
        id = self.turn.round.episode.id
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

    def _ask_engine(
        self, request: ChatRequest
    ) -> tuple[Exchange, Fields | None, tuple[int, RecentDecision] | None, bool]:
        """Returns the exchange, memory's reply, the status page's row, and if the key is good."""
        reuse, round = self._service.reuse, self.turn.round
        episode = round.episode
        if episode.lookups:
            reuse.lookups.resume(episode.id, episode.lookups)
        is_accepted = self._service.keys.standing(self._tenant.credential) == "accepted"
        with reuse.store.as_of_now():
            forgets = reuse.store.forgets
            exchange = reuse.begin(request, episode, self.provider, round)
            message = reuse.resolve(exchange, is_accepted).message
            is_forgotten = episode.check_forgotten(reuse.store, request)
        body = self._body_of(exchange, message) if message else None
        decision = exchange.decision
        if is_forgotten:
            return exchange, body, None, is_accepted
        query = (reuse.redact(request.query) if reuse.redact else request.query)[:_MAX_SHOWN_QUERY]
        row = RecentDecision(time.time(), episode.id, query, decision.action, decision.reason)
        return exchange, body, (forgets, row), is_accepted

    def _body_of(self, exchange: Exchange, message: Message) -> Fields | None:
        """Returns memory's turn as a reply, or None if it is a Response that cannot be kept."""
        reuse, wire, fields = self._service.reuse, self._wire, self._fields
        if not isinstance(wire, ResponsesWire):
            body = wire.write(fields, message)
            return self.provider.with_placeholders(body) if isinstance(wire, ChatWire) else body
        stored = reuse.source_of(exchange.decision)
        message = with_stored_items(message, exchange.request.messages, stored)
        exchange.decision = replace(exchange.decision, message=message)
        kept = KeptResponse.of(fields, wire.write(fields, message))
        if fields.get("store") is False or stored_responses.keep(
            reuse, self._tenant.name, exchange.episode, kept
        ):
            return kept.response
        exchange.decision = declined("redacted_response")
        return None

    async def _relay_stream(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        events, parse, is_readable = EventReader(), self._wire.stream_parser(), True

        async def read(chunk: bytes) -> None:
            nonlocal is_readable
            id, has_news = "", False
            try:
                for event in events.feed(chunk) if is_readable else ():
                    await self._on_verdict(verdict_of(status_within(event), event))
                    if parsed := parse(event):
                        await self._on_upstream_reply(parsed)
                        id, has_news = parsed.id, True
            except Exception:
                is_readable, has_news = False, True
                self._on_reply(None)
            if events.has_ended:  # The next request must find what the comparison found.
                await self._finish(id)
            elif has_news:  # The client may stop reading here, and go on.
                await self._save(id)

        async for chunk in chunks:
            await read(chunk)
            yield chunk
        await read(b"\n\n")  # Some servers leave out the last event's blank line.
        await self._finish()

    async def _on_upstream_reply(self, parsed: ParsedReply) -> None:
        self._on_reply(parsed.message)
        if not isinstance(self._wire, ResponsesWire):
            self.provider.observe(parsed.as_sent)
        elif OURS in parsed.id and self._fields.get("store") is not False:
            # A model of our own keeps no Responses either.
            service, kept = self._service, KeptResponse.of(self._fields, parsed.as_sent)
            keeping = (service.reuse, self._tenant.name, self.turn.round.episode, kept)
            try:
                await service.ledger_workers.run(stored_responses.keep, *keeping)
            except Exception as error:
                _log.warning("A Response could not be stored: %r", error)

    def _on_reply(self, reply: Message | None) -> None:
        """Takes the reply so far, which later events of a stream may replace or withdraw."""
        self._reply = reply
        if self._exchange:
            self._exchange.on_reply(reply)
        self._to_judge = self._needs_judge()

    @property
    def _progress(self) -> object:
        """Returns what may change in a turn that has been stored."""
        return self._reply and replace(self._reply, usage=Usage()), self.turn.round.episode.findings

    def _needs_judge(self) -> bool:
        """Returns whether the judge should rate the reply.

        As when live, a round that memory would have ended costs no judgement. Nor does a later
        round, unless it can become an example.
        """
        service, exchange = self._service, self._exchange
        if not (service.has_judge and exchange and self.action == "regenerate"):
            return False
        is_of_use = exchange.request.is_first_round or service.reuse.shows_examples
        return is_of_use and not exchange.is_shadowed

    async def _finish(self, id: str = "") -> None:
        self._count()
        await self._save(id)
        # A client may go on before a stream has ended, so the next turn may find the same.
        service, episode = self._service, self.turn.round.episode
        while self._findings:
            finding = self._findings[-1]  # It stays, in case the client leaves meanwhile.
            if await service.episodes.claim(self.turn, f"{finding} {episode.id}"):
                service.accounts.count(self._tenant.name, episode.mode, **{finding: 1})
            self._findings.pop()

    async def _save(self, id: str = "") -> None:
        """Stores the turn if it has changed, and claims the upstream's id for it if that is new."""
        episodes, id = self._service.episodes, "" if id in self._claims else id
        if self._saved == self._progress and not id:
            return
        self._saved = self._progress
        is_new = await episodes.save(
            self.turn, self._exchange, self._reply, to_judge=self._to_judge, claim=id
        )
        if id:
            self._claims[id] = is_new
            if not is_new and not isinstance(self._wire, ChatWire):  # It cannot be given another.
                await episodes.note_repeated(self.turn, id)

    def _count(self) -> None:
        """Counts the turn once, and compares the model's reply with what memory withheld."""
        service, tenant, exchange = self._service, self._tenant.name, self._exchange
        if self._is_counted:
            return
        self._is_counted = True
        if exchange is None or self.action == "bypass":
            service.metrics.bypasses.labels(self.code).inc()
            service.accounts.count(tenant, "bypass", **{self.code: 1})
            return
        seconds = (self._deciding, time.perf_counter() - self._decided)
        service.accounts.add_exchange(tenant, exchange, len(self._incoming.body), *seconds)
        self._findings = sorted(service.reuse.compare(exchange), reverse=True)

    async def _on_verdict(self, verdict: Verdict | None) -> None:
        await self._service.keys.note(
            self._tenant.credential, verdict, self._asked, self._is_doubted
        )
        if verdict == "accepted":
            self._is_doubted = False
            self._show()

    async def _unique_id(self, given: str) -> str:
        """Returns a chat completion's id, with a suffix if the tenant has been given it before."""
        for id in (given, with_suffix(given)):
            if id not in self._claims:
                self._claims[id] = await self._service.episodes.claim(self.turn, id)
            if self._claims[id]:
                break
        return id

    def _show(self) -> None:
        if self._unshown:
            self._service.figures.show(self._tenant.name, *self._unshown)
            self._unshown = None
