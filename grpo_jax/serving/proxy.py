"""Answers a request from memory, or relays the upstream's reply and listens to it."""

import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from grpo_jax.clients.openai_wire import error_status
from grpo_jax.reuse.handover import Attempts
from grpo_jax.serving.chat_wire import ChatWire, EventReader, Fields, ParsedReply, Wire, reply_with
from grpo_jax.serving.http import BrokenStream, Incoming, Refused, Reply, Upstream
from grpo_jax.serving.responses_wire import OURS, ResponsesWire
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.serving.turn import Turn

# MERGED: Reads the upstream's reply while it is relayed. One that cannot be read is still relayed.

_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")


async def peek(reply: Reply) -> tuple[Reply, int | None, str]:
    """Reads just enough of a reply to see whether it is an error, which may be inside a 200.

    Returns the same reply to relay, the error's status or None, and the text that was read.
    """
    rest, read, events = _chunks(reply), bytearray(), EventReader()
    is_stream, is_broken = reply.status == 200 and _is_stream(reply), False
    data: Any = None
    try:
        async for chunk in rest:
            read += chunk
            if is_stream and (data := next(filter(_has_news, list(events.feed(chunk))), None)):
                break
        if not is_stream:
            data = json.loads(read)
    except BrokenStream:
        is_broken = True
    except (ValueError, AttributeError):
        pass

    async def again() -> AsyncIterator[bytes]:
        yield bytes(read)
        if is_broken:
            raise BrokenStream
        async for chunk in rest:
            yield chunk

    status = reply.status if reply.status != 200 else _error_status(data)
    text = json.dumps(data) if is_stream else read.decode(errors="replace")
    return replace(reply, body=again()), status, text


async def overheard(reply: Reply, wire: Wire, turn: Turn) -> Reply:
    """Returns the same reply, and tells `turn` what it says.

    The one change is to a chat completion's id that the tenant has been given before. It gets a
    suffix, so that a rating reaches the right episode.
    """
    if reply.status == 401:
        await turn.refuse_key()
    if reply.status != 200:
        return reply
    if _is_stream(reply):
        chunks = _chunks(reply)
        chunks = _with_own_id(chunks, turn) if isinstance(wire, ChatWire) else chunks
        return replace(reply, body=_overheard_stream(chunks, wire, turn))
    try:
        body = b"".join([chunk async for chunk in _chunks(reply)])
    except BrokenStream:
        return Refused(502, "upstream_broke_off", "The upstream's reply was cut short.").reply
    with contextlib.suppress(Exception):
        await _note_key(data := json.loads(body), turn)
        heard = wire.read(data)
        if isinstance(wire, ChatWire) and (id := await _own_id(heard.id, turn)) != heard.id:
            heard, body = replace(heard, id=id), json.dumps(data | {"id": id}).encode()
        await turn.overhear(heard)
    return replace(reply, body=body)


async def _overheard_stream(
    chunks: AsyncIterator[bytes], wire: Wire, turn: Turn
) -> AsyncIterator[bytes]:
    events, listener, is_readable = EventReader(), wire.listener(), True

    async def read(chunk: bytes) -> None:
        nonlocal is_readable
        try:
            for event in events.feed(chunk) if is_readable else ():
                await _note_key(event, turn)
                if heard := listener.hear(event):
                    await turn.overhear(heard)
        except Exception:
            is_readable = False
            turn.hear(None)

    async for chunk in chunks:
        await read(chunk)
        yield chunk
    await read(b"\n\n")  # Some servers leave out the last event's blank line.


async def _with_own_id(chunks: AsyncIterator[bytes], turn: Turn) -> AsyncIterator[bytes]:
    """Yields a chat stream, with a new id in each chunk if its own has been given before."""
    rest, given, own = b"", "", ""
    async for chunk in chunks:
        if given and own == given:
            yield chunk
            continue
        *lines, rest = (rest + chunk).split(b"\n")
        for i, line in enumerate(lines):
            if event := _event_with_id(line):
                given = given or str(event["id"])
                own = own or await _own_id(given, turn)
                if own != given:
                    lines[i] = f"data: {json.dumps(event | {'id': own})}".encode()
        passed = b"".join(line + b"\n" for line in lines)
        if given and own == given:
            passed, rest = passed + rest, b""
        yield passed
    yield rest


