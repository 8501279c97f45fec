"""Answers an HTTP request from memory or from the upstream, and relays any other."""

import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from grpo_jax.reuse.credentials import verdict_of
from grpo_jax.reuse.handover import Attempts, Provider
from grpo_jax.serving import stored_responses
from grpo_jax.serving.call import HttpCall
from grpo_jax.serving.chat_wire import Fields, Wire, peek, reply_with
from grpo_jax.serving.http import Incoming, ProxyError, Reply, Upstream, memory_failed
from grpo_jax.serving.messages_wire import MessagesAttempts, MessagesWire
from grpo_jax.serving.responses_wire import (
    OURS,
    ResponsesWire,
    response_named,
    responses_needed,
    spell_out,
)
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenant

_CLIENT_LEFT = 499
_OTHER_ROUTE = {"x-reuse-action": "bypass", "x-reuse-reason": "other_route"}
_MEMORY_FAILED = {"x-reuse-action": "bypass", "x-reuse-reason": "memory_failed"}


class Proxy:
    """Produces the reply to each request. Leaving a method's block ends the upstream call."""

    def __init__(self, service: Service, upstream: Upstream) -> None:
        self._service, self._upstream = service, upstream

    @contextlib.asynccontextmanager
    async def complete(
        self, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> AsyncIterator[Reply]:
        """Answers a request for a completion, from memory or from the upstream."""
        if isinstance(wire, ResponsesWire) and OURS.encode() in incoming.body:
            if (full := await self._spelled_out(tenant, fields)) is None:
                cause = "The Response that this refers to cannot be read just now. Send it again."
                yield memory_failed(cause).reply_to(incoming).with_headers(_MEMORY_FAILED)
                return
            if full is not fields:
                fields, incoming = full, replace(incoming, body=json.dumps(full).encode())
        call, status = HttpCall(self._service, wire, tenant, incoming, fields), _CLIENT_LEFT
        await call.begin()
        episode = call.turn.round.episode
        try:
            async with contextlib.AsyncExitStack() as stack:
                if body := await call.decide():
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

    async def _spelled_out(self, tenant: Tenant, fields: Fields) -> Fields | None:
        """Returns a request without our Responses' ids, or None if the store cannot be read."""
        try:
            needed = responses_needed(fields)
        except Exception:  # What is malformed is the provider's to refuse.
            return fields
        try:
            finding = (stored_responses.find, self._service.reuse.store, tenant.name, needed)
            kept = await self._service.ledger_workers.run(*finding) if needed else {}
            return spell_out(fields, kept)
        except Exception:
            return None

    async def _stored_response(self, tenant: Tenant, incoming: Incoming) -> Reply | None:
        """Retrieves or deletes one of the tenant's Responses. Any other request gives None."""
        if (id := response_named(incoming)) is None:
            return None
        store, keys = self._service.reuse.store, self._service.keys

        def answer() -> Reply | None:
            if not (kept := stored_responses.find(store, tenant.name, [id]).get(id)):
                return None
            standing = keys.admit(tenant.credential)
            if incoming.method == "DELETE":
                stored_responses.delete(store, tenant.name, id)
            elif standing != "accepted":
                cause = "The provider has not accepted this key lately. Ask for a completion first."
                raise ProxyError(403, "key_unconfirmed", cause)
            return kept.answer(incoming)

        try:
            return await self._service.ledger_workers.run(answer)
        except ProxyError as refused:
            return refused.reply_to(incoming)
        except Exception:
            return memory_failed().reply_to(incoming)
