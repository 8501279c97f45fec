"""The metrics that can be read off a step's groups."""

import collections
import statistics
from collections.abc import Mapping, Sequence

from grpo_jax.text import printable
from grpo_jax.types import Group

# metric: (count, out of)
_SHARES = {
    "tied_groups": ("tied_groups", "groups"),
    "judge/failure_rate": ("judge/failures", "judge/judgements"),
    "judge/agreement": ("judge/pairs_agreed", "judge/pairs"),
    "judge/credit_agreement": ("judge/credit_pairs_agreed", "judge/credit_pairs"),
}


def describe(groups: Sequence[Group]) -> dict[str, float]:
    counts: collections.Counter[str] = collections.Counter()
    for group in groups:
        counts.update(group.counts)
    samples = collections.defaultdict(list)
    for episode in (episode for group in groups for episode in group.trajectories):
        for name, value in episode.rewards.items():
            samples[name if name == "success" else f"reward/{name}"].append(value)
        if episode.reward is not None:
            samples["reward/mixed"].append(episode.reward)
        samples["turns"].append(len(episode.turns))
        samples["generated_tokens"].append(episode.generated_tokens)
        samples["answered"].append(episode.status == "answered")
        samples["tool_errors"].append(sum(message.is_error for message in episode.messages))
        for tokens in (turn.tokens for turn in episode.turns if turn.tokens):
            # The mean surprisal of the policy's own samples is an unbiased estimate of its entropy.
            samples["entropy"] += [
                -p for i, p in enumerate(tokens.logprobs) if i not in tokens.forced
            ]
    means = {name: statistics.fmean(values) for name, values in samples.items() if values}
    shares = {name: counts[some] / counts[of] for name, (some, of) in _SHARES.items() if counts[of]}
    return {**counts, **means, **shares}


def headline(metrics: Mapping[str, float]) -> str:
    """Returns a step's success, rewards and share of tied groups on one line."""
    shown = {"success": "success", "reward/mixed": "reward", "tied_groups": "tied_groups"}
    for name in metrics:
        if name.startswith("reward/") and name not in ("reward/mixed", "reward/verifier"):
            shown[name] = printable(name.removeprefix("reward/"))
    found = (f"{label} {metrics[name]:.2f}" for name, label in shown.items() if name in metrics)
    return ", ".join(found)
