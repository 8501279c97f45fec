"""The public Python API. These names keep working in every later release; other modules may change.

    summary = await train(load_config("quickstart", {"grpo.steps": 40}), "runs/short")

    Whole runs    load_config, train, evaluate, sweep, report, export
    Notebooks     load_policy, Policy, load_run, LoadedRun
    Memory        MemoryClient
    Plug-ins      the records, and the helpers for a loss, a stage, a data set or a method

Each name is imported when it is first used. So `load_run` does not load JAX, and `MemoryClient`
does not load the training code.
"""

import typing as _typing

from etils import epy as _epy

with _epy.lazy_api_imports(globals()):  # "X as X" tells type checkers that the name is exported.
    from grpo_jax.learning.losses import LossInputs as LossInputs
    from grpo_jax.learning.losses import ppo_loss as ppo_loss
    from grpo_jax.learning.losses import sequence_mean as sequence_mean
    from grpo_jax.methods import build_grpo as build_grpo
    from grpo_jax.reuse.client import MemoryClient as MemoryClient
    from grpo_jax.runs.config import load_config as load_config
    from grpo_jax.runs.evaluate import evaluate as evaluate
    from grpo_jax.runs.export import export as export
    from grpo_jax.runs.notebook import LoadedRun as LoadedRun
    from grpo_jax.runs.notebook import Policy as Policy
    from grpo_jax.runs.notebook import load_policy as load_policy
    from grpo_jax.runs.notebook import load_run as load_run
    from grpo_jax.runs.report import report as report
    from grpo_jax.runs.sweep import sweep as sweep
    from grpo_jax.runs.train import train as train
    from grpo_jax.stages.base import per_task as per_task
    from grpo_jax.stages.base import per_trajectory as per_trajectory
    from grpo_jax.stages.base import with_rewards as with_rewards
    from grpo_jax.tasks.suite import Suite as Suite
    from grpo_jax.tools.functions import FunctionEnvironment as FunctionEnvironment
    from grpo_jax.tools.functions import FunctionTool as FunctionTool
    from grpo_jax.training.trainer import Trainer as Trainer
    from grpo_jax.types import Group as Group
    from grpo_jax.types import InputError as InputError
    from grpo_jax.types import Message as Message
    from grpo_jax.types import Stopped as Stopped
    from grpo_jax.types import Task as Task
    from grpo_jax.types import Trajectory as Trajectory
    from grpo_jax.types import Verdict as Verdict

if not _typing.TYPE_CHECKING:  # A type checker cannot evaluate this list.
    __all__ = sorted(name for name in __dir__() if not name.startswith("_"))

    def __dir__() -> list[str]:
        return __all__
