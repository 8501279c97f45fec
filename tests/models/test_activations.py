import asyncio
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from grpo_jax.experiments.benchmarks import workloads
from grpo_jax.models.activations import ActivationStore
from grpo_jax.runs.config import load_config
from grpo_jax.sampling.local_model import SamplingEngine
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.sampling.scheduler import SamplingRequest
from grpo_jax.training import builders, policy
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import InputError, Tokens
from tests import tiny
from tests.learning.test_learner import assert_close, gradient, make_learner

WEIGHTS = [np.zeros(1)]


def store_for(tokens):
    """It has one layer with one output, which the tests set to each token's index in its pass."""
    store = ActivationStore({"q": 1}, 1, jnp.float32, tiny.one_device(), 4 * tokens)
    store.start(WEIGHTS)
    return store


def add(store, *runs):
    store.add([{"q": np.arange(16.0).reshape(1, -1, 1)}], runs)


def find(store, tokens, positions, weights=WEIGHTS):
    tree = (np.array([[*x, 0]]) for x in (tokens, positions, [1] * len(tokens)))
    kept = store.find(weights, *tree)
    return kept and kept.outputs["q"][0, kept.places[0, :-1], 0].tolist()


def test_a_token_is_found_only_after_its_own_prefix_and_under_its_own_weights():
    store = store_for(8)
    add(store, ([5, 6, 7], 3, 0), ([5, 7], 1, 8), ([9, 9], 1, 12))  # The last has no parent.
    assert find(store, [5, 6, 7, 7], [0, 1, 2, 1]) == [0, 1, 2, 8]
    assert find(store, [6, 7], [0, 1]) is find(store, [9], [0]) is None
    assert find(store, [5], [0], [np.zeros(1)]) is None
    store.start(WEIGHTS)
    assert find(store, [5], [0]) is None


def test_a_full_store_keeps_what_it_has_and_is_never_copied():
    store = store_for(2)
    add(store, ([5, 6, 7], 3, 4))
    assert find(store, [5, 6], [0, 1]) == [4, 5]
    assert find(store, [5, 6, 7], [0, 1, 2]) is None
    views = [store.at(np.zeros((1, 1), np.int32)).outputs["q"] for _ in range(2)]
    assert views[0].unsafe_buffer_pointer() == views[1].unsafe_buffer_pointer()


def test_reuse_is_refused_with_stale_rollouts():
    config = load_config("quickstart:smoke", {"system.reuse_forward": True, "grpo.staleness": 1})
    with pytest.raises(InputError, match=r"grpo\.staleness=0"):
        builders.build_model(config, policy.chat_format("random:tiny"), policy.plan(config))


@pytest.mark.slow
def test_the_gradient_from_the_samplers_activations_is_the_ordinary_one():
    ordinary, state = make_learner()
    arch, mesh = tiny.DECODER.architecture, tiny.one_device()
    widths = {name: out for name, (_, out) in arch.projections().items()}
    store = ActivationStore(widths, arch.layers, jnp.float32, mesh, 2**22)
    sampler = Sampler(tiny.DECODER, mesh, tiny.SIZES, (), activations=store)
    sampler.load(ordinary.frozen | state.trainable)
    store.start(state.trainable)

    async def episode(engine, seed):
        turns, prompt = [], (1, 2, 3, 4) * 5
        for _ in range(2):
            await engine.run(request := SamplingRequest(prompt, 8, 0.2, seed))
            turns.append(Tokens(prompt, tuple(request.ids), tuple(request.logprobs)))
            prompt += (*request.ids, 1, 2, 3)
        return tiny.trajectory(*turns, advantage=seed - 1.5)

    async def group(engine):
        return await asyncio.gather(*(episode(engine, seed) for seed in range(4)))

    episodes, reusing = (
        asyncio.run(group(SamplingEngine(sampler))),
        replace(ordinary, activations=store),
    )
    assert all(reusing.kept(state.trainable, batch) for batch in reusing.pack(episodes))
    expected = gradient(ordinary, state, episodes)
    assert_close(gradient(reusing, state, episodes), expected)

    jax.tree.map(lambda stored: stored.fill(1), store._outputs)  # So it was really read.
    wrong = optax.tree.sub(gradient(reusing, state, episodes), expected)
    assert optax.tree.norm(wrong) > 0.1 * optax.tree.norm(expected)
    unseen = [*episodes, tiny.trajectory(([9, 8], [7]))]
    assert_close(gradient(reusing, state, unseen), gradient(ordinary, state, unseen), atol=0)


@pytest.mark.slow
def test_a_training_step_reuses_every_token_and_compiles_nothing(caplog):
    settings = {"system.reuse_forward": True, "model.name": "random:tiny", "system.buckets": 1}
    config = workloads.workload_config("shared_prompt", settings)
    trainer, start = asyncio.run(workloads.build("shared_prompt", config, 2))
    state, at = trainer.trainee.init(start), Progress(0)
    trainer.trainee.warm_up(state)
    with jax.log_compiles():
        for _ in range(2):
            state, at, _, metrics = asyncio.run(trainer.step(state, at))
            assert metrics["tokens/update_reused"] == metrics["tokens/update"] > 1000
    assert not [record for record in caplog.records if "Compiling" in record.message]
