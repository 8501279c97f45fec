"""The public Python API. These names keep working in every later release; other modules may change.

summary = await train(load_config("quickstart", {"grpo.steps": 40}), "runs/short")
"""

from grpo_jax.reuse.client import MemoryClient
from grpo_jax.runs.config import load_config
from grpo_jax.runs.evaluate import evaluate
from grpo_jax.runs.export import export
from grpo_jax.runs.report import report
from grpo_jax.runs.sweep import sweep
from grpo_jax.runs.train import train
from grpo_jax.types import InputError, Stopped

__all__ = [
    "InputError",
    "MemoryClient",
    "Stopped",
    "evaluate",
    "export",
    "load_config",
    "report",
    "sweep",
    "train",
]
