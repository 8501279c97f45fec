"""The user's own prompts, tools and rewards as a suite.

`rows` reads the prompts, and `environment` runs the task file's tools and an MCP server's. `users`
plays the user of a conversation. `rewards` scores an episode by the task file's functions, `trl`
serves those that were written for TRL, and `scoring` compares an answer with its reference.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax import registry
from grpo_jax.data.splits import split_tasks
from grpo_jax.examples import stockroom
from grpo_jax.tasks.own.environment import OwnAgent, OwnEnvironment, OwnModule, load_task_file
from grpo_jax.tasks.own.rewards import OwnVerifier, Reward, Scoring
from grpo_jax.tasks.own.rows import Row, read_rows, ties_of
from grpo_jax.tasks.own.scoring import verify_by_reference
from grpo_jax.tasks.own.trl import TrlBatches
from grpo_jax.tasks.suite import Suite, data_path, split_sizes
from grpo_jax.text import require_unmasked
from grpo_jax.types import Agent, InputError, LanguageModel, Verifier

_SAMPLE = "prompts.jsonl"

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns the prompts at `data.path`, with the tools of `data.task_file` and `data.mcp`."""
    require_unmasked(config, "data.mcp")
    data, server = config.data, None
    source = data.task_file or (stockroom.__name__ if data.sample and not data.path else "")
    module = load_task_file(source)
    agent = _agent(config, module)
    with data_path(config, "a file of prompts, or a data set", _write_sample) as path:
        if data.mcp:
            from grpo_jax.tools.mcp_client import McpServer  # The SDK takes a second to import.

            others = [config[name] for name in registry.listed("mcp_fields")]
            server = McpServer(data.mcp, others=others)
        environment = OwnEnvironment(module, server, data.tool_seconds, data.result_chars)
        rows = read_rows(path if data.path else f"{path}/{_SAMPLE}", data.columns, data.splits)
    verify = _verifier(config, module.scoring, rows, environment)
    tasks, given = [row.task for row in rows], {r.task.id: r.split for r in rows if r.split}
    ties = ties_of(tasks, has_user=module.user is not None)
    splits = split_tasks(tasks, lambda task: ties[task.id], given, split_sizes(config), data.seed)
    return Suite(
        environment=environment,
        verify=verify,
        demonstrate=None,
        agent=agent,
        rubric=module.rubric,
        assumes_unit_scale=module.scoring.success is None,
        **vars(splits),
    )


def _agent(config: ConfigDict, module: OwnModule) -> Callable[[LanguageModel, int], Agent]:
    """Returns the task file's own agent, or else the tool loop."""
    if module.agent is None:
        return OwnAgent
    if not registry.method_of(config).trains_model:
        raise InputError(f"{config.method} runs an agent of its own. Give it TOOLS, not `agent`.")
    if config.data.mcp:
        raise InputError(
            "Your agent brings its own tools. Unset data.mcp, and connect it yourself."
        )
    from grpo_jax.tasks.own.agent import build_agent  # The server takes a second to import.

    return build_agent(config, module)


def _check_references(rows: Sequence[Row], rewards: Sequence[Reward]) -> None:
    """Refuses blank references if references are the score, and warns if a reward reads them."""
    blank = [row.place for row in rows if row.task.reference is None]
    if not 0 < len(blank) < len(rows):
        return
    problem = f"{blank[0]}: the reference is blank (in {len(blank)} of {len(rows)} rows)."
    if not rewards:
        raise InputError(
            f"{problem} Fill it in or remove the row. To have a judge score every prompt instead, "
            "remove the field reference from all."
        )
    if any("reference" in reward.parameters for reward in rewards):
        _log.warning("%s Your rewards get None for it.", problem)


def _verifier(
    config: ConfigDict, scoring: Scoring, rows: Sequence[Row], environment: OwnEnvironment
) -> Verifier | None:
    _check_references(rows, scoring.rewards)
    if scoring.rewards:
        return OwnVerifier(scoring, TrlBatches(rows, config.grpo.steps), environment.loop.run)
    if all(row.task.reference is not None for row in rows):
        return verify_by_reference
    _log.info("There are no references and no rewards, so a judge scores every prompt.")
    return None


def _write_sample(folder: Path, seed: int) -> None:
    (folder / _SAMPLE).write_text("\n".join(stockroom.prompts()))
