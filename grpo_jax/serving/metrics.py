"""Prometheus metrics. No label names a tenant, a model or anything else that a caller chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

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
