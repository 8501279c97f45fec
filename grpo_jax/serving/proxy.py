"""Answers a request from memory, or relays the upstream's reply and listens to it."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import replace

from grpo_jax.reuse.handover import Attempts
from grpo_jax.serving.http import Incoming, Refused, Reply, Upstream
from grpo_jax.serving.overhearing import overheard, peek
from grpo_jax.serving.responses_wire import OURS, ResponsesWire
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.serving.turn import Turn
from grpo_jax.serving.wire import Fields, Heard, Wire, reply_with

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
                    turn.hear(Heard(body["id"], message))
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
