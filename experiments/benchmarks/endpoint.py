"""Times the same GRPO steps with an agent written as `TOOLS`, and as `agent(row, endpoint)`.

Both do the look-ups of `examples.parcels`. This module is the second one's task file: a plain
`openai` loop that makes a client for each episode, as users write it.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import openai

from grpo_jax import methods
from grpo_jax.clients.openai_wire import write_message, write_request
from grpo_jax.examples import parcels
from grpo_jax.experiments.benchmarks import machine, workloads
from grpo_jax.runs.config import load_config
from grpo_jax.sampling.drafts import Drafter
from grpo_jax.tasks.suite import build_suite
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.training import builders, policy
from grpo_jax.training.checkpoint import Progress
from grpo_jax.types import Group, Options, ToolCall

_AS_TOOLS = """
from grpo_jax.examples.parcels import REWARDS, SYSTEM_PROMPT, find_customer, get_order, track_parcel
TOOLS = [find_customer, get_order, track_parcel]
"""
# The schemas and the errors are those of `TOOLS`, so that the model is asked the very same.
_LOOK_UPS = (parcels.find_customer, parcels.get_order, parcels.track_parcel)
_SESSION = FunctionEnvironment(list(map(FunctionTool, _LOOK_UPS))).session({})
_SCHEMAS = write_request("", (), _SESSION.tools, Options())["tools"]

REWARDS = parcels.REWARDS


def agent(row: dict[str, Any], endpoint: Any) -> str:
    """Runs the tool loop through the endpoint, until it answers or the run's limit stops it."""
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages: list[Any] = [
        {"role": "system", "content": parcels.SYSTEM_PROMPT},
        {"role": "user", "content": row["prompt"]},
    ]
    while True:
        reply = client.chat.completions.create(
            model=endpoint.model, messages=messages, tools=_SCHEMAS
        )
        messages.append(message := reply.choices[0].message)
        calls: list[Any] = message.tool_calls or []
        if not calls:
            return message.content or ""
        for call in calls:
            asked = ToolCall(call.id, call.function.name, call.function.arguments)
            messages.append(write_message(asyncio.run(_SESSION.call(asked))))


async def measure(name: str, overrides: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Returns the times of `steps` steps each way, which take turns to go first.

    Each way trains weights of its own from the same start, on the same tasks and seeds.
    """
    with tempfile.TemporaryDirectory() as folder:
        prompts, tools, own = (Path(folder) / x for x in ("prompts.jsonl", "tools.py", "own.py"))
        prompts.write_text("\n".join(map(json.dumps, parcels.rows())))
        tools.write_text(_AS_TOOLS)
        own.write_text(f"from {__name__} import REWARDS, agent")
        given = {**overrides, "data.path": prompts}
        config = load_config(name, given | {"data.task_file": tools})
        suite = build_suite(config)
        other = build_suite(load_config(name, given | {"data.task_file": own}))
    policy.start_jax(config.system)
    trainer = await methods.build_trainer(config, suite)
    trainee = workloads.trainee(trainer)
    through = builders.build_rollout(config, other, trainee.model)
    ways = {"tools": trainer, "endpoint": replace(trainer, rollout=through)}

    start, sampler = trainee.untrained(), trainee.model.sampler
    runs = {way: (trainee.init(start), Progress(config.seed)) for way in ways}
    trainee.warm_up(runs["tools"][0])
    # With one drafter, the second way would guess its tokens from the first.
    drafters = {way: Drafter(sampler.stop_ids) for way in ways}
    rows: dict[str, list[dict[str, float]]] = {way: [] for way in ways}
    sampled: dict[str, list[Any]] = {way: [] for way in ways}
    for step in range(steps):
        for way in sorted(ways, reverse=bool(step % 2)):
            sampler._drafter, started = drafters[way], time.process_time()
            state, at, groups, metrics = await ways[way].step(*runs[way])
            runs[way] = state, at
            rows[way].append(metrics | {"cpu_seconds": time.process_time() - started})
            sampled[way] += _sampled_ids(groups)

    found = {way: _summary(rows[way]) for way in ways}
    pairs = list(zip(*sampled.values(), strict=True))
    return {
        "machine": machine.describe(),
        "model": config.model.name,
        "episodes": len(pairs),
        "episodes_with_the_same_tokens": sum(a == b for a, b in pairs),
        **found,
        "endpoint_over_tools": found["endpoint"]["seconds_per_step"]
        / found["tools"]["seconds_per_step"],
    }


def _sampled_ids(groups: Sequence[Group]) -> list[list[tuple[int, ...]]]:
    episodes = (episode for group in groups for episode in group.trajectories)
    return [[turn.tokens.ids for turn in episode.turns if turn.tokens] for episode in episodes]


def _summary(rows: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    def mean(name: str) -> float:
        return statistics.fmean(row.get(name, 0) for row in rows)

    parts = ("prefill", "decode", "tools_and_stages", "update")
    return {
        "seconds_per_step": mean("seconds/step"),
        "step_seconds": [row["seconds/step"] for row in rows],
        "cpu_seconds_per_step": mean("cpu_seconds"),
        "seconds": {part: mean(f"seconds/{part}") for part in parts},
        "sampler_tokens": mean("tokens/prefill_padded") + mean("tokens/decode_padded"),
        "turns": mean("turns"),
    }
