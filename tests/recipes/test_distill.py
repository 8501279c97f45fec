import asyncio

import pytest

from grpo_jax import api
from grpo_jax.memory.store import Store
from grpo_jax.recipes.distill import distill
from grpo_jax.recipes.judges import Judges
from grpo_jax.recipes.versions import Versions
from grpo_jax.reuse.episodes import remember
from grpo_jax.stages.ruler import Judgement
from grpo_jax.types import Conversation, Message, Task, Trajectory

SETTINGS = {"model.lora_rank": 0, "model.context": 128, "system.microbatch_tokens": 128}
SETTINGS |= {"warm_start.epochs": 10, "warm_start.learning_rate": 0.02}


def test_a_version_is_promoted_only_if_it_is_no_worse_and_can_be_rolled_back(tmp_path, monkeypatch):
    store, workdir = Store(tmp_path / "store", "hashing"), tmp_path / "student"
    config = api.load_config("quickstart:smoke", SETTINGS)

    def run(score):
        async def judge(task, transcripts, seed):
            return [Judgement(score(steps[-1].text), "") for steps in transcripts]

        monkeypatch.setattr(Judges, "relative", staticmethod(judge))
        return asyncio.run(distill(config, store.file, workdir))

    with pytest.raises(api.InputError, match="too few"):
        run(None)
    for n in range(40):
        said = Conversation((Message("user", f"Hi {n}"), Message("assistant", "Yes")))
        remember(store, Task("t", f"Hi {n}"), Trajectory((said,), "Yes"), 1, "a closed model")

    better = run(lambda answer: float(answer == "Yes"))
    assert better["promoted"] and better["current"] == 1
    assert better["answer_quality"]["old"] == 0 and better["answer_quality"]["new"] == 1
    assert Versions(workdir).roll_back() == 0

    worse = run(lambda answer: float(answer != "Yes"))
    assert worse["success"]["new"] == 1 and not worse["promoted"]
    assert (worse["version"], worse["current"]) == (2, 0)
    with pytest.raises(api.InputError, match="Nothing was promoted"):
        run(lambda answer: None)
    with pytest.raises(api.InputError, match="is the first"):
        Versions(workdir).roll_back()
    assert Versions(workdir).folder(1).config().model.context == 128
