"""The user's own prompts, with tools from a Python file, an MCP server or both."""

from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.examples import stockroom
from grpo_jax.recipes.config import require_unmasked
from grpo_jax.recipes.suites import data_path, split_sizes
from grpo_jax.recipes.user_code import load_module
from grpo_jax.tasks.own import own_suite
from grpo_jax.tasks.own_environment import OwnEnvironment
from grpo_jax.tasks.own_module import read_module
from grpo_jax.tasks.suite import Suite

_SAMPLE = "prompts.jsonl"


def build(config: ConfigDict) -> Suite:
    require_unmasked(config, "data.mcp")
    data, server = config.data, None
    source = data.task_file or (stockroom.__name__ if data.sample and not data.path else "")
    module = read_module(source, vars(load_module(source)) if source else {})
    with data_path(config, "a file of prompts", _write_sample) as path:
        if data.mcp:
            from grpo_jax.tools.mcp_client import McpServer  # The SDK takes a second to import.

            server = McpServer(data.mcp, others=[config.memento.servers])
        environment = OwnEnvironment(module, server, data.tool_seconds, data.result_chars)
        file = Path(path) if data.path else Path(path) / _SAMPLE
        return own_suite(file, environment, split_sizes(config), data.seed)


def _write_sample(folder: Path, seed: int) -> None:
    (folder / _SAMPLE).write_text("\n".join(stockroom.prompts()))
