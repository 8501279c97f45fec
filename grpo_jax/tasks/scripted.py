"""An episode whose turns are written by rule, and whose tool results are real."""

from collections.abc import Callable, Sequence

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.testing import ScriptedModel
from grpo_jax.types import Agent, Environment, LanguageModel, Message, Options, Task, Trajectory


async def play(
    environment: Environment,
    task: Task,
    turn: Callable[[int, str], Message | str],
    agent: Callable[[LanguageModel], Agent] = ToolLoop,
) -> Trajectory:
    """`turn` gets the number of turns so far, and the text of the last message."""

    def reply(messages: Sequence[Message]) -> Message | str:
        return turn(sum(m.role == "assistant" for m in messages), messages[-1].content)

    async with environment.open(task.blind()) as session:
        return await agent(ScriptedModel(reply))(task.blind(), session, None, Options())
