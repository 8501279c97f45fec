"""Supervised fine-tuning on demonstrations, with the learner that GRPO uses."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace

import optax
from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.evaluation import Assess
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import SFT
from grpo_jax.models.chat import ChatFormat
from grpo_jax.models.decoder import Weights
from grpo_jax.recipes.remote import remote_demonstrations
from grpo_jax.reporting.progress import progress
from grpo_jax.tasks.suite import DemonstrationKind, Suite
from grpo_jax.trainee import LanguageTrainee, Trainee, learn
from grpo_jax.types import InputError, Trajectory

_log = logging.getLogger(__name__)


async def fine_tune(
    config: ConfigDict,
    trainee: Trainee,
    suite: Suite,
    assess: Assess,
    kind: str,
    trainable: Weights,
) -> Weights:
    if not isinstance(trainee, LanguageTrainee):
        raise InputError(f"{config.method} trains no model. Set warm_start.demonstrations=0.")
    if kind == "remote":
        shown = await remote_demonstrations(config, suite, assess)
    else:
        shown = await _written_by_rule(config, suite, "correct" if kind == "correct" else "format")
    if not (shown := [episode for episode in shown if episode.turns]):
        raise InputError("The model writes in no demonstration. Set warm_start.demonstrations=0.")
    demonstrations = [tokenized(trainee.model.chat, episode) for episode in shown]
    fitting = [episode for episode in demonstrations if fits(episode, config.model.context)]
    if not fitting:
        raise InputError(f"No demonstration fits model.context={config.model.context}.")
    if len(fitting) < len(shown):
        _log.warning("%d demonstrations are longer than the context.", len(shown) - len(fitting))
    trainee.stop_acting()
    return imitate(config, trainee.learner, fitting, trainable, f"SFT on {kind} demonstrations")


async def _written_by_rule(
    config: ConfigDict, suite: Suite, kind: DemonstrationKind
) -> list[Trajectory]:
    if suite.demonstrate is None:
        raise InputError(
            "No rule can demonstrate these tasks. Set warm_start.kind=remote, or"
            " warm_start.demonstrations=0."
        )
    seed = seeds.derive(config.seed, "warm start")
    return [
        await suite.demonstrate(suite.train[i % len(suite.train)], kind, seed + i)
        for i in range(config.warm_start.demonstrations)
    ]


def fits(shown: Trajectory, context: int) -> bool:
    return all(len(m.tokens.prompt + m.tokens.ids) <= context for m in shown.turns if m.tokens)


def tokenized(chat: ChatFormat, shown: Trajectory) -> Trajectory:
    conversations = tuple(map(chat.tokenize, shown.conversations))
    return replace(shown, conversations=conversations, advantage=1.0)


def imitate(
    config: ConfigDict,
    learner: Learner,
    demonstrations: Sequence[Trajectory],
    trainable: Weights,
    name: str,
) -> Weights:
    settings = config.warm_start
    rng, size = random.Random(seeds.derive(config.seed, "warm start")), settings.batch_size
    epochs = [rng.sample(demonstrations, len(demonstrations)) for _ in range(settings.epochs)]
    batches = [epoch[i : i + size] for epoch in epochs for i in range(0, len(epoch), size)]

    schedule = optax.linear_schedule(settings.learning_rate, 0, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    learner = replace(
        learner, optimizer=optimizer, objective=SFT, updates_per_batch=1, minibatches=1
    )
    state = learner.init(trainable)
    with progress(name, len(batches)) as advance:
        for batch in batches:
            state, metrics = learn(learner, state, batch)
            advance(note=f"loss {metrics['loss']:.3f}")
            if metrics["skipped_updates"]:
                _log.warning("An SFT update was not finite, and was skipped.")
    return state.trainable
