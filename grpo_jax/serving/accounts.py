"""Counts what memory has saved each tenant (or in shadow would have) and what it got wrong."""

import collections
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector

from grpo_jax.clients.costs import Price, Prices
from grpo_jax.reporting import intervals
from grpo_jax.reuse import Mode, reasons
from grpo_jax.serving.ledger import Ledger
from grpo_jax.types import Usage

if TYPE_CHECKING:  # `grpo-jax rollout` reads the report without JAX.
    from grpo_jax.reuse.tracking import Exchange

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # Where several workers keep their metrics.

_MAX_MODELS = 1000
_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.15, 0.5, 2, 10, 60)
_MIN_WEIGHT = 0.05  # The weight of the latest call in a running mean.


@dataclass
class _Rates:
    """Holds how a model has lately behaved, from which a saved call is priced."""

    seconds: float = 0.0
    read: float = 0.25  # Tokens for each character.
    written: float = 0.25
    timed: int = 0
    metered: int = 0

    def update(self, read: int, written: int, usage: Usage, seconds: float) -> None:
        """Takes in a call that read and wrote so many characters."""
        self.timed += 1
        self.seconds += (seconds - self.seconds) * max(1 / self.timed, _MIN_WEIGHT)
        if usage.prompt_tokens > 0:
            self.metered += 1
            weight = max(1 / self.metered, _MIN_WEIGHT)
            self.read += (usage.prompt_tokens / read - self.read) * weight
            self.written += (usage.completion_tokens / max(written, 1) - self.written) * weight


class Accounts:
    """Gathers amounts until `take` hands them over for the ledger."""

    def __init__(self, prices: Prices, metrics: "Metrics") -> None:
        self._prices, self._metrics = prices, metrics
        self._counter = functools.cache(metrics.tallies.labels)
        self._rates: dict[str, _Rates] = {}
        self._pending: dict[tuple[str, str, str], float] = collections.defaultdict(float)

    def count(self, tenant: str, mode: str, **amounts: float) -> None:
        """Adds to a tenant's tallies."""
        for name, amount in amounts.items():
            self._pending[tenant, mode, name] += max(amount, 0)  # A server may say -1 tokens.
            if mode in ("live", "shadow"):
                counter = self._counter(mode, name)
                if amount > 0:
                    counter.inc(amount)

    def take(self) -> dict[tuple[str, str, str], float]:
        """Returns the amounts by tenant, mode and name, and starts again from nothing."""
        taken, self._pending = self._pending, collections.defaultdict(float)
        return taken

    def add_exchange(
        self, tenant: str, exchange: "Exchange", read: int, deciding: float, seconds: float
    ) -> None:
        """Counts a turn whose request had `read` bytes, and whose reply took `seconds`."""
        mode, decision, reply = exchange.episode.mode, exchange.decision, exchange.reply
        is_audit = decision.code == "audit"
        self.count(tenant, mode, calls=1, audits=is_audit, deciding_seconds=deciding)
        self.count(tenant, "reason", **{decision.code: 1})
        self._metrics.reasons.labels(decision.code).inc()
        self._metrics.deciding.observe(deciding)
        if reply is None:
            return
        written = len(reply.content) + sum(len(c.name + c.arguments) for c in reply.tool_calls)
        model, usage, share = exchange.request.model, reply.usage, 1.0
        rates = self._rates.get(model) or _Rates()
        if decision.message:
            seconds = rates.seconds  # What the model would have taken.
            if decision.code == reasons.LOOK_UP:  # Wasted reads save no call.
                share = decision.chance or 0.0
                self.count(tenant, mode, look_ups=1, reads=len(reply.tool_calls))
        else:
            self._metrics.upstream.observe(seconds)
            if model in self._rates or len(self._rates) < _MAX_MODELS:
                self._rates.setdefault(model, rates).update(read, written, usage, seconds)
        if decision.message or exchange.is_shadowed:
            if usage.prompt_tokens <= 0:  # Only in shadow can it be known.
                usage = Usage(round(read * rates.read), round(written * rates.written))
            self._priced(tenant, mode, "saved", model, usage, share)
            self.count(tenant, mode, saved_seconds=share * seconds)

    def add_judgement(self, tenant: str, mode: Mode, model: str, usage: Usage) -> None:
        """Counts the cost of one of the judge's calls."""
        self._priced(tenant, mode, "judge", model, usage)

    def _priced(
        self, tenant: str, mode: Mode, what: str, model: str, usage: Usage, share: float = 1.0
    ) -> None:
        amounts = {
            f"{what}_calls": share,
            f"{what}_tokens": share * (usage.prompt_tokens + usage.completion_tokens),
            f"{what}_money": share * self._prices.get(model, Price(0, 0)).of(usage),
        }
        self.count(tenant, mode, unpriced_calls=model not in self._prices, **amounts)


