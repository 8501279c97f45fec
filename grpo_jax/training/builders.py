"""Builds the parts of a trainer from a config: variant, stages, model, optimiser and learner."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import jax.numpy as jnp
import optax
import psutil
from ml_collections import ConfigDict

from grpo_jax import references
from grpo_jax.learning import losses
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import Critic, Objective
from grpo_jax.models.activations import ActivationStore
from grpo_jax.models.chat import ChatFormat
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.stages import rewards
from grpo_jax.stages.advantages import advantages, advantages_by
from grpo_jax.stages.base import chain, checked
from grpo_jax.stages.ruler import ruler
from grpo_jax.stages.verify import verifier
from grpo_jax.tasks.suite import Suite, one_by_one
from grpo_jax.training import hosts, policy
from grpo_jax.training.judges import Judges
from grpo_jax.training.lookahead import PolicyModel
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import LanguageTrainee, Schedule, Trainer
from grpo_jax.types import Agent, Chain, InputError, LanguageModel, MemoryUse, Options, Stage, Task

_FINAL_LEARNING_RATE = 0.1  # Of the peak, under a decaying schedule.
IMPORTANCE_CAP = 2.0  # The default of `grpo.importance_cap`, where sampler and learner differ.


@dataclass(frozen=True)
class GrpoVariant:
    """Holds what distinguishes one variant of GRPO from another."""

    objective: Objective
    divide_by_std: bool = True
    refills: int = 0  # Rounds of replacing groups whose advantages are all 0.
    length_weight: float = 0.0  # The weight of the penalty on long turns.


VARIANTS = {
    "grpo": GrpoVariant(Objective()),
    "dr_grpo": GrpoVariant(Objective(average="constant"), divide_by_std=False),
    "dapo": GrpoVariant(Objective(clip_high=0.28, average="token"), refills=3, length_weight=1.0),
    "gspo": GrpoVariant(Objective(losses.gspo_loss, clip_low=3e-4, clip_high=4e-4)),
    "cispo": GrpoVariant(
        Objective(losses.cispo_loss, clip_low=1.0, clip_high=4.0, average="token")
    ),
    "ppo": GrpoVariant(Objective(average="token", critic=Critic())),
}


def build_trainer(
    config: ConfigDict,
    suite: Suite,
    chat: ChatFormat,
    plan: policy.Plan,
    judges: Judges | None = None,
    *,
    agent: Callable[[LanguageModel, int], Agent] | None = None,
    chains: Sequence[Chain] | None = None,
    memory_use: MemoryUse = "unused",
    bonus: Stage | None = None,
    selection: Stage | None = None,
    evaluation_chains: Callable[[Sequence[Task]], Sequence[Chain]] = one_by_one,
    schedule: Schedule | None = None,
) -> Trainer:
    """Returns the trainer of a local language model. The keyword arguments are a method's parts.

    Args:
      agent: `(model, max_turns) -> Agent`. The default is the suite's.
      chains: the training tasks, in the chains that they are attempted in. The default is one task
        in each.
      memory_use: how the agent uses the run's memory.
      bonus: a stage that runs after the verifier, and sets the reward "bonus".
      selection: a stage that keeps half of each group, before the advantages. With one, twice
        `grpo.group_size` attempts are rolled out.
      evaluation_chains: returns the chains in which held-out tasks are attempted.
      schedule: changes the trainer or its state as training goes on.
    """
    variant = variant_of(config)
    judges = judges or Judges(config)
    stage = build_stages(config, suite, judges, bonus, selection)
    model = build_model(config, chat, plan)
    rollout = build_rollout(config, suite, model, agent, memory_use)
    untrained = functools.partial(policy.load_untrained, config, plan)
    learner = replace(build_learner(config, plan), activations=model.sampler.activations)
    return Trainer(
        chains=one_by_one(suite.train) if chains is None else chains,
        trainee=LanguageTrainee(model, learner, plan.trainable, untrained),
        rollout=replace(rollout, evaluation_chains=evaluation_chains),
        stage=stage,
        groups_per_step=config.grpo.groups_per_step,
        group_size=config.grpo.group_size * (2 if selection else 1),
        refills=variant.refills,
        schedule=schedule,
        judges=judges,
        make_agent=agent,
    )


def build_rollout(
    config: ConfigDict,
    suite: Suite,
    model: LanguageModel,
    agent: Callable[[LanguageModel, int], Agent] | None = None,
    memory_use: MemoryUse = "unused",
) -> Rollout:
    """Returns the rollout of `agent`, or else of the suite's agent, on `model`."""
    acting = (agent or suite.agent)(model, config.agent.max_turns)
    return Rollout(acting, suite.environment, build_options(config), memory_use)


