import asyncio

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Message, Options, Task, ToolCall


def share(total: int, owner: str, people: int = 2) -> dict:
    """Split a bill."""
    return {owner: total / people}


ENVIRONMENT = FunctionEnvironment([FunctionTool(share, bound=["owner"])])
TASK = Task("0", "Split it.", {"owner": "Ann"}, family="secret", reference="secret")


def play(agent):
    return asyncio.run(Rollout(agent, ENVIRONMENT, Options()).episode(TASK, None))


@pytest.mark.parametrize(
    ("turn", "result"),
    [
        (calling("share", total=6), '{"Ann": 3.0}'),
        (calling("share", total=6, owner="Bob"), "Error: owner: Extra inputs"),
        (calling("share", total="six"), "Error: total: Input should be a valid integer"),
        (calling("share", total=6, people=0), "Error: ZeroDivisionError"),
        (calling("steal"), "Error: no such tool; use share"),
        (Message("assistant", tool_calls=(ToolCall("0", "share", "{"),)), "Error: Invalid JSON"),
    ],
)
def test_a_result_or_a_failure_reaches_the_model(turn, result):
    episode = play(ToolLoop(ScriptedModel(lambda m: turn if len(m) == 1 else m[-1].content)))
    assert episode.answer.startswith(result)
    assert episode.messages[2].is_error == result.startswith("Error")


def test_an_agent_that_never_answers_runs_out_of_turns():
    episode = play(ToolLoop(ScriptedModel(lambda _: calling("share", total=1)), max_turns=3))
    assert (episode.status, len(episode.turns), episode.answer) == ("out_of_turns", 3, "")


def test_an_agent_sees_neither_the_reference_nor_bound_arguments():
    async def nosy(task, session, memory, options):
        return task, session.tools

    task, (tool,) = play(nosy)
    assert "secret" not in repr(task)
    assert list(tool.parameters["properties"]) == ["total", "people"]
