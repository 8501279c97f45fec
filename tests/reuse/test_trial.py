import asyncio

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import remember
from grpo_jax.reuse.trial import run_trial
from grpo_jax.tasks.helpdesk import helpdesk_suite
from grpo_jax.testing import ScriptedModel
from grpo_jax.types import InputError, Options

SUITE = helpdesk_suite(seed=0, sizes={"train": 200, "validation": 0, "test": 0})
STREAM = SUITE.stream(96, 1000)


@pytest.fixture
def memory(tmp_path):
    return Store(tmp_path / "memory.sqlite", "hashing")


async def fill(memory):
    for task in SUITE.train:
        for kind in ("format", "correct"):
            trajectory = await SUITE.demonstrate(task, kind, 0)
            success = SUITE.verify(task, trajectory).success
            remember(memory, task.blind(), trajectory, float(success), "m")


async def serve(memory, tasks=STREAM, concurrency=32, **options):
    turns = {task.prompt: (await SUITE.demonstrate(task, "correct", 0)).turns for task in tasks}
    model = ScriptedModel(lambda m: turns[m[1].content][sum(x.role == "assistant" for x in m)])
    trial = await run_trial(
        make_agent=ToolLoop,
        model=model,
        model_name="m",
        environment=SUITE.environment,
        verify=SUITE.verify,
        tasks=tasks,
        reuse=Reuse(memory, audit_rate=0, background=False),
        options=Options(),
        concurrency=concurrency,
        **options,
    )
    return trial, len(model.requests)


@pytest.mark.slow
def test_a_filled_memory_saves_calls(memory):
    asyncio.run(fill(memory))
    progress = []
    trial, requests = asyncio.run(serve(memory, on_progress=progress.append))
    summary = trial.summary()
    assert summary["model_calls_saved"] > 0.5
    assert summary["success_with"] == summary["success_without"] == 1
    assert summary["replay"] + summary["adapt"] + summary["regenerate"] == pytest.approx(1)
    assert sum(served.calls for served in [*trial.plain, *trial.reusing]) == requests
    assert sum(trial.exact_repeat) == len(STREAM) - len({task.prompt for task in STREAM})
    assert progress == 6 * [32]


@pytest.mark.slow
def test_an_empty_memory_only_replays_the_repeats_of_earlier_batches(memory):
    trial, _ = asyncio.run(serve(memory, concurrency=48))
    earlier = {task.prompt for task in STREAM[:48]}
    later = ["replay" if task.prompt in earlier else "regenerate" for task in STREAM[48:]]
    assert "replay" in later
    assert [served.action for served in trial.reusing] == ["regenerate"] * 48 + later


def test_an_empty_stream_is_refused(memory):
    with pytest.raises(InputError, match="at least one query"):
        asyncio.run(serve(memory, tasks=[]))
