"""Resample-on-Correct against plain GRPO, with 16 rollouts a group. Set `--config.data.path`."""

CONFIG = "rstar2"
SETTINGS = {
    "grpo.steps": 24,
    "curriculum.until": (8, 16),
    "eval.every": 0,  # A small validation split would stop each arm at another step.
    "eval.temperature": 0.8,  # A greedy test hides an error that is made only now and then.
    "curriculum.hard_from": 0,  # So that both arms train on the same problems.
}
VARIANTS = {
    "grpo": {"grpo.selection": "", "grpo.group_size": 16},
    "roc": {"grpo.selection": "sample", "grpo.group_size": 8},
}
