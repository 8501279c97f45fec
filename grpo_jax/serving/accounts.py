"""What memory has saved for each tenant, or in shadow would have, and what it got wrong."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from grpo_jax.clients.costs import Price, Prices
from grpo_jax.reporting import intervals
from grpo_jax.serving.ledger import Ledger, Mode
from grpo_jax.types import Usage

# MERGED: What memory has saved for each tenant, or in shadow would have, and what it got wrong.

_MAX_MODELS = 1000
_RECENT = 0.05  # The weight of the latest call in a running mean.


class Size(NamedTuple):
    """Of a model call, in characters."""

    read: int
    written: int


@dataclass
class _Rates:
    """How a model has lately behaved. A call that was saved is priced by these."""

    seconds: float = 0.0
    read: float = 0.25  # Tokens for each character.
    written: float = 0.25
    timed: int = 0
    metered: int = 0


class Accounts:
    """Amounts gather here, until `take` hands them over for the ledger."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._rates: dict[str, _Rates] = {}
        self._pending: dict[tuple[str, str, str], float] = collections.defaultdict(float)

    def count(self, tenant: str, mode: str, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._pending[tenant, mode, name] += max(amount, 0)  # A server may say -1 tokens.

    def take(self) -> dict[tuple[str, str, str], float]:
        taken, self._pending = self._pending, collections.defaultdict(float)
        return taken

    def observe(self, model: str, size: Size, usage: Usage, seconds: float) -> None:
        if model not in self._rates and len(self._rates) >= _MAX_MODELS:
            return
        rates = self._rates.setdefault(model, _Rates())
        rates.timed += 1
        rates.seconds += (seconds - rates.seconds) * max(1 / rates.timed, _RECENT)
        if usage.prompt_tokens > 0:
            rates.metered += 1
            weight = max(1 / rates.metered, _RECENT)
            rates.read += (usage.prompt_tokens / size.read - rates.read) * weight
            rates.written += (
                usage.completion_tokens / max(size.written, 1) - rates.written
            ) * weight

    def saved(
        self, tenant: str, mode: Mode, model: str, size: Size, usage: Usage, seconds: float | None
    ) -> None:
        """In shadow the call was made after all, so its `usage` and `seconds` may be known."""
        rates = self._rates.get(model, _Rates())
        if usage.prompt_tokens <= 0:
            usage = Usage(round(size.read * rates.read), round(size.written * rates.written))
        self._priced(tenant, mode, "saved", model, usage)
        self.count(tenant, mode, saved_seconds=rates.seconds if seconds is None else seconds)

    def judged(self, tenant: str, mode: Mode, model: str, usage: Usage) -> None:
        self._priced(tenant, mode, "judge", model, usage)

    def _priced(self, tenant: str, mode: Mode, what: str, model: str, usage: Usage) -> None:
        amounts = {
            f"{what}_calls": 1,
            f"{what}_tokens": usage.prompt_tokens + usage.completion_tokens,
            f"{what}_money": self._prices.get(model, Price(0, 0)).of(usage),
        }
        self.count(tenant, mode, unpriced_calls=model not in self._prices, **amounts)


def report(ledger: Ledger, tenant: str) -> dict[str, Any]:
    """See docs/proxy.md."""
    tallies = ledger.tallies(tenant)
    bypasses = {reason: int(count) for reason, count in tallies.get("bypass", {}).items()}
    modes = {mode: _net(tallies[mode]) for mode in ("live", "shadow") if mode in tallies}
    return modes | {"bypasses": bypasses}


def _net(tallies: Mapping[str, float]) -> dict[str, Any]:
    found = collections.defaultdict(float, tallies)
    counts = ("calls", "audits", "judge_calls", "checked", "wrong", "wrong_calls", "unpriced_calls")
    net: dict[str, Any] = {name: int(found[name]) for name in counts}
    net |= {
        f"{n}_saved": int(found[f"saved_{n}"] - found[f"judge_{n}"]) for n in ("calls", "tokens")
    }
    net["money_saved"] = found["saved_money"] - found["judge_money"]
    net["seconds_saved"] = found["saved_seconds"] - found["deciding_seconds"]
    if net["checked"]:
        net["error"], *net["error_interval"] = intervals.wilson(net["wrong"], net["checked"])
    return net


# MERGED: Prometheus metrics. No label names a tenant, a model or anything else that a caller chose.

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.15, 0.5, 2, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"grpo_jax_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"grpo_jax_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests, by what reuse did.", "action", "status")
        self.bypasses = counter("bypasses", "Requests that were passed through.", "reason")
        self.feedback = counter("feedback", "Ratings that were stored.", "source")
        self.tallies = counter("tally", "The sums behind the status page.", "mode", "name")
        self.deciding = histogram("deciding_seconds", "Time taken to decide on a turn.")
        self.upstream = histogram("upstream_seconds", "Time taken by the upstream's replies.")
        self.trainings = Gauge("grpo_jax_trainings", "Trainings that ended.", registry=registry)
        meaning = "The percentage of episodes that memory may serve; -1 is off."
        self.rollout = Gauge("grpo_jax_rollout_percent", meaning, registry=registry)
