import jax.numpy as jnp
import pytest

from grpo_jax.runs.workdir import Workdir
from grpo_jax.training.checkpoint import Checkpoints, Progress


def save(checkpoints, step, best_step):
    checkpoints.save(Progress(0, step, best_step=best_step), trainable={"w": jnp.full(2, step)})


@pytest.mark.parametrize("name", ["lr[1]", "a**b?", "{x} 100%20 #é"])
def test_a_folder_may_have_any_name(name, tmp_path):
    run = Workdir(tmp_path / name / "run")
    assert not run.holds_run()
    for step in (1, 2, 3):
        save(Checkpoints(run.checkpoints), step, best_step=1)
    again = Checkpoints(run.checkpoints)
    assert run.holds_run() and again.steps() == [1, 3] and again.latest().step == 3
    restored = again.restore(3, trainable={"w": jnp.full(2, 0)})
    assert restored["trainable"]["w"].tolist() == [3, 3]
    assert [path.name for path in tmp_path.iterdir()] == [name]
