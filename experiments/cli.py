"""The `grpo-jax` command. It only dispatches, so that `--help` answers at once."""

import importlib
import sys
import textwrap

from grpo_jax.experiments.launch import launch
from grpo_jax.runs import shipped

_COMMANDS = {
    "train": "warm-start, train and test an agent; resume if the workdir holds a run",
    "evaluate": "test a run's checkpoint, an untrained model or a remote one",
    "sweep": "train the variants of a config over several seeds",
    "show": "print a run's trajectories as conversations",
    "report": "compare runs in one HTML page, with tables as CSV and Markdown",
    "export": "write a run's weights for transformers and PEFT",
    "judge": "check a judge's agreement, sensitivity to order, failures and cost",
    "questions": "have a remote model write questions about a mailbox",
    "estimate": "replay a log of conversations, and print what a memory would have saved",
    "serve": "put a memory in front of OpenAI's or Anthropic's API, or of a checkpoint",
    "rollout": "report what a proxy saves; set its shadow mode, percentage or off switch",
    "memory": "count, search, show, forget, export or import what a memory holds",
    "distill": "train a small model on a memory, and promote it if it is no worse",
    "toolbox": "serve search, page, document, SQL, maths and Python tools over MCP",
    "bench": "measure training's speed and memory, or how much reuse serves and gets wrong",
}


def main() -> None:
    """Runs the command that the first argument names, or prints the list of commands."""
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in _COMMANDS:
        sys.argv[:2] = [f"grpo-jax {command}"]
        launch(importlib.import_module(f"grpo_jax.experiments.{command}").main)
    elif command in ("--help", "-h", "help"):
        print(_usage())
    else:
        sys.exit(f"There is no command {command!r}.\n{_usage()}")


def _usage() -> str:
    lines = [f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items()]
    configs = textwrap.fill(f"Shipped configs: {', '.join(shipped('configs'))}.", 100)
    return "\n".join(["Usage: grpo-jax COMMAND [--help]", "", *lines, "", configs])


if __name__ == "__main__":
    main()
