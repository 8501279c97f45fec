"""Whether GRPO still gains after SFT on correct demonstrations. Set `--config.data.path`."""

CONFIG = "enron"
SETTINGS = {"warm_start.demonstrations": 48, "grpo.guidance": "", "grpo.steps": 30}
VARIANTS = {kind: {"warm_start.kind": kind} for kind in ("format", "correct")}