def _event_with_id(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, AttributeError):
        if line.startswith(b"data:") and (event := json.loads(line[5:])).get("id"):
            return event
    return None


async def _own_id(given: str, turn: Turn) -> str:
    if not given or await turn.claim(given):
        return given
    return f"{given}-{secrets.token_hex(12)}"


async def _note_key(data: Any, turn: Turn) -> None:
    """Reads the verdict on the key from a 200, which may hold an error or a gateway's own page."""
    if (status := _error_status(data)) == 401:
        await turn.refuse_key()
    elif status is None and data.keys() & {"choices", "output", "response"}:
        turn.accept_key()


def _error_status(data: Any) -> int | None:
    is_event = isinstance(data, dict) and data.get("type") == "response.failed"
    return error_status(data["response"] if is_event else data)


def _has_news(event: Fields) -> bool:
    return event.get("type") not in _OPENING_EVENTS and (
        event.get("choices") != [] or "error" in event
    )


def _is_stream(reply: Reply) -> bool:
    return "text/event-stream" in dict(reply.headers).get("content-type", "")


async def _chunks(reply: Reply) -> AsyncIterator[bytes]:
    if isinstance(reply.body, bytes):
        yield reply.body
    else:
        async for chunk in reply.body:
            yield chunk


# MERGED: Answers a request from memory, or relays the upstream's reply and listens to it.

_CLIENT_LEFT = 499


class Proxy:
    def __init__(self, service: Service, upstream: Upstream) -> None:
        self._service, self._upstream, self._responses = service, upstream, service.responses

    @contextlib.asynccontextmanager
    async def complete(
        self, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> AsyncIterator[Reply]:
        keeps_state = isinstance(wire, ResponsesWire)
        if keeps_state and OURS.encode() in incoming.body:
            with contextlib.suppress(Exception):  # The agent must not fail for want of its memory.
                await self._service.drop_forgotten()
        with contextlib.suppress(Exception):  # What is malformed is the provider's to refuse.
            full = self._responses.spell_out(tenant.name, fields) if keeps_state else fields
            if full is not fields:
                fields, incoming = full, replace(incoming, body=json.dumps(full).encode())
        turn, status = Turn(self._service, wire, tenant, incoming, fields), _CLIENT_LEFT
        await turn.begin()
        try:
            async with contextlib.AsyncExitStack() as call:
                if message := await turn.decide():
                    body = wire.write(fields, message)
                    body = body if keeps_state else turn.provider.with_placeholders(body)
                    turn.hear(ParsedReply(body["id"], message))
                    if keeps_state and (origin := turn.episode.origin):
                        self._responses.keep(tenant.name, origin, fields, body, len(incoming.body))
                    reply = reply_with(wire, fields, body)
                else:
                    attempts = Attempts(turn.provider, fields, wire.history)
                    reply = await call.enter_async_context(self._ask(incoming, attempts))
                    reply = await overheard(reply, wire, turn)
                status = reply.status
                ours = {"x-trajectory-id": turn.episode.id, "x-reuse-action": turn.action}
                yield reply.with_headers(ours)
        finally:
            turn.end(status)

    @contextlib.asynccontextmanager
    async def other_route(self, tenant: Tenant, incoming: Incoming) -> AsyncIterator[Reply]:
        """Relays any other request. Its success says nothing of the key, which it may not need."""
        if ours := await self._stored_response(tenant, incoming):
            yield ours
            return
        self._service.metrics.bypasses.labels("other_route").inc()
        async with self._upstream.open(incoming) as reply:
            self._service.metrics.requests.labels("bypass", reply.status).inc()
            if reply.status == 401:
                await self._service.keys.refuse(tenant.credential)
            yield reply.with_headers({"x-reuse-action": "bypass"})

    @contextlib.asynccontextmanager
    async def _ask(self, incoming: Incoming, attempts: Attempts) -> AsyncIterator[Reply]:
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
        except Refused as refused:
            return refused.reply
        except Exception:
            return Refused(503, "memory_failed", "The memory cannot be read just now.").reply
        if standing != "accepted" and incoming.method != "DELETE":
            cause = "The provider has not accepted this key lately. Ask for a completion first."
            return Refused(403, "key_unconfirmed", cause).reply
        return self._responses.answer(tenant.name, incoming)
