"""Rates episodes: from a caller's feedback, or by a judge for those that get none."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Any

import pydantic

from grpo_jax.clients.costs import Metered
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import UNRATED, trajectory_of
from grpo_jax.reuse.ratings import covered
from grpo_jax.reuse.tracking import EpisodeState
from grpo_jax.serving import drafts
from grpo_jax.serving.chat_wire import Fields
from grpo_jax.serving.episodes import alias_of, round_of
from grpo_jax.serving.http import ProxyError, memory_failed
from grpo_jax.serving.ledger import Ledger, Receipt
from grpo_jax.serving.service import Service
from grpo_jax.serving.tenants import Tenant
from grpo_jax.stages.pointwise_judges import GradingJudge
from grpo_jax.stages.ruler import transcribe
from grpo_jax.text import masked
from grpo_jax.types import InputError, LanguageModel, ModelError, Task

_AT_ONCE = 8
_IDLE_SECONDS, _MAX_PAUSE = 0.5, 300
_LEASE_SECONDS = 600  # For which the other processes leave an episode to the one that judges it.
# After an outage, other processes may still be writing the turns that they had meanwhile.
_CATCH_UP_SECONDS = 10
_SECOND_LOOK_SECONDS = 1.0  # A server may have been slow for another process alone.

_log = logging.getLogger(__name__)


class _Feedback(pydantic.BaseModel, strict=True):
    id: str = pydantic.Field(
        min_length=1,
        validation_alias=pydantic.AliasChoices(
            "trajectory_id", "id", "completion_id", "conversation_id"
        ),
    )
    reward: float = pydantic.Field(ge=0, le=1)


async def take_feedback(service: Service, tenant: Tenant, fields: Fields | None) -> dict[str, Any]:
    """Rates a round or a whole conversation, and returns only once the rating is on disk.

    `stored` is false in the result if there was nothing in it to remember. Raises `ProxyError`:
    401 for a refused key, 404 for an unknown or forgotten id, 409 for an id that names several
    Responses or conversations, 422 for a wrong body, and 503 if the rating could not be stored.
    """
    try:
        given = _Feedback.model_validate(fields)
    except pydantic.ValidationError:
        form = '{"trajectory_id": a trajectory\'s or a completion\'s id, "reward": from 0 to 1}'
        raise ProxyError(422, "invalid_feedback", f"The body must be {form}.") from None
    names = (given.id, ["conversation", given.id], ["repeated", given.id])
    aliases = [alias_of(tenant.name, name) for name in names]
    try:
        await service.episodes.backlog.catch_up(given.id, aliases)
        rating = (_rate, service, tenant, given, aliases)
        if not (receipts := await service.workers.run(*rating)) and not service.reuse.store.file:
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
            receipts = await service.workers.run(*rating)
        if receipts and service.reuse.store.file:
            await service.disk_workers.run(_sync_file, service.reuse.store)
    except ProxyError:
        raise
    except Exception as error:
        _log.warning("Feedback could not be stored: %r", error)
        raise _not_stored() from None
    if not receipts:
        raise _not_stored() if _is_catching_up(service) else _unknown(tenant)
    if is_stored := any(receipt.entry for receipt in receipts):
        service.metrics.feedback.labels("caller").inc()
    return {"trajectory_id": receipts[-1].episode, "stored": is_stored}


def _rate(service: Service, tenant: Tenant, given: _Feedback, aliases: list[str]) -> list[Receipt]:
    """Stores a rating, and returns the receipts that it went to. It waits for the database.

    A server has it on disk by then. A file needs `_sync_file`.
    """
    service.keys.admit(tenant.credential)  # A rating may come long after the last call.
    if not (receipts := _receipts(service.ledger, tenant.name, given.id, aliases)):
        return []
    reuse, last = service.reuse, receipts[-1]
    if _is_catching_up(service) and not last.is_answered and last.replied < service.recovered_at:
        raise _not_stored()  # A later turn may be on its way, and would take the rated one's place.
    service.ledger.mark_rated(last)
    for receipt in receipts:
        drafts.promote(reuse.store, receipt)
    with contextlib.nullcontext() if reuse.store.file else reuse.store.durably():
        for receipt in receipts:
            if not receipt.entry:
                continue
            try:
                reuse.feedback(receipt.entry, given.reward)
            except InputError:
                if reuse.store.holds(receipt.entry):  # So the fault is the store's.
                    raise
                if receipt is last:  # It has been forgotten, or evicted.
                    raise _unknown(tenant) from None
    return receipts


def _sync_file(store: Store) -> None:
    """Returns once all the commits so far to an SQLite store are on disk."""
    with store.durably():
        pass


def _receipts(ledger: Ledger, tenant: str, id: str, aliases: list[str]) -> list[Receipt]:
    """Returns the receipts that a rating of this id goes to, with its own round's last.

    The id is a completion's, a trajectory's or the caller's own for a conversation.
    """
    found = ledger.find(aliases)
    completion, conversation, repeated = map(found.get, aliases)
    if repeated:
        cause = "Several replies or conversations have this id. Rate by x-trajectory-id."
        raise ProxyError(409, "repeated_id", cause)
    if completion and completion.episode != id:  # Format 1 has an alias for a trajectory's id too.
        return [completion]
    stored = ledger.rounds(tenant, conversation.episode if conversation and not completion else id)
    by_round = {round_of(receipt, EpisodeState(receipt.episode)): receipt for receipt in stored}
    return [by_round[round] for round in covered(by_round)] if stored else []


def _is_catching_up(service: Service) -> bool:
    return time.time() - service.recovered_at < _CATCH_UP_SECONDS


def _not_stored() -> ProxyError:
    return memory_failed("The rating was not stored. Send it again.")


def _unknown(tenant: Tenant) -> ProxyError:
    cause = "This credential has no trajectory with that id."
    if names := ", ".join(tenant.unknown_headers):
        cause += f" These count as part of it, unless --harmless_headers names them: {names}."
    return ProxyError(404, "unknown_trajectory", cause)


class BackgroundJudge:
    """Rates the episodes that have no rating after `delay` seconds. It never replaces one."""

    def __init__(
        self, model: LanguageModel, name: str, rubric: str = "", delay: float = 60
    ) -> None:
        self._model, self._name, self._delay = model, name, delay
        self._grader = GradingJudge(model, rubric)  # It learns how many tokens the model needs.

    async def work(self, service: Service) -> None:
        """Judges episodes until it is cancelled."""
        service.has_judge, pause = True, _IDLE_SECONDS
        while True:
            try:
                now, due = time.time(), []
                if service.reuse.rollout != "off" and not service.breaker.is_open:
                    taking = (now - self._delay, _AT_ONCE, now + _LEASE_SECONDS)
                    due = await service.later.run(service.ledger.take_unjudged, *taking)
                if not due:
                    await asyncio.sleep(_IDLE_SECONDS)
                    continue
                # Repeats share an entry, which the first of them rates for all.
                distinct = {receipt.entry: receipt for receipt in due}.values()
                judging = (self._judge(service, receipt) for receipt in distinct)
                for outcome in await asyncio.gather(*judging, return_exceptions=True):
                    if isinstance(outcome, Exception):
                        raise outcome
                pause = _IDLE_SECONDS
            except Exception as error:
                pause = min(2 * pause, _MAX_PAUSE)
                cause = masked(str(error))
                _log.warning("The judge failed, and goes on in %.0f s: %s", pause, cause)
                await asyncio.sleep(pause)

    async def _judge(self, service: Service, receipt: Receipt) -> None:
        run, id = service.later.run, str(receipt.entry)
        await run(drafts.promote, service.reuse.store, receipt)
        record = await run(service.reuse.store.get, id)
        if record and record.entry.kind == UNRATED:
            model, trajectory = Metered(self._model), trajectory_of(record.entry)
            task = Task(id, next(m.content for m in trajectory.messages if m.role == "user"))
            judge = replace(self._grader, model=model)
            (judgement,) = await judge(task, [transcribe(task, trajectory)], 0)
            for usage in model.usages:
                service.accounts.add_judgement(receipt.tenant, receipt.mode, self._name, usage)
            if judgement.score is None:
                # A judge that never replied may yet. Meanwhile the others get their turn.
                await run(service.ledger.mark_judged, receipt, not model.usages)
                raise ModelError("it gave no verdict" if model.usages else "it did not reply")
            await run(service.reuse.feedback, id, judgement.score, True)
            service.metrics.feedback.labels("judge").inc()
        await run(service.ledger.mark_judged, receipt)
