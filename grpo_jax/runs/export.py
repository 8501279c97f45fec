"""A run's weights: restores a checkpoint, loads it as a model, or exports it for transformers."""

import json
import tempfile
from pathlib import Path
from typing import Literal

import jax
import transformers
from ml_collections import ConfigDict

from grpo_jax import registry
from grpo_jax.models import weights
from grpo_jax.models.chat_template import with_compact_tools
from grpo_jax.models.decoder import Weights
from grpo_jax.runs import inputs
from grpo_jax.runs.workdir import Workdir, local_path
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.training import builders, policy
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.types import InputError, os_errors_as

_ANY_MEMORY = 2**50  # An export samples and trains nothing, so its plan needs no room for that.


def restore(run: Workdir, shapes: Weights, checkpoint: str | int) -> tuple[Progress, Weights]:
    """Returns the progress and the trainable weights at one of a run's checkpoints."""
    at = inputs.progress_at(run, checkpoint)
    return at, Checkpoints(run.checkpoints).restore(at.step, trainable=shapes)["trainable"]


def language_weights(run: Workdir, plan: policy.Plan, checkpoint: str | int = "best") -> Weights:
    """Returns a checkpoint's trainable weights. Refuses a run that trained no language model."""
    if not registry.method_of(config := run.config()).trains_model:
        raise InputError(f"{run.path} is a run of {config.method}, which trains no language model.")
    return restore(run, plan.trainable, checkpoint)[1]


def load_trained(workdir: str | Path | None, config: ConfigDict) -> LocalModel:
    """Loads a run's best weights on the base that it recorded, or else the untrained model."""
    run = Workdir(workdir) if workdir else None
    config = inputs.config_for(run, config)
    policy.start_jax(config.system)
    plan = policy.plan(config)
    chat = policy.chat_format(config.model.name, config.model.call_syntax)
    model = builders.build_model(config, chat, plan)
    trainable = language_weights(run, plan) if run else policy.load_untrained(config, plan)
    model.load(policy.load_frozen(config, plan) | trainable)
    return model


def export(
    workdir: str | Path,
    out: str | Path,
    *,
    checkpoint: str | int = "best",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> list[Path]:
    """Writes `out/merged` for transformers, and under LoRA `out/adapter` for PEFT.

    Returns those folders. Each has the tokenizer, and the adapter names its base's revision. PPO's
    value head is left out. The merged model is float32 by default, since bfloat16 rounds away part
    of a small update.

    For a model that was trained in the compact call syntax, the chat template writes tools, calls
    and results as training did, given `tools` and arguments as dicts. It does not quote ambiguous
    values, and does not parse replies: `grpo-jax serve --checkpoint` does both.
    """
    run, out = Workdir(workdir), local_path(out).resolve()
    for_export = {"model.dtype": "float32", "system.attention": "blocks", "reward.weights.ruler": 0}
    config = run.config_here(for_export)
    model = config.model
    if model.name.startswith(weights.RANDOM):
        raise InputError(f"{model.name} has no tokenizer or config that transformers could load.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use. Give a new or empty folder.")
    name, config = model.name, inputs.config_for(run, config)
    model, trained_tasks = config.model, inputs.trained_tasks(run, config)
    policy.start_jax(config.system)
    plan = policy.plan(config, memory=_ANY_MEMORY)
    trained = language_weights(run, plan, checkpoint)
    merged = weights.merge_lora(policy.load_frozen(config, plan) | trained, plan.decoder.lora_scale)
    params = jax.tree.map(lambda weight: weight.astype(dtype), merged["params"])
    with os_errors_as(f"Cannot write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # All of it, or nothing.
            draft = Path(scratch) / "draft"
            weights.save_params(params, model.name, draft / "merged")
            inputs.export_tasks(trained_tasks, draft / "merged")
            if "lora" in trained:
                base = Path(name).expanduser()  # PEFT must find a folder from anywhere.
                found_at = str(base.absolute()) if base.is_dir() else model.name
                weights.save_adapter(trained["lora"], found_at, model.lora_alpha, draft / "adapter")
                if not base.is_dir():
                    _name_revision(draft / "adapter", model.name)
            if policy.chat_format(model.name, model.call_syntax).syntax == "compact":
                for folder in draft.iterdir():
                    _save_compact_template(folder)
            draft.replace(out)
    return sorted(out.iterdir(), reverse=True)


def _name_revision(folder: Path, model: str) -> None:
    """Writes `NAME@REVISION` as the two fields from which PEFT loads an adapter's base."""
    file, (name, _, revision) = folder / "adapter_config.json", model.partition("@")
    base = {"base_model_name_or_path": name, "revision": revision or None}
    file.write_text(json.dumps(json.loads(file.read_text()) | base, indent=1))


def _save_compact_template(folder: Path) -> None:
    """Saves a chat template in `folder` that writes tools in the compact syntax."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = with_compact_tools(tokenizer.get_chat_template())
    tokenizer.save_pretrained(folder)
