"""Builds the judge that a config names."""

import functools
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.clients.costs import Cached, Metered
from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.stages.pointwise_judges import GradingJudge, LikelihoodJudge, VerdictJudge
from grpo_jax.stages.ruler import Judge
from grpo_jax.stages.ruler_listwise import ListwiseJudge
from grpo_jax.tasks.suite import Suite, cache_dir
from grpo_jax.text import require_unmasked
from grpo_jax.training import evaluation, policy
from grpo_jax.types import InputError, LanguageModel


class Judges:
    """Provides a config's judges. They share one model, which is loaded when first needed."""

    def __init__(self, config: ConfigDict) -> None:
        self._config, self._settings = config, config.reward.judge
        self._local: LocalModel | None = None

    @property
    def relative(self) -> Judge:
        """Returns RULER's judge, which compares the attempts in a group."""
        local = LikelihoodJudge if self._settings.scoring == "likelihood" else VerdictJudge
        kind = ListwiseJudge if self._settings.base_url else local
        return kind(self.model, self._settings.rubric)

    def assessor(self, suite: Suite) -> evaluation.Assess:
        """Returns the scorer for evaluations: the verifier, or a judge with absolute scores."""
        if suite.verify:
            return evaluation.by_verifier(suite.verify)
        kind = GradingJudge if self._settings.base_url else VerdictJudge
        return evaluation.by_judge(kind(self.model, self._settings.rubric))

    async def idle(self) -> None:
        """Waits until a local judge has stopped, as it does soon after its calls are cancelled."""
        if self._local:
            await self._local.idle()

    @functools.cached_property
    def model(self) -> Metered:
        """Returns the judge's model, which counts its calls and tokens."""
        return Metered(self.cache)

    @functools.cached_property
    def cache(self) -> Cached:
        """Returns the judge's model behind the cache of its replies, `judgements.sqlite`."""
        config, judge = self._config, self._settings
        model: LanguageModel
        if judge.base_url:
            require_unmasked(config, "reward.judge.base_url")
            model = OpenAIChat(judge.model, judge.base_url, judge.api_key_env)
            identity = [judge.model, judge.base_url]
        else:
            model = self._local = policy.load_judge(config)
            identity = [judge.model, model.sampler.decoder.dtype.name]
        files = sorted(Path(judge.model).expanduser().glob("*.safetensors"))  # If it is a folder.
        identity += [file.stat().st_mtime_ns for file in files]
        return Cached(model, identity, Path(cache_dir(config)) / "judgements.sqlite")


def for_suite(config: ConfigDict, suite: Suite) -> ConfigDict:
    """Returns `config` with the suite's rubric as its default, and RULER if nothing else scores."""
    given = {"reward.judge.rubric": config.reward.judge.rubric or suite.rubric}
    if suite.verify is None:
        if config.reward.weights.verifier or config.reuse.queries:
            raise InputError(
                "reward.weights.verifier and reuse.queries need references or reward functions."
            )
        given["reward.weights.ruler"] = config.reward.weights.ruler or 1.0
        given["reward.weights.verifier"] = 0.0
    scored = config.copy_and_resolve_references()
    scored.update_from_flattened_dict(given)
    return scored
