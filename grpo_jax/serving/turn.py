"""One request's way through the memory: the decision, the reply, and what is counted of them."""

import contextlib
import logging
import time
from dataclasses import replace
from typing import Any

from grpo_jax.memory.records import digest
from grpo_jax.reuse.engine import Origin
from grpo_jax.reuse.recall import NOT_ALLOWED, STAYS_OUT, Decision, Offer
from grpo_jax.reuse.requests import Bypass, Request, read_request
from grpo_jax.serving.accounts import Size
from grpo_jax.serving.chat_wire import Fields, ParsedReply, Wire
from grpo_jax.serving.episodes import Episode
from grpo_jax.serving.http import Incoming
from grpo_jax.serving.responses_wire import ResponsesWire, with_stored_items
from grpo_jax.serving.service import Noted, Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.types import Message

MAX_BODY = 2**20  # Bytes. Tracing a longer one would take more time than it could save.
_SHOWN_OF_QUERY = 200
_UNCONFIRMED = Decision("regenerate", "the provider has not accepted this key lately")

_log = logging.getLogger(__name__)


class Turn:
    """Follows one request. No method raises.

    Call `begin` and `decide`, then `hear` for memory's reply or `overhear` for the upstream's, and
    always `end`.
    """

    episode: Episode

    def __init__(
        self, service: Service, wire: Wire, tenant: Tenant, incoming: Incoming, fields: Fields
    ) -> None:
        self._service, self._wire, self._tenant = service, wire, tenant
        self._incoming, self._fields = incoming, fields
        self.provider = service.providers.of(
            tenant.name, [incoming.deployment, fields.get("model")]
        )
        self._claims: dict[str, bool] = {}  # By completion id, whether it is this reply's alone.
        self._request: Request | None = None
        self._withheld: Offer | None = None  # What memory could have served.
        self._reply: Message | None = None
        self._noted: Noted | None = None  # Until the key is known to be good.
        self._asked, self._is_accepted = time.time(), False
        self._is_audit, self._deciding = False, 0.0
        self.action, self.reason = "bypass", "unreadable"

    async def begin(self) -> None:
        self._said, self._answered, opening = None, list[str](), None
        with contextlib.suppress(Exception):  # Only the episode's id is lost.
            said, answered = self._wire.thread(self._fields)
            self._said, self._answered = said, list(map(str, answered))
            opening = digest(self._fields.get("instructions") or self._fields["messages"][0])
        link = self._link() if self._answered else None
        self.episode = await self._service.episodes.begin_turn(self._tenant.name, link, opening)
        self._earlier_turn = self.episode.last_turn

    async def decide(self) -> Message | None:
        """The reply, if memory serves it."""
        started, message = time.perf_counter(), None
        try:
            request = self._read()
            decision, self._noted = await self._service.workers.run(self._decide, request)
        except Bypass as bypass:
            self.reason = str(bypass)
        except Exception as error:  # The agent must not fail for want of its memory.
            _log.warning("The memory failed, so the request went upstream: %r", error)
            self.reason, self._withheld = "memory_failed", None
        else:
            self._request = replace(request, context=self._first_context(request))
            self.action, self.reason, message = decision.action, decision.reason, decision.message
            if self._is_accepted:
                self._show()
        self._decided = time.perf_counter()
        self._deciding = self._decided - started
        return message

    def accept_key(self) -> None:
        """Notes that the provider has begun a completion for this request."""
        self._service.keys.accept(self._tenant.credential, self._asked)
        self._show()

    async def refuse_key(self) -> None:
        await self._service.keys.refuse(self._tenant.credential)

    async def claim(self, id: str) -> bool:
        """Returns whether a completion's id is new, in which case it now names this episode."""
        if id not in self._claims:
            self._claims[id] = await self._service.episodes.claim(self.episode, id)
        return self._claims[id]

    async def overhear(self, heard: ParsedReply) -> None:
        self.provider.observe(heard.as_sent)
        if heard.id and not await self.claim(heard.id):
            self._service.episodes.note_repeated(self.episode, heard.id)
            heard = replace(heard, id="")
        self.hear(heard)

    def hear(self, heard: ParsedReply | None) -> None:
        """Before the client has the reply, since its next request may come at once."""
        self._reply, self.episode.last_turn = None, self._earlier_turn
        if self.episode.origin:
            self._service.hold(self.episode.origin)
        if heard is None:
            return
        episodes, episode, reply = self._service.episodes, self.episode, heard.message
        episodes.name(episode, episode.id)  # Of its branches, the id names the last with a reply.
        if heard.id:
            episodes.name(episode, heard.id)
        episode.is_answered = not reply.tool_calls
        if reply.tool_calls:
            episode.awaited = episodes.name(episode, self._link(*(c.id for c in reply.tool_calls)))
        if self._request and not reply.truncated and (reply.content or reply.tool_calls):
            self._reply, episode.last_turn = reply, (self._request, reply)
            # As when live, an episode that memory would have ended costs no judgement.
            is_the_models = self.action == "regenerate" and (self._is_audit or not self._withheld)
            episode.to_judge = self._service.has_judge and is_the_models

    def end(self, status: int) -> None:
        service, episode = self._service, self.episode
        service.episodes.end_turn(episode)
        service.metrics.requests.labels(self.action, status).inc()
        if self._request is None:
            service.metrics.bypasses.labels(self.reason).inc()
            service.accounts.count(episode.tenant, "bypass", **{self.reason: 1})
        else:
            self._count(self._request)
        facts: dict[str, Any] = {"tenant": episode.tenant, "trajectory_id": episode.id}
        facts["status"] = status
        facts |= {"action": self.action, "reason": self.reason}
        if self._tenant.unknown_headers:
            facts["identity_headers"] = self._tenant.unknown_headers
        _log.info("turn", extra={"facts": facts | {"deciding_ms": round(1000 * self._deciding, 1)}})

    def _show(self) -> None:
        if self._noted:
            self._service.note(self._noted)
            self._noted = None

    def _link(self, *calls: str) -> Any:
        """Not the system prompt, which may change at every turn."""
        return [self._fields.get("user"), self._said, sorted([*self._answered, *calls])]

    def _read(self) -> Request:
        if self._service.rollout == "off":
            raise Bypass("off")
        if len(self._incoming.body) > MAX_BODY:
            raise Bypass("too_long")
        try:
            request = read_request(self._wire.as_chat(self._fields), self._service.replayable)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise Bypass("unreadable") from None
        scope = self._tenant.scope(request.context, self._incoming.headers, self._incoming.query)
        if deployment := self._incoming.deployment:
            scope["reuse.deployment"] = deployment
        return replace(request, context=scope)

    def _first_context(self, request: Request) -> dict[str, str]:
        """Frameworks drop a forced `tool_choice` after its call, but it is the same episode."""
        context = dict(request.context)
        choice = context.pop("tool_choice", "")
        if self.episode.tool_choice is None:
            self.episode.tool_choice = choice
        return context | ({"tool_choice": first} if (first := self.episode.tool_choice) else {})

    def _decide(self, request: Request) -> tuple[Decision, Noted | None]:
        reuse, episode = self._service.reuse, self.episode
        context, forgets = self._first_context(request), reuse.store.forgets
        origin = episode.origin = episode.origin or Origin(forgets)
        origin.place(replace(request, context=context))
        standing = self._service.keys.standing(self._tenant.credential, on_route=True)
        self._is_accepted, offer = standing == "accepted", Offer(_UNCONFIRMED)
        if self._is_accepted:
            offer = reuse.offer(request.messages, request.tools, request.model, context)
        episode.mode = "live" if self._service.may_serve(episode, offer) else "shadow"
        decision = offer.decision
        if decision.action != "regenerate" and (proposed := decision.proposed):
            self._is_audit = decision.audit or episode.draw("audit") < reuse.audit_rate
            if not request.allows(proposed):
                decision = NOT_ALLOWED
                self._is_audit = False
            elif proposed.tool_calls and not self.provider.takes_calls:
                decision, self._is_audit = STAYS_OUT, False
            elif self._is_audit or episode.mode == "shadow":
                why = "an audit" if self._is_audit else "in shadow"
                self._withheld = offer
                decision = Decision(
                    "regenerate", f"{why}; it could {decision.action}: {decision.reason}"
                )
        decision = reuse.serve(decision)
        if decision.message:
            origin.add_entry(decision.source)
            self.provider.note_served(decision.message)
            decision = replace(decision, message=self._in_stored_form(request, decision))
        if origin.check(reuse.store, request):
            return decision, None
        query = (reuse.redact(request.query) if reuse.redact else request.query)[:_SHOWN_OF_QUERY]
        about = (episode.tenant, time.time(), episode.id, query)
        return decision, Noted(*about, decision.action, decision.reason, forgets)

    def _in_stored_form(self, request: Request, decision: Decision) -> Message | None:
        message, is_responses = decision.message, isinstance(self._wire, ResponsesWire)
        if message and is_responses:
            stored = self._service.reuse.source_of(decision)
            message = with_stored_items(message, request.messages, stored)
        elif self.provider.seen is None:
            self.provider.presume_from(self._service.reuse.source_of(decision))
        return message

    def _count(self, request: Request) -> None:
        service, episode, reply = self._service, self.episode, self._reply
        accounts, tenant, mode = service.accounts, episode.tenant, episode.mode
        accounts.count(
            tenant, mode, calls=1, audits=self._is_audit, deciding_seconds=self._deciding
        )
        service.metrics.deciding.observe(self._deciding)
        if reply is None:
            return
        written = len(reply.content) + sum(len(c.name + c.arguments) for c in reply.tool_calls)
        call = (request.model, Size(len(self._incoming.body), written), reply.usage)
        if self.action != "regenerate":
            accounts.saved(tenant, mode, *call, None)
            return
        seconds = time.perf_counter() - self._decided
        accounts.observe(*call, seconds)
        service.metrics.upstream.observe(seconds)
        if self._withheld is None:
            return
        if not self._is_audit:
            accounts.saved(tenant, mode, *call, seconds)
        flags = {"checked"}
        if not self._withheld.check(reply):
            proposed = self._withheld.decision.proposed
            has_calls = reply.tool_calls or (proposed and proposed.tool_calls)
            flags |= {"wrong", "wrong_calls"} if has_calls else {"wrong"}
        accounts.count(tenant, mode, **dict.fromkeys(flags - episode.flags, 1))
        episode.flags |= flags