def report(ledger: Ledger, tenant: str) -> dict[str, Any]:
    """Returns a tenant's `bypasses`, its `reasons` for not serving, and its figures.

    `live` and `shadow` each have these:

    - `calls`, `audits`, `judge_calls`: the turns that memory considered, those that it sent to the
      model as a check, and the judge's calls.
    - `calls_saved`, `tokens_saved`, `money_saved`: less the judge's. An audited turn saves nothing.
      A live hit was never sent, so its tokens and time are estimated from its length and that
      model's recent calls. `unpriced_calls` had no price.
    - `look_ups`, `reads`: the turns that were look-ups, and their calls. Each such turn counts as
      saving a call with the chance that was predicted for it.
    - `seconds_saved`: less the time spent deciding, on every turn.
    - `checked`, `wrong`, `error`, `error_interval`: episodes with a turn that was compared, those
      in which one differed, and their share with its 95% interval.
    - `wrong_calls`: those that differed in a call. The rest differed in the answer, which may be
      only its wording.
    """
    tallies = ledger.tallies(tenant)
    bypasses = {reason: int(count) for reason, count in tallies.get("bypass", {}).items()}
    modes = {mode: _net(tallies[mode]) for mode in ("live", "shadow") if mode in tallies}
    # Format 1 counted later rounds as the bypass "follow_up", for which no advice holds now.
    current = {reason: count for reason, count in bypasses.items() if reason != "follow_up"}
    commonest = reasons.commonest(tallies.get("reason", {}) | current)
    return modes | {"bypasses": bypasses, "reasons": commonest}


def _net(tallies: Mapping[str, float]) -> dict[str, Any]:
    found = collections.defaultdict(float, tallies)
    counts = ("calls", "audits", "judge_calls", "checked", "wrong", "wrong_calls", "unpriced_calls")
    net: dict[str, Any] = {name: int(found[name]) for name in (*counts, "look_ups", "reads")}
    net |= {
        f"{n}_saved": int(found[f"saved_{n}"] - found[f"judge_{n}"]) for n in ("calls", "tokens")
    }
    net["money_saved"] = found["saved_money"] - found["judge_money"]
    net["seconds_saved"] = found["saved_seconds"] - found["deciding_seconds"]
    net["checked"] = max(net["checked"], net["wrong"])  # A trim may fall between the two counts.
    if net["checked"]:
        net["error"], *net["error_interval"] = intervals.wilson(net["wrong"], net["checked"])
    return net


class Metrics:
    """Holds the Prometheus metrics. No label names a tenant or anything that a caller chose."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = functools.partial(Counter, namespace="grpo_jax", registry=registry)
        gauge = functools.partial(Gauge, namespace="grpo_jax", registry=registry)
        histogram = functools.partial(
            Histogram, namespace="grpo_jax", registry=registry, buckets=_BUCKET_SECONDS
        )

        self.requests = counter("requests", "Requests, by what reuse did.", ["action", "status"])
        self.bypasses = counter("bypasses", "Requests that were passed through.", ["reason"])
        self.reasons = counter("reasons", "Turns that memory decided on, by why.", ["reason"])
        self.feedback = counter("feedback", "Ratings that were stored.", ["source"])
        self.tallies = counter("tally", "The sums behind the status page.", ["mode", "name"])
        self.deciding = histogram("deciding_seconds", "Time taken to decide on a turn.")
        self.upstream = histogram("upstream_seconds", "Time taken by the upstream's replies.")
        summed = functools.partial(gauge, multiprocess_mode="sum")
        self.trainings = summed("trainings", "Trainings of an adapter that ended.")
        self.lookup_trainings = summed("lookup_trainings", "The same for look-ups.")
        meaning = "1, or 0 while the database is down or slow."
        self.ready = gauge("ready", meaning, multiprocess_mode="livemin")
        meaning = "The percentage of episodes that memory may serve; -1 is off."
        self.rollout = gauge("rollout_percent", meaning, multiprocess_mode="livemostrecent")

    def text(self) -> bytes:
        """Returns the metrics for Prometheus. With several workers, they are those of all."""
        if METRICS_FOLDER not in os.environ:
            return generate_latest(self.registry)
        MultiProcessCollector(shared := CollectorRegistry())
        return generate_latest(shared)
