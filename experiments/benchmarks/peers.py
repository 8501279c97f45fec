"""Runs the peers, each in an environment of its own, on the work that we were measured on."""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import records
from grpo_jax.experiments.benchmarks import helpdesk_server, workloads
from grpo_jax.models import weights
from grpo_jax.models.decoder import Weights
from grpo_jax.models.hub import model_folder
from grpo_jax.runs.config import fields
from grpo_jax.training.trainer import Trainer
from grpo_jax.types import InputError

DRIVERS = Path(__file__).resolve().parents[2] / "third_party" / "peers"
_DEFAULT_MICROBATCH = 8

_log = logging.getLogger(__name__)


def check(beside: Sequence[str], config: ConfigDict) -> None:
    """Raises `InputError` unless each of `beside` is `PEER[:MICROBATCH]` and can run the model."""
    for peer in beside:
        name, _, microbatch = peer.partition(":")
        if name not in ("trl", "tunix") or not (microbatch or "1").isdigit() or microbatch == "0":
            raise InputError(f"A peer is trl or tunix, with an optional :MICROBATCH, not {peer!r}.")
    model = config.model
    if beside and (model.name.startswith(weights.RANDOM) or model.dtype == "bfloat16"):
        raise InputError(
            "Here the peers run pretrained models, in float32 on the CPU. On a GPU, or with random "
            "weights, use scripts/check-gpu."
        )


def install(peer: str, config: ConfigDict) -> Path:
    """Returns the Python of the peer's environment, which is made on its first use."""
    if not DRIVERS.is_dir():
        raise InputError("The peers' drivers are in the repository: install it with `pip -e`.")
    home = Path(config.system.cache_dir).expanduser() / "peers" / peer
    python, requirements = home / "bin" / "python", DRIVERS / f"requirements-{peer}.txt"
    installed = home / requirements.name
    if not installed.exists() or installed.read_text() != requirements.read_text():
        _log.info("Installing %s in %s.", peer, home)
        _call(sys.executable, "-m", "venv", home)
        _call(python, "-m", "pip", "install", "-r", requirements)
        shutil.copy(requirements, installed)
    return python


def run(peer: str, config: ConfigDict, script: str, *arguments: Any) -> None:
    """Runs one of the drivers in third_party/peers, in the peer's environment."""
    python = install(peer, config)
    _log.info("Running %s.", script)
    _call(python, DRIVERS / script, *arguments)


def time_steps(
    beside: Sequence[str],
    workload: str,
    config: ConfigDict,
    trainer: Trainer,
    start: Weights,
    steps: int,
) -> dict[str, dict[str, Any]]:
    """Returns each peer's step times, or its error, on the trainer's tasks and from `start`."""
    trainee = workloads.trainee(trainer)
    tasks = [trainer.chain(config.seed, i)[0] for i in range((1 + steps) * trainer.groups_per_step)]
    spec: dict[str, Any] = {
        "workload": workload,
        "model": str(model_folder(config.model.name)),
        "lora_rank": config.model.lora_rank,
        "lora_alpha": config.model.lora_alpha,
        "learning_rate": config.optimizer.learning_rate,
        "group_size": trainer.group_size,
        "prompts_per_step": trainer.groups_per_step,
        "warmup_steps": 1,
        "steps": steps,
    }
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if workload in workloads.FIXED_LENGTHS:
            spec["prompts"] = [list(map(int, task.prompt.split())) for task in tasks]
            spec["completion_tokens"] = config.agent.max_tokens
        else:
            merged = weights.merge_lora(
                trainee.learner.frozen | start, trainee.learner.decoder.lora_scale
            )
            weights.save_params(merged["params"], config.model.name, folder / "model")
            world = {"config": fields(config), "tasks": list(map(records.to_data, tasks))}
            (folder / "world.json").write_text(json.dumps(world))
            server = [sys.executable, helpdesk_server.__file__, str(folder / "world.json")]
            spec |= {
                "model": str(folder / "model"),
                "environment_command": server,
                "max_turns": config.agent.max_turns,
                "max_tokens": config.agent.max_tokens,
                "stop_ids": trainee.model.chat.stop_ids,
            }
        for peer in beside:
            name, _, microbatch = peer.partition(":")
            spec["microbatch"] = int(microbatch or _DEFAULT_MICROBATCH)
            (folder / "spec.json").write_text(json.dumps(spec))
            try:
                run(name, config, f"{name}_step.py", folder / "spec.json", folder / "result.json")
                results[peer] = json.loads((folder / "result.json").read_text())
            except InputError as error:  # Out of memory, say. The other figures still stand.
                results[peer] = {"error": str(error)}
    return results


def _call(*command: Any) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise InputError(f"{' '.join(words)} ended with {done.returncode}:\n{done.stdout[-2000:]}")