def build_options(config: ConfigDict) -> Options:
    """Returns the settings with which the agent samples in training."""
    agent = config.agent
    return Options(
        agent.max_tokens,
        agent.temperature,
        thinking=agent.thinking,
        thinking_budget=agent.thinking_budget,
    )


def build_model(config: ConfigDict, chat: ChatFormat, plan: policy.Plan) -> PolicyModel:
    """Returns the policy as a language model, with no weights loaded yet."""
    settings = plan.decoder, hosts.local_mesh(plan.mesh), plan.sampler_sizes, chat.stop_ids
    sampler = functools.partial(Sampler, *settings, activations=_build_store(config, plan))
    return PolicyModel(sampler, chat, config.model.context)


def _build_store(config: ConfigDict, plan: policy.Plan) -> ActivationStore | None:
    """Returns the store that `system.reuse_forward` asks for, of up to a quarter of the memory."""
    if not config.system.reuse_forward:
        return None
    if config.grpo.staleness or plan.mesh.size > 1 or plan.decoder.platform != "cpu":
        raise InputError("system.reuse_forward needs a single CPU device, and grpo.staleness=0.")
    arch, size = plan.decoder.architecture, psutil.virtual_memory().total // 4
    widths = {name: out for name, (_, out) in arch.projections().items()}
    return ActivationStore(widths, arch.layers, plan.decoder.dtype, plan.mesh, size)


def build_objective(config: ConfigDict, plan: policy.Plan) -> Objective:
    """Returns the variant's objective, with any `grpo.loss` and the cap that the devices call for.

    On-policy in float32 on a CPU, the sampler differs from the learner only in its last bits, which
    depend on how requests were batched. Importance weights would carry that into the gradient.
    """
    objective = variant_of(config).objective
    if name := config.grpo.loss:
        loss = losses.checked(references.plugin(config, "grpo.loss"), name, bool(objective.kl))
        objective = replace(objective, loss=loss)
    # An accelerator's attention kernels may round their inputs even in float32.
    is_exact = plan.mesh.devices.flat[0].platform == "cpu" and plan.decoder.dtype == jnp.float32
    if config.grpo.importance_cap is None and (config.grpo.staleness or not is_exact):
        objective = replace(objective, importance_cap=IMPORTANCE_CAP)
    return objective


def build_learner(config: ConfigDict, plan: policy.Plan) -> Learner:
    """Returns the learner, with the config's objective and optimiser."""
    objective, passes = build_objective(config, plan), config.grpo.updates_per_batch
    minibatches = config.ppo.minibatches if objective.critic else 1
    optimizer = build_optimizer(config, passes * minibatches)
    return Learner(
        plan.decoder,
        plan.mesh,
        policy.load_frozen(config, plan),
        optimizer,
        objective,
        plan.microbatch_sizes,
        passes,
        minibatches,
    )


def variant_of(config: ConfigDict) -> GrpoVariant:
    """Returns the named variant, with each of its settings that the config gives a value."""
    given = {name: value for name, value in config.grpo.items() if value is not None}
    del given["loss"]  # It is a reference, which `build_objective` loads.
    given["temperature"] = config.agent.temperature
    given["constant_length"] = config.agent.max_turns * config.agent.max_tokens
    if config.reward.weights.length is not None:
        given["length_weight"] = config.reward.weights.length
    variant = VARIANTS[config.grpo.variant]
    if variant.objective.critic:
        given["critic"] = _critic(config)

    def given_for(kind: type) -> dict:
        return {field.name: given[field.name] for field in fields(kind) if field.name in given}

    objective = replace(variant.objective, **given_for(Objective))
    return replace(variant, objective=objective, **given_for(GrpoVariant))


def _critic(config: ConfigDict) -> Critic:
    ppo = config.ppo
    if config.grpo.refills:
        raise InputError("PPO has no tied groups to replace. Set grpo.refills=0.")
    if config.reward.weights.ruler and config.grpo.group_size < 2:
        raise InputError("RULER compares attempts, so grpo.group_size must be at least 2.")
    return Critic(
        ppo.discount, ppo.gae_lambda, ppo.value_weight, ppo.value_clip, config.grpo.min_std
    )


