"""The reuse engine, which decides who writes each turn and remembers what comes of it.

A front end that sees one request at a time (the proxy, `MemoryClient`) calls

    round = conversations.follow(thread)
    exchange = reuse.begin(request, round.episode, provider, round)
    reply = reuse.resolve(exchange).message or ask_the_model(exchange.example)
    exchange.on_reply(reply)
    reuse.compare(exchange)
    reuse.learn(exchange)
    reuse.feedback(reuse.record_exchange(exchange), reward)

One that holds whole trajectories (a run's trial, the benchmarks) calls `decide` at each turn and
`record` at the end, which take the same steps. Those measure whole turns against the error budget,
so they get no look-ups and no examples.
"""

import collections
import functools
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from grpo_jax.memory.forgetting import WasForgotten
from grpo_jax.memory.recent import Recent
from grpo_jax.memory.store import Store
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET, WASTE_BUDGET, Rollout, priority, read_rollout
from grpo_jax.reuse.choice import (
    has_adapter,
    leaves_room_for_lookup,
    obstacle_to,
    whole_turn,
    with_lookup,
)
from grpo_jax.reuse.crossing import may_be_invented
from grpo_jax.reuse.episodes import (
    FAILURE,
    SUCCESS,
    UNRATED,
    Redact,
    Stored,
    guarded,
    partition_key,
    rated,
    schemas_of,
    to_entry,
    trajectory_of,
)
from grpo_jax.reuse.examples import example_for
from grpo_jax.reuse.handover import Provider, new_call_id
from grpo_jax.reuse.lookups.conversation import Lookup
from grpo_jax.reuse.lookups.pool import Lookups
from grpo_jax.reuse.policy import ReusePolicy, fit_policy
from grpo_jax.reuse.policy.pool import LearnerPool
from grpo_jax.reuse.prompt_values import PromptValues
from grpo_jax.reuse.ratings import check_reward, retire_on_failure
from grpo_jax.reuse.reasons import LOOK_UP
from grpo_jax.reuse.recall import Decision, Neighbour, Offer, declined
from grpo_jax.reuse.requests import Bypass, ChatRequest
from grpo_jax.reuse.tracking import EpisodeState, Exchange, Round
from grpo_jax.types import Entry, InputError, Message, Tool, Trajectory

_MAX_UNRECORDED = 10_000  # Episodes that `decide` has seen and `record` has not.
_COUNTS = (
    *("replay", "adapt", LOOK_UP, "regenerate", "audit", "shadow"),
    *("audits_wrong", "audited_repeats", "model_disagreed", "checked", "wrong", "wrong_calls"),
)


