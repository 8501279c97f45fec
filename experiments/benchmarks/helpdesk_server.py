"""Gives a peer our exact tokens, tools and rewards, as JSON Lines on standard input and output."""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_jax import records
from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.models.chat import ChatFormat, load_chat_format
from grpo_jax.runs.config import from_fields
from grpo_jax.tasks.suite import build_suite
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import Message, Options, Task, Tokens, Tool


class _NeedsTurn(Exception):
    """Signals that the episode goes on past the peer's turns. Its argument is the ids to append."""


@dataclass
class _Playback:
    """Acts as a `LanguageModel` that repeats what the peer sampled."""

    chat: ChatFormat
    turns: list[list[int]]
    seen: int = 0

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        prompt = self.chat.prompt(messages, tools)
        if not self.turns:
            raise _NeedsTurn(prompt[self.seen :])
        ids = tuple(self.turns.pop(0))
        self.seen = len(prompt) + len(ids)
        return replace(self.chat.parse(ids, tools), tokens=Tokens(prompt, ids, (0.0,) * len(ids)))


async def _serve(world: dict) -> None:
    config = from_fields(world["config"])
    suite, chat = build_suite(config), load_chat_format(config.model.name, config.model.call_syntax)
    assert suite.verify
    for request in map(json.loads, sys.stdin):
        task = records.from_data(Task, world["tasks"][request["task"]])
        agent = ToolLoop(_Playback(chat, request.get("turns", [])), config.agent.max_turns)
        try:
            episode = await Rollout(agent, suite.environment, Options()).episode(task, None)
            reply = {"reward": suite.verify(task, episode).reward}
        except _NeedsTurn as more:
            reply = {"prompt" if request["op"] == "start" else "append": more.args[0]}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(json.loads(Path(sys.argv[1]).read_text())))