def build_optimizer(config: ConfigDict, updates_per_step: int = 1) -> optax.GradientTransformation:
    """Returns the optimiser: clipping by the global norm, then what `optimizer.factory` makes.

    The factory gets the learning rate's schedule, and `b1`, `b2` and `weight_decay` if it has
    parameters of those names. The default is AdamW.
    """
    settings, steps = config.optimizer, config.grpo.steps
    peak, warmup = settings.learning_rate, settings.warmup_steps * updates_per_step
    rest = max(steps * updates_per_step - warmup, 1)
    after_warmup = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, peak * _FINAL_LEARNING_RATE, rest),
        "cosine": optax.cosine_decay_schedule(peak, rest, _FINAL_LEARNING_RATE),
    }[settings.schedule]
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    schedule = optax.join_schedules([rising, after_warmup], [warmup])
    offered = {name: settings[name] for name in ("b1", "b2", "weight_decay")}
    adamw = functools.partial(optax.adamw, **offered)
    factory = _factory(config, offered) if settings.factory else adamw
    if not isinstance(optimizer := factory(schedule), optax.GradientTransformation):
        raise InputError(
            f"optimizer.factory must return an optax optimiser, but {settings.factory} returned a "
            f"{type(optimizer).__name__}."
        )
    return optax.chain(optax.clip_by_global_norm(settings.max_gradient_norm), optimizer)


def _factory(config: ConfigDict, offered: dict[str, float]) -> functools.partial:
    """Returns the user's optimiser factory. Refuses a changed setting that it would ignore."""
    factory = references.plugin(config, "optimizer.factory", **offered)
    defaults = importlib.import_module("grpo_jax.configs.base").get_config().optimizer
    for name, value in offered.items():
        if value not in (defaults[name], factory.keywords.get(name)):
            raise InputError(
                f"{config.optimizer.factory} would ignore optimizer.{name}={value}. Give it a "
                f"parameter named {name}, or set that field back to {defaults[name]}."
            )
    return factory


def build_stages(
    config: ConfigDict,
    suite: Suite,
    judges: Judges,
    bonus: Stage | None = None,
    selection: Stage | None = None,
) -> Stage:
    """Returns the stage that takes a group from its rollouts to its advantages."""
    variant = variant_of(config)
    given, limit = config.reward.weights, config.agent.max_tokens
    weights = {
        "verifier": max(1 - given.ruler, 0) if given.verifier is None else given.verifier,
        "ruler": given.ruler,
        "length": variant.length_weight,
        "bonus": given.bonus if bonus else 0.0,
    }
    # The verifier runs even at weight 0, since it measures success and the judge's agreement.
    stages = [verifier(suite.verify)] if suite.verify else []
    stages += [bonus] if bonus else []
    if weights["ruler"]:
        stages += [ruler(judges.relative), rewards.agreement()]
        # Before anything succeeds, part credit is all that there is to agree with.
        stages.append(rewards.agreement(truth="verifier", count="judge/credit_pairs"))
    if weights["length"]:
        stages.append(rewards.overlong_penalty(limit, buffer=max(limit // 5, 1)))
    stages += [rewards.mix(weights), rewards.unfinished_last()]
    before, after = _own_stages(config)
    stages += [*before, selection] if selection else before
    if config.grpo.advantage:
        stages.append(advantages_by(references.plugin(config, "grpo.advantage")))
    elif not variant.objective.critic:
        stages.append(advantages(variant.divide_by_std, min_std=config.grpo.min_std))
    return chain(*stages, *after)


def _own_stages(config: ConfigDict) -> tuple[list[Stage], list[Stage]]:
    """Returns the stages of `grpo.stages` that run before the advantages, and those after."""
    parts: list[list[Stage]] = [[]]
    for name, function in references.plugin_stages(config):
        if function:
            parts[-1].append(checked(function, name, after_advantages=len(parts) > 1))
        elif len(parts) > 1 or config.grpo.variant == "ppo":
            raise InputError("grpo.stages may hold the word advantages once, and not under PPO.")
        else:
            parts.append([])
    return parts[0], parts[1] if parts[1:] else []
