"""Answers a request from memory, or relays the upstream's reply and listens to it."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from grpo_jax.clients.openai_wire import error_status
from grpo_jax.serving.http import BrokenStream, Incoming, Refused, Reply, Upstream
from grpo_jax.serving.responses_wire import OURS, ResponsesWire
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.serving.turn import Turn
from grpo_jax.serving.wire import EventReader, Fields, Heard, Wire, reply_with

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
                    turn.hear(Heard(body["id"], message))
                    if keeps_state and (origin := turn.episode.origin):
                        self._responses.keep(tenant.name, origin, fields, body, len(incoming.body))
                    reply = reply_with(wire, fields, body)
                else:
                    reply = await call.enter_async_context(self._upstream.open(incoming))
                    reply = await _overheard(reply, wire, turn) if reply.status == 200 else reply
                    if reply.status == 401:
                        await turn.refuse_key()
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


async def _overheard(reply: Reply, wire: Wire, turn: Turn) -> Reply:
    """The same reply. One that cannot be read is relayed all the same, and not remembered."""
    if "text/event-stream" in dict(reply.headers).get("content-type", ""):
        return replace(reply, body=_overheard_stream(reply, wire, turn))
    try:
        body = b"".join([chunk async for chunk in _chunks(reply)])
    except BrokenStream:
        return Refused(502, "upstream_broke_off", "The upstream's reply was cut short.").reply
    with contextlib.suppress(Exception):
        await _note_key(data := json.loads(body), turn)
        turn.hear(wire.read(data))
    return replace(reply, body=body)


async def _overheard_stream(reply: Reply, wire: Wire, turn: Turn) -> AsyncIterator[bytes]:
    events, listener, is_readable = EventReader(), wire.listener(), True
    async for chunk in _chunks(reply):
        try:
            for event in events.feed(chunk) if is_readable else ():
                await _note_key(event, turn)
                if heard := listener.hear(event):
                    turn.hear(heard)
        except Exception:
            is_readable = False
            turn.hear(None)
        yield chunk


async def _note_key(data: Any, turn: Turn) -> None:
    """Reads the verdict on the key from a 200, which may hold an error or a gateway's own page."""
    if (status := error_status(data)) == 401:
        await turn.refuse_key()
    elif status is None and data.keys() & {"choices", "output", "response"}:
        turn.accept_key()


async def _chunks(reply: Reply) -> AsyncIterator[bytes]:
    if isinstance(reply.body, bytes):
        yield reply.body
    else:
        async for chunk in reply.body:
            yield chunk
