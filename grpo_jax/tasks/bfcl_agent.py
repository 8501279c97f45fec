"""The agent of function calling: its calls are its answer."""

from dataclasses import dataclass, replace

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.types import LanguageModel, Memory, Options, Session, Task, Trajectory


@dataclass(frozen=True)
class SingleTurn:
    """Writes one message. It sees no result, so it cannot repair a call."""

    model: LanguageModel

    async def __call__(
        self, task: Task, session: Session, memory: Memory | None, options: Options
    ) -> Trajectory:
        episode = await ToolLoop(self.model, max_turns=1)(task, session, memory, options)
        return replace(episode, status="answered") if episode.status == "out_of_turns" else episode
