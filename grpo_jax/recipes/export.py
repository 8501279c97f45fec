"""A run's weights, as folders that transformers and PEFT load."""

import json
import tempfile
from pathlib import Path
from typing import Literal

import jax
import transformers

from grpo_jax.models import weights
from grpo_jax.models.chat_template import with_compact_tools
from grpo_jax.recipes import inputs, policy
from grpo_jax.recipes.trained import language_weights
from grpo_jax.recipes.workdir import Workdir, local_path
from grpo_jax.types import InputError

_ANY_MEMORY = 2**50  # Nothing is sampled or trained, so the plan need leave no room for that.


def export(
    workdir: str | Path,
    out: str | Path,
    *,
    checkpoint: str | int = "best",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> list[Path]:
    """Writes `out/merged`, and under LoRA `out/adapter`. Returns those folders."""
    run, out = Workdir(workdir), local_path(out).resolve()
    config = run.config_here({"model.dtype": "float32", "reward.weights.ruler": 0})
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
    try:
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
                    _teach_tools(folder)
            draft.replace(out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    return sorted(out.iterdir(), reverse=True)


def _name_revision(folder: Path, model: str) -> None:
    """Writes `NAME@REVISION` as the two fields from which PEFT loads an adapter's base."""
    file, (name, _, revision) = folder / "adapter_config.json", model.partition("@")
    base = {"base_model_name_or_path": name, "revision": revision or None}
    file.write_text(json.dumps(json.loads(file.read_text()) | base, indent=1))


def _teach_tools(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = with_compact_tools(tokenizer.get_chat_template())
    tokenizer.save_pretrained(folder)
