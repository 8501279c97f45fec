"""Writes a run's weights for transformers: OUT/merged, and under LoRA also OUT/adapter for PEFT.

grpo-jax export --workdir=runs/quickstart --out=exported
"""

from typing import Any

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.types import InputError

_WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.")
_OUT = flags.DEFINE_string("out", None, "A new or empty folder.")
_CHECKPOINT = flags.DEFINE_string("checkpoint", "best", "Which weights: best, latest or a step.")
_DTYPE: Any = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The merged model's.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Exports the run, and prints the folders that were written."""
    if not (_WORKDIR.value and _OUT.value) or overrides:
        raise InputError("Give --workdir and --out, and no config.")
    from grpo_jax.runs.export import export  # Late, so that --help need not wait for JAX.

    written = export(_WORKDIR.value, _OUT.value, checkpoint=_CHECKPOINT.value, dtype=_DTYPE.value)
    print(f"Wrote {' and '.join(map(str, written))}.")


if __name__ == "__main__":
    launch(main)
