"""Resample-on-Correct against plain GRPO, with 16 rollouts a group. Set `--config.data.path`."""

CONFIG = "rstar2"
VARIANTS = {
    "grpo": {"grpo.selection": "", "grpo.group_size": 16},
    "roc": {"grpo.selection": "sample", "grpo.group_size": 8},
}
