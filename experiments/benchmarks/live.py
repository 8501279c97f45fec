"""Measures memory in front of a live model, on the look-up task of `examples.parcels`.

Each arm starts `serve --checkpoint` with an empty store, and the example's `openai` agent talks to
it. The agent first answers training questions, and then the held-out ones, which are never rated:

    off       the memory does nothing, so it skips the training questions
    look_ups  the tools are replayable, and nothing is rated, so memory can only look up
    examples  the training episodes are rated, and no tool is replayable, so memory only shows one
"""

import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai

from grpo_jax.examples import parcels
from grpo_jax.experiments.benchmarks.proxy.processes import Version
from grpo_jax.reporting import intervals
from grpo_jax.types import InputError

ARMS = {
    "off": ["--rollout=off"],
    "look_ups": [f"--replayable_tools={','.join(parcels.FUNCTIONS)}"],
    "examples": ["--examples"],
}
_TRAINING_TASKS = 120
_AGENTS = 16  # At once.


class _Episode(NamedTuple):
    success: bool
    model_calls: int


def measure(run: str, arms: Sequence[str], split: str) -> dict[str, Any]:
    """Returns each arm's success and model calls, and its paired differences from the first's."""
    if unknown := set(arms) - set(ARMS):
        raise InputError(f"There is no arm {min(unknown)!r}. Choose from {', '.join(ARMS)}.")
    rows = list(parcels.rows())
    training = [row for row in rows if row["split"] == "train"][:_TRAINING_TASKS]
    held_out = [row for row in rows if row["split"] == split]
    families = np.array([row["family"] for row in held_out])
    found = {}
    for arm in arms:
        flags = [f"--checkpoint={Path(run).absolute()}", "--store=memory", *ARMS[arm]]
        with (
            tempfile.TemporaryDirectory() as folder,
            Version([sys.executable], Path(folder)).serve(*flags) as proxy,
        ):
            url = f"{proxy.url}/v1"
            _play(url, training if arm != "off" else [], rate=arm == "examples")
            found[arm] = np.array(_play(url, held_out, rate=False), float)
    subsets = {"all": families != "", "two_and_three_calls": families != "one_call"}
    return {
        name: {arm: _summary(each[kept], found[arms[0]][kept]) for arm, each in found.items()}
        for name, kept in subsets.items()
    }


def _play(url: str, rows: Sequence[dict[str, str]], rate: bool) -> list[_Episode]:
    def episode(row: dict[str, str]) -> _Episode:
        replies: list[Any] = []
        http = openai.DefaultHttpxClient(event_hooks={"response": [replies.append]})
        with openai.OpenAI(base_url=url, api_key="benchmark", http_client=http) as client:
            answer = parcels.answer_with(client, "policy", row["prompt"])
            success = parcels.names_the_answer(answer, row["reference"])
            calls = sum(r.headers.get("x-reuse-action") not in ("replay", "adapt") for r in replies)
            if rate:
                rating = {"trajectory_id": replies[-1].headers["x-trajectory-id"]}
                client.post("/feedback", body=rating | {"reward": int(success)}, cast_to=object)
        return _Episode(success, calls)

    with ThreadPoolExecutor(_AGENTS) as pool:
        return list(pool.map(episode, rows))


def _summary(episodes: np.ndarray, control: np.ndarray) -> dict[str, Any]:
    """Returns an arm's figures. Each has the bounds of its 95% interval after it."""
    (success, calls), (success_before, calls_before) = episodes.T, control.T
    saved = intervals.mean((calls_before - calls) / calls_before.mean())
    return {
        "n": len(episodes),
        "success": intervals.share(success),
        "gain": intervals.paired_difference(success, success_before),
        "model_calls": intervals.mean(calls),
        "calls_saved": saved,
    }
