"""Says why a training step had no gradient, and stops a run in which no step has had one.

A step learns from the differences between the rewards of attempts at one task. When there are
none, the attempts themselves show the cause: they were not scored, hit a limit, called no tool, or
simply earned the same. Each cause comes with the setting that removes it.

All that is remembered lies in `Progress`, so a resumed run says what an uninterrupted one would.
"""

import collections
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ml_collections import ConfigDict

from grpo_jax.text import clip, masked, printable
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import Group, InputError, Trajectory

_NO_GRADIENT = "No gradient."
_COMMON = 0.25  # A cause is named if it explains this share of the attempts that did not succeed.
_QUOTED_CHARS = 200

_log = logging.getLogger(__name__)


class CannotLearn(InputError):
    """Reports a run that was stopped because none of its first steps had a gradient."""


class Cause(NamedTuple):
    """Holds what a step showed, and what to change. The advice is the same at every step."""

    finding: str
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    """Reviews the steps of a run that trains a language model.

    Attributes:
      config: the run's settings, whose values the advice quotes.
      has_demonstrations: whether the suite can write demonstrations by rule.
    """

    config: ConfigDict
    has_demonstrations: bool = False

    def review(
        self, at: Progress, groups: Sequence[Group], metrics: Mapping[str, float]
    ) -> Progress:
        """Returns the progress after a step, with a warning if it had no gradient for a new cause.

        The step at which the run must stop always gets one, which `stop_if_hopeless` quotes.
        """
        if self.has_gradient(groups, metrics):
            return at
        at = replace(at, steps_without_gradient=at.steps_without_gradient + 1)
        is_solved = metrics.get("success") == 1 and not metrics.get("skipped_updates")
        if is_solved and self.config.grpo.guidance and not self.is_hopeless(at):
            return at  # That is what guidance aims at.
        causes = self.causes(groups, metrics)
        is_new = any(all(cause.advice not in said for said in at.warnings) for cause in causes)
        if not (is_new or self.is_hopeless(at)):
            return at
        return warn(at, " ".join([_NO_GRADIENT, *(" ".join(cause) for cause in causes)]))

    def is_hopeless(self, at: Progress) -> bool:
        """Returns whether `grpo.stop_without_gradient` steps have passed, and none had one."""
        return 0 < self.config.grpo.stop_without_gradient <= at.steps_without_gradient == at.step

    def stop_if_hopeless(self, at: Progress, workdir: object) -> None:
        """Raises `CannotLearn`, with the latest diagnosis, if the run is hopeless."""
        if not self.is_hopeless(at):
            return
        found = [said.partition(_NO_GRADIENT)[2] for said in at.warnings if _NO_GRADIENT in said]
        raise CannotLearn(
            f"None of the first {at.step} steps had a gradient, so the run has stopped."
            f"{''.join(found[-1:])}\nThe run is saved, and `grpo-jax show {workdir} --step=last` "
            "prints its attempts. Make the change in a new workdir, or go on here as it is with "
            "--config.grpo.stop_without_gradient=0."
        )

    def has_gradient(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> bool:
        """Returns whether a step moved the weights by anything but the KL's pull to the start."""
        grpo = self.config.grpo
        if not 0 < metrics.get("gradient_norm", 0) < math.inf:
            return False
        if not grpo.kl or grpo.loss or metrics.get("guided_groups"):
            return True
        attempts = (attempt for group in groups for attempt in group.trajectories)
        return any(t.reward if grpo.variant == "ppo" else t.advantage for t in attempts)

    def causes(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> list[Cause]:
        """Returns why a step with these groups had no gradient, the commonest cause first."""
        by_task = [x for group in groups for x in zip(*group.chains, *group.dropped, strict=True)]
        attempts = [attempt for some in by_task for attempt in some]
        rewards = [[t.reward for t in some if t.reward is not None] for some in by_task]
        if metrics.get("skipped_updates"):
            advice = "Lower optimizer.learning_rate, or set model.dtype=float32."
            return [Cause("The update was skipped, because it was not finite.", advice)]
        if not attempts:
            return [Cause("The stages left no attempt.", "Check grpo.stages.")]
        if not any(attempt.turns or attempt.status != "answered" for attempt in attempts):
            advice = "Have it send its requests to endpoint.base_url, with endpoint.api_key."
            return [Cause("The agent never asked the model anything.", advice)]
        unscored = sum(attempt.reward is None for attempt in attempts)
        if 2 * unscored > len(attempts) or (unscored and max(map(len, rewards)) < 2):
            return [self._unscored(attempts, unscored, metrics)]
        if any(some and max(some) - min(some) > 1e-6 for some in rewards):
            return [self._ignored()]
        failed = [t for t in attempts if t.reward is not None and not t.rewards.get("success")]
        if not failed:
            advice = "Put harder tasks in data.path, or check that the reward fails a wrong answer."
            return [Cause(f"{_same_reward(rewards)} All of them succeeded.", advice)]
        counts = collections.Counter(kind for t in failed for kind in self._obstacles(t))
        least = min(_COMMON * len(failed), max(counts.values()))
        return [
            self._tied(by_task, rewards) if kind == "tied" else self._blocked(kind, n, attempts)
            for kind, n in counts.most_common()
            if n >= least
        ]

    @property
    def _warm_start(self) -> str:
        """Returns the setting that gives this suite demonstrations."""
        return "warm_start.demonstrations" if self.has_demonstrations else "warm_start.path"

    def _obstacles(self, attempt: Trajectory) -> list[str]:
        """Returns what kept an attempt from succeeding. "tied" stands for nothing in particular."""
        written = [turn.usage.completion_tokens for turn in attempt.turns if turn.truncated]
        if attempt.status not in ("answered", "truncated", "gave_up"):
            kind = str(attempt.status)
        elif written:  # A turn that is cut short of its own limit has met the context's.
            kind = "truncated" if written[-1] >= self.config.agent.max_tokens else "out_of_context"
        elif attempt.status == "truncated":
            kind = "truncated"
        elif _ignores_tools(attempt):
            kind = "no_call"
        elif attempt.results and all(result.is_error for result in attempt.results):
            kind = "tool_errors"
        else:
            return ["tied"]
        # A reward that pays even this attempt is itself a reason for the tie.
        return [kind, "tied"] if (attempt.reward or 0) > 0 else [kind]

    def _blocked(self, kind: str, count: int, attempts: Sequence[Trajectory]) -> Cause:
        """Returns the cause for an obstacle that `count` of the attempts met."""
        agent, share = self.config.agent, f"{count} of {len(attempts)} attempts"
        errors = [result.content for t in attempts for result in t.results if result.is_error]
        quoted = f" The commonest result was {_commonest(errors)}." if errors else ""
        match kind:
            case "truncated":
                thinking = ", or set agent.thinking_budget or agent.thinking=false" * agent.thinking
                return Cause(
                    f"{share} were cut off in the middle of a turn.",
                    f"Raise agent.max_tokens from {agent.max_tokens}{thinking}.",
                )
            case "out_of_context":
                has_results = any(attempt.results for attempt in attempts)
                shorter = ", or have the tools return less" * has_results
                return Cause(
                    f"{share} were cut off because they ran out of context.",
                    f"Raise model.context from {self.config.model.context}{shorter}.",
                )
            case "out_of_turns":
                advice = f"Raise agent.max_turns from {agent.max_turns}."
                if 2 * len(errors) > sum(len(attempt.results) for attempt in attempts):
                    finding = f"{share} ran out of turns, and most tool calls failed.{quoted}"
                    return Cause(finding, f"{_advice_on_errors(self.config)} {advice}")
                return Cause(f"{share} ran out of turns before they answered.", advice)
            case "no_call":
                never = not any(attempt.tool_calls for attempt in attempts)
                finding = f"{share} answered without calling a tool."
                return Cause(
                    f"The model never calls a tool: {finding}" if never else finding,
                    "Set model.name to a model that calls tools, tell it to in the system prompt, "
                    f"or show it how with {self._warm_start}.",
                )
            case "tool_errors":
                finding = f"In {share}, every tool call failed.{quoted}"
                return Cause(finding, _advice_on_errors(self.config))
        notes = [t.notes["error"].strip() for t in attempts if "error" in t.notes]
        last_lines = [note.rpartition("\n")[2] for note in notes]
        limit = "data.tool_seconds" if self.config.data.openenv else "data.agent_seconds"
        return Cause(
            f"{share} failed, most with {_commonest(last_lines)}.",
            f"Fix what their trajectories' note `error` shows. If it is too slow, raise {limit}.",
        )

    def _tied(self, by_task: Sequence[Sequence[Trajectory]], rewards: list[list[float]]) -> Cause:
        """Returns the cause for attempts that nothing held back, and that still earned the same."""
        config = self.config
        if all(len({_written(attempt) for attempt in some}) == 1 for some in by_task):
            return Cause(
                f"{_same_reward(rewards)} The attempts at each task were identical.",
                f"Raise agent.temperature from {config.agent.temperature:g}.",
            )
        scorer = "the judge (reward.judge.rubric)" if config.reward.weights.ruler else "the reward"
        return Cause(
            _same_reward(rewards),
            f"Check that {scorer} tells a better attempt from a worse one. If it does, the model "
            f"must sometimes succeed: raise grpo.group_size from {config.grpo.group_size}, add "
            f"easier tasks, or give it demonstrations with {self._warm_start} or grpo.guidance.",
        )

    def _unscored(
        self, attempts: Sequence[Trajectory], count: int, metrics: Mapping[str, float]
    ) -> Cause:
        """Returns the cause for a step in which `count` of the attempts got no reward."""
        share = f"{count} of {len(attempts)} attempts"
        if not metrics.get("judge/failures"):
            return Cause(
                f"{share} were not scored: their reward was None.",
                "Have the functions in REWARDS, and any of grpo.stages, give a number wherever "
                "they can. A wrong answer should get a low one, not None.",
            )
        reasons = [t.notes.get("ruler", "") for t in attempts if "ruler" not in t.rewards]
        judge = self.config.reward.judge
        settings = "base_url, reward.judge.api_key_env" if judge.base_url else "context"
        return Cause(
            f"{share} were not scored, because the judge failed: {_commonest(reasons)}.",
            f"Check reward.judge.{settings} and reward.judge.model with `grpo-jax judge`.",
        )

    def _ignored(self) -> Cause:
        """Returns the cause for a step whose rewards differ, and whose gradient is 0 regardless."""
        names = [f"grpo.{x}" for x in ("advantage", "stages", "loss") if self.config.grpo[x]]
        return Cause(
            "The attempts' rewards differ, but the loss does not depend on them.",
            f"Check {' and '.join(names or ['method'])}.",
        )


def note_cut_results(config: ConfigDict, at: Progress, groups: Sequence[Group]) -> Progress:
    """Adds a step's cut tool results to the run's count, and warns of the first."""
    chains = (chain for group in groups for chain in (*group.chains, *group.dropped))
    cut = [len(x.whole) for chain in chains for t in chain for x in t.messages if x.whole]
    if cut and not at.cut_results:
        at = warn(
            at,
            f"data.result_chars={config.data.result_chars} cut {len(cut)} of this step's tool "
            f"results, the longest from {max(cut)} characters. Rewards see them whole, but the "
            "model does not. If it needs the rest, raise that setting and model.context.",
        )
    return replace(at, cut_results=at.cut_results + len(cut))


def warn(at: Progress, warning: str) -> Progress:
    """Logs a warning about the latest step, and returns the progress with it for the summary."""
    said = f"Step {at.step}: {warning}"
    _log.warning("%s", said)
    return replace(at, warnings=[*at.warnings, said])


def _ignores_tools(attempt: Trajectory) -> bool:
    """Returns whether an attempt was offered tools, and ended on its own words with no call.

    An environment that takes a text as an action has the last word.
    """
    offered = [said.messages for said in attempt.conversations if said.tools and said.messages]
    return not attempt.tool_calls and any(said[-1].role == "assistant" for said in offered)


def _same_reward(rewards: list[list[float]]) -> str:
    values = sorted({f"{some[0]:.3g}" for some in rewards if some}, key=float)
    if len(values) == 1:
        return f"Every attempt earned the same reward, {values[0]}."
    span = f"from {values[0]} to {values[-1]}"
    return f"The attempts at each task all earned the same reward ({span}, by task)."


def _advice_on_errors(config: ConfigDict) -> str:
    return (
        "Fix the tool, or its description if the model calls it wrongly. If it timed out, raise "
        f"data.tool_seconds from {config.data.tool_seconds:g}."
    )


def _commonest(texts: Sequence[str]) -> str:
    """Returns the commonest of some texts that others wrote, quoted and safe to print."""
    ((text, _),) = collections.Counter(texts or [""]).most_common(1)
    return f'"{printable(clip(masked(text), _QUOTED_CHARS))}"'


def _written(attempt: Trajectory) -> tuple[object, ...]:
    """Returns what the model wrote in an attempt, without the ids of its calls."""
    return tuple(
        (turn.reasoning, turn.content, *((call.name, call.arguments) for call in turn.tool_calls))
        for turn in attempt.turns
    )
