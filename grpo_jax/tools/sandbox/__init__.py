"""Runs Python that a model wrote, away from the network, the user's files and other episodes."""

from grpo_jax.tools.sandbox.interpreter import Interpreter, Result
from grpo_jax.tools.sandbox.limits import Limits
from grpo_jax.tools.sandbox.pool import Sandbox
from grpo_jax.tools.sandbox.worker import IsolationUnavailable

__all__ = ["Interpreter", "IsolationUnavailable", "Limits", "Result", "Sandbox"]
