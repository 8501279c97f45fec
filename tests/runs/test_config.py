import asyncio
import re

import jax.numpy as jnp
import pytest

from grpo_jax import api
from grpo_jax.runs import shipped
from grpo_jax.training import builders


@pytest.mark.parametrize("name", shipped("configs"))
def test_every_shipped_config_has_a_smoke_variant_that_needs_no_download(name):
    assert not api.load_config(name).model.name.startswith("random:")
    smoke = api.load_config(f"{name}:smoke")
    assert smoke.model.name == smoke.reward.judge.model == "random:tiny"
    assert smoke.reuse.embedder == "hashing" and smoke.data.sample


def test_a_file_of_the_users_own_takes_a_variant_and_overrides(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from grpo_jax.configs import quickstart\n"
        "def get_config(variant):\n"
        "    config = quickstart.get_config()\n"
        "    config.grpo.variant = variant\n"
        "    return config\n"
    )
    config = api.load_config(f"{tmp_path}/mine.py:dapo", {"grpo.clip_low": "0.1"})
    variant = builders.variant_of(config)
    assert (variant.objective.clip_low, variant.objective.clip_high) == (0.1, 0.28)
    assert variant.refills and variant.length_weight


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("quickstrat", {}, "neither a Python file nor one of "),
        ("quickstart:tiny", {}, "no variant 'tiny'"),
        ("quickstart:smoke", {"grpo.step": "3"}, "no field grpo.step. Did you mean grpo.steps?"),
        ("quickstart:smoke", {"grpo.steps": "1.5"}, "grpo.steps takes a value of type int"),
        ("quickstart:smoke", {"grpo.group_size": 1}, "must be at least 2"),
        ("quickstart:smoke", {"agent.temperature": "nan"}, "agent.temperature must be"),
        ("quickstart:smoke", {"grpo.variant": "dpo"}, "one of grpo, dr_grpo"),
        ("quickstart:smoke", {"model.context": 32}, "leaves no room in model.context=32"),
        ("quickstart:smoke", {"model.context": 9999}, "past this model's limit of 2048"),
        ("quickstart:smoke", {"model.name": "/no/such/model"}, "is not a folder"),
        ("quickstart:smoke", {"system.mesh.data": 3}, "does not fit the 8 device(s)"),
        ("enron:smoke", {"data.path": "/no/such/maildir"}, "/no/such/maildir"),
        ("quickstart:smoke", {"reuse.queries": 9000}, "distinct stream questions"),
        ("quickstart:smoke", {"system.cache_slots": 9}, "system.cache_slots must be at least"),
        ("enron", {}, "Set --config.data.path"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(name, overrides, message, tmp_path):
    with pytest.raises(api.InputError, match=re.escape(message)):
        asyncio.run(api.train(api.load_config(name, overrides), tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_the_schedule_warms_up_and_decays_to_a_tenth():
    config = api.load_config("quickstart", {"grpo.steps": 10})
    config.optimizer.update(learning_rate=1.0, schedule="cosine", warmup_steps=3)
    optimizer = builders.build_optimizer(config)
    state, rates = optimizer.init(jnp.zeros(())), []
    for _ in range(11):
        update, state = optimizer.update(jnp.ones(()), state, jnp.zeros(()))
        rates.append(-float(update))
    assert [rates[0], rates[3], rates[10]] == pytest.approx([0.25, 1, 0.1], abs=1e-3)