class Reuse:
    """Serves turns from a store, and learns from the episodes that are recorded in it.

    It runs no tools, so every result that it sees is fresh. Threads may share it.

    Args:
      error_budget: the share of reused episodes that may get a wrong turn.
      waste_budget: the share of look-ups' reads that may be wasted. 0 turns look-ups off.
      examples: shows the model the nearest successful conversation.
      audit_rate: the share of episodes that go to the model even if memory could serve them.
      rollout: the percentage of episodes that memory may serve, or "shadow" or "off".
      reuse_unrated: counts the model's own episodes as successes until they are rated.
      redact: takes each text and returns what may be stored.
      seed: fixes the policy's training, and which episodes `decide` audits.
      background: learns in a thread. Without it `feedback` waits, and a stream is reproducible.
      fit: trains the policy. Ablations replace it.
    """

    def __init__(
        self,
        store: Store,
        *,
        error_budget: float = ERROR_BUDGET,
        waste_budget: float = WASTE_BUDGET,
        examples: bool = False,
        audit_rate: float = AUDIT_RATE,
        rollout: str | float = 100,
        reuse_unrated: bool = False,
        redact: Redact | None = None,
        seed: int = 0,
        background: bool = True,
        fit: Callable[..., ReusePolicy] = fit_policy,
    ) -> None:
        shares = {"error budget": error_budget, "waste budget": waste_budget}
        for name, share in (shares | {"audit rate": audit_rate}).items():
            if not 0 <= share <= 1:
                raise InputError(f"The {name} is a share from 0 to 1, not {share}.")
        if redact is not None and not callable(redact):
            raise InputError(f"redact is a function from text to text, not {redact!r}.")
        self.store, self.error_budget, self.audit_rate = store, error_budget, audit_rate
        self.waste_budget, self.shows_examples = waste_budget, examples
        self.rollout: Rollout = read_rollout(rollout)
        self.reuse_unrated, self.redact = reuse_unrated, redact and guarded(redact)
        fit = functools.partial(fit, error_budget=error_budget, seed=seed)
        self._learners = LearnerPool(store, fit, error_budget, background)
        self._random = random.Random(seed)
        self.lookups = Lookups(
            store,
            waste_budget=waste_budget,
            audit_rate=audit_rate,
            seed=seed,
            background=background,
        )
        self._lock, self._rating = threading.Lock(), threading.Lock()
        # By partition and query: an episode of `decide`'s, and its turns that await a comparison.
        self._unrecorded = Recent[tuple[EpisodeState, list[Exchange]]](_MAX_UNRECORDED)
        self._counts, self._erasures = collections.Counter[str](), store.erasures

    @property
    def trusts_unrated(self) -> bool:
        """Returns whether unrated episodes count as successes.

        They do in full shadow too, where nothing is served and the report should need no ratings.
        """
        return self.reuse_unrated or self.rollout == 0

    def begin(
        self,
        request: ChatRequest,
        episode: EpisodeState,
        provider: Provider | None = None,
        round: Round | None = None,
    ) -> Exchange:
        """Returns the exchange for an episode's next request. Raises `Bypass` if reuse is off.

        Frameworks drop a forced `tool_choice` after its call, but it is still the same round. So
        the choice in the first request of `round` selects the partition of all its turns.
        """
        if self.rollout == "off":
            raise Bypass("off")
        context, round = dict(request.context), round or Round(episode)
        choice = context.pop("tool_choice", "")
        if round.tool_choice is None:
            round.tool_choice = choice
        if round.tool_choice:
            context["tool_choice"] = round.tool_choice
        if episode.since is None:
            episode.since = self.store.forgets
        if context != request.context:
            request = replace(request, context=context)
        if not episode.partition:
            episode.partition = partition_key(context, request.prompt, request.tools, request.model)
        return Exchange(request, episode, provider)

    def resolve(self, exchange: Exchange, key_is_accepted: bool = True) -> Decision:
        """Decides who writes the exchange's reply. The decision has a `message` if memory does."""
        request, episode = exchange.request, exchange.episode
        with priority.urgent(), self.store.as_of_now():
            offer = self._offer(request) if key_is_accepted else Offer(declined("key_unconfirmed"))
            lookup = self._look_up(exchange, offer)
            decision = self._settle(exchange, with_lookup(offer, lookup, request))
            if lookup and decision.code == LOOK_UP:
                self.lookups.note_served(request, episode.id, lookup)
            if self.shows_examples and not decision.message and episode.mode == "live":
                kinds = (SUCCESS, UNRATED) if self.reuse_unrated else (SUCCESS,)
                exchange.example = example_for(request, episode, self.store, kinds, key_is_accepted)
        return decision

    def learn(self, exchange: Exchange) -> None:
        """Lets look-ups learn from the model's reply, whether or not it is ever rated."""
        request, reply, episode = exchange.request, exchange.reply, exchange.episode
        if reply is None or exchange.is_learned or not self._may_look_up(request):
            return
        exchange.is_learned = True
        with self.store.as_of_now():
            if not episode.check_forgotten(self.store, exchange.text):
                self.lookups.observe(
                    request, reply, episode.id, partition=episode.partition, entries=episode.entries
                )

    def compare(self, exchange: Exchange) -> frozenset[str]:
        """Compares the model's reply with the turn that memory withheld, and counts the result.

        Returns those of "checked", "wrong" and "wrong_calls" that are new for the episode. Only
        the first call with a whole reply has an effect.
        """
        with self._lock:
            offer, reply, episode = exchange.withheld, exchange.reply, exchange.episode
            if offer is None or reply is None:
                return frozenset()
            exchange.withheld = None
        if offer.decision.code == LOOK_UP:  # Reads answer to the waste budget.
            return frozenset()
        found, proposed = {"checked"}, offer.decision.proposed
        if not offer.check(reply):
            has_calls = reply.tool_calls or (proposed and proposed.tool_calls)
            found |= {"wrong", "wrong_calls"} if has_calls else {"wrong"}
        with self._lock:
            if exchange.decision.audit:
                is_repeat = offer.decision.chance is None
                self._counts["audited_repeats"] += is_repeat
                self._counts["model_disagreed" if is_repeat else "audits_wrong"] += "wrong" in found
            new = frozenset(found - episode.findings)
            episode.findings |= new
            self._counts.update(new)
        return new

    def record_exchange(self, exchange: Exchange) -> str | None:
        """Stores the round as this exchange's reply ends it, and returns the entry's id.

        Returns None if there is no whole reply, or if a forget covers the episode. A reply is
        stored only once, since a second time would count as the model giving it again.
        """
        with exchange.storing, self.store.as_of_now():
            if (reply := exchange.reply) is None:
                return None
            earlier, id = exchange.stored or (None, None)
            if earlier is None or replace(earlier, usage=reply.usage) != reply:
                id = self._record_unless_forgotten(exchange.request, reply, exchange.episode)
                exchange.stored = (reply, id)
            return id

    def decide(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> Decision:
        """Decides who writes the next turn of a conversation that `record` will be given.

        `model` and `context` scope the memory, as do the system prompt and the tools.
        """
        request = ChatRequest(tuple(messages), tuple(tools), model, context or {})
        with priority.urgent(), self.store.as_of_now():
            offer = self._offer(request)
        episode, to_compare = self._episode_by_query(offer)
        decision = self._settle(exchange := Exchange(request, episode), offer)
        if exchange.withheld:
            to_compare.append(exchange)
        return decision

    def record(
        self,
        trajectory: Trajectory,
        model: str,
        context: Mapping[str, str] | None = None,
        since: int | None = None,
    ) -> str:
        """Stores an episode that has ended, and returns its id.

        Call it once for each reply, since a second call counts as the model giving it again.
        `since` is `Store.forgets` as it was when the episode began. If a later forget covers the
        episode, this raises `WasForgotten`.
        """
        entry = to_entry(trajectory, context or {}, model, None, self.redact)
        self.note_given_twice(entry)
        self.store.add(entry, since=since)
        with self._lock:
            _, to_compare = self._unrecorded.pop((entry.partition, entry.query), (None, []))
        recorded = Stored(entry).episode if to_compare else None
        for exchange in to_compare:
            so_far = exchange.withheld and exchange.withheld.so_far
            if recorded and so_far and recorded.next_turn(so_far) is not None:
                exchange.reply = trajectory.turns[len(so_far.steps)]
                self.compare(exchange)
        return entry.id

    def feedback(self, id: str, reward: float, only_unrated: bool = False) -> None:
        """Rates a stored episode. A 1 makes it reusable, and anything else retires it.

        The latest rating stands, unless `only_unrated` is set.
        """
        check_reward(reward)
        with self.store.as_of_now():
            with self._rating:
                if (record := self.store.get(id)) is None:
                    raise InputError(f"The memory has no episode with the id {id!r}.")
                if only_unrated and record.entry.kind in (SUCCESS, FAILURE):
                    return
                entry = rated(record.entry, reward)
                if_kind = record.entry.kind if only_unrated else None
                is_stored = entry == record.entry or self.store.replace(entry, if_kind)
                if only_unrated and not is_stored:  # Another process has just rated it.
                    return
            stored = Stored(entry)
            learner = self._learners.get(entry.partition, stored.schemas, self.trusts_unrated)
            if entry.kind != SUCCESS:
                retire_on_failure(learner, stored, reward)

    def prepare(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        model: str,
        context: Mapping[str, str] | None = None,
    ) -> None:
        """Starts to learn from what is stored for requests like this, ahead of the first."""
        partition = partition_key(context or {}, PromptValues(messages), tools, model)
        self._learners.get(partition, schemas_of(tools), self.trusts_unrated)

    def explain(self, decision: Decision, partition: str, query: str) -> Decision:
        """Returns the decision with the nearest stored queries, which serving does not look up."""
        hits = self.store.search(partition, SUCCESS, query, 5)
        found = (Neighbour(hit.entry.id, hit.entry.query, hit.similarity) for hit in hits)
        return replace(decision, neighbours=tuple(found))

    def source_of(self, decision: Decision) -> tuple[Message, ...]:
        """Returns the stored conversation that a turn was served from, if it is still there."""
        record = self.store.get(decision.source)
        return trajectory_of(record.entry).conversations[0].messages if record else ()

    def drop_forgotten(self) -> None:
        """Drops cached state after any process has deleted entries."""
        erasures = self.store.erasures
        with self._lock:
            if erasures == self._erasures:
                return
            self._erasures = erasures
            self._unrecorded.clear()
        self._learners.drop_forgotten()
        self.lookups.drop_forgotten()

    def stats(self) -> dict[str, int]:
        """Returns the counts since it was opened, which `MemoryClient.stats` describes."""
        counts = {name: self._counts[name] for name in _COUNTS}
        return counts | {"drifts": sum(learner.drifts for learner in self._learners)}

    def trainings(self) -> int:
        """Returns how many times this process has trained an adapter."""
        return self._learners.trainings

    def wait(self) -> None:
        """Returns once learning has caught up with all that is stored."""
        self._learners.wait()
        self.lookups.wait()

    def close(self, wait: bool = True) -> None:
        """Closes the store. With `wait`, a training under way ends and is saved first."""
        self.lookups.close(wait)
        self._learners.close(wait)
        self.store.close()

    def _offer(self, request: ChatRequest) -> Offer:
        """Returns the whole turn that a repeat or the adapter has, in a first round only."""
        self.drop_forgotten()
        return whole_turn(request, self._learners, self.trusts_unrated)

    def _may_look_up(self, request: ChatRequest) -> bool:
        return self.waste_budget > 0 and any(tool.replayable for tool in request.tools)

    def _look_up(self, exchange: Exchange, offer: Offer) -> Lookup | None:
        """Returns what look-ups make of a turn for which memory has no whole turn, if they may."""
        if not (leaves_room_for_lookup(offer) and self._may_look_up(exchange.request)):
            return None
        asks = functools.partial(has_adapter, offer)
        return self.lookups.propose(exchange.request, exchange.episode.id, asks)

    def _settle(self, exchange: Exchange, offer: Offer) -> Decision:
        """Serves, withholds or declines an offer, and counts the decision."""
        decision, episode = offer.decision, exchange.episode
        episode.mode = "live" if self._is_live(episode, offer) else "shadow"
        if episode.is_audited is None:
            episode.is_audited = episode.draw("audit") < self.audit_rate
        # Once a turn is audited, so is the rest of its episode. Look-ups draw their own audits.
        episode.is_audited |= decision.audit
        is_audit = episode.is_audited and decision.code != LOOK_UP
        counted_as = "audit" if decision.code == "audit" else "regenerate"
        if decision.action != "regenerate" and (proposed := decision.proposed):
            if obstacle := obstacle_to(proposed, exchange):
                decision = declined(obstacle)
            elif is_audit or episode.mode == "shadow":
                counted_as, why = ("audit", "an audit") if is_audit else ("shadow", "in shadow")
                reason = f"{why}; it could {decision.action}: {decision.reason}"
                decision = replace(decision, action="regenerate", reason=reason, audit=is_audit)
                decision, exchange.withheld = replace(decision, code=counted_as), offer
            else:
                counted_as = LOOK_UP if decision.code == LOOK_UP else decision.action
                decision = self._serve(exchange, decision, proposed)
        with self._lock:
            self._counts[counted_as] += 1
        exchange.decision = decision
        return decision

    def _is_live(self, episode: EpisodeState, offer: Offer) -> bool:
        """Returns whether the rollout lets memory serve this offer.

        An offer that was made in shadow stays there, even if the rollout has since begun.
        """
        is_presumed = offer.learner and offer.learner.trusted.unrated and not self.reuse_unrated
        percent = 0 if (rollout := self.rollout) == "off" else rollout
        return 100 * episode.draw("rollout") < percent and not is_presumed

    def _serve(self, exchange: Exchange, decision: Decision, proposed: Message) -> Decision:
        if decision.source:
            self.store.note_use(decision.source)
            exchange.episode.add_entry(decision.source)
        calls = (replace(call, id=new_call_id()) for call in proposed.tool_calls)
        message = replace(proposed, tool_calls=tuple(calls), action=decision.action)
        if provider := exchange.provider:
            provider.note_served(message)
            if provider.seen is None:
                provider.presume_from(self.source_of(decision))
        return replace(decision, message=message)

    def _episode_by_query(self, offer: Offer) -> tuple[EpisodeState, list[Exchange]]:
        """Finds or begins one of `decide`'s episodes, which have only their query to know them by.

        Such an episode has no stable id either, so its audit is drawn from the seeded generator.
        """
        if offer.learner is None or offer.so_far is None:
            return EpisodeState(is_audited=False), []
        key, is_first = (offer.learner.partition, offer.so_far.query), not offer.so_far.steps
        with self._lock:
            if is_first or key not in self._unrecorded:
                draws = is_first and not offer.decision.audit
                is_audited = draws and self._random.random() < self.audit_rate
                self._unrecorded.keep(key, (EpisodeState(is_audited=is_audited), []))
            return self._unrecorded[key]

    def _record_unless_forgotten(
        self, request: ChatRequest, reply: Message, episode: EpisodeState
    ) -> str | None:
        if episode.check_forgotten(self.store, (request, reply)):
            return None
        try:
            id = self.record(request.ended_by(reply), request.model, request.context, episode.since)
        except WasForgotten:
            episode.is_forgotten = True
            return None
        episode.add_entry(id)
        if self._may_look_up(request):
            self.lookups.link(episode.id, id)
        return id

    def note_given_twice(self, entry: Entry) -> None:
        """Marks a stored answer that may have been invented, if the model has given it again."""
        if entry.kind != UNRATED or not self.store.holds(entry.id):
            return
        stored = Stored(entry)
        if not (stored.episode and may_be_invented(stored.episode, stored.prompt)):
            return
        with self._rating:
            first = self.store.get(entry.id)
            if first and not first.entry.payload.get("given_twice"):
                payload = {**first.entry.payload, "given_twice": True}
                self.store.replace(replace(first.entry, payload=payload), first.entry.kind)
