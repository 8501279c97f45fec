"""Whether GRPO still gains after SFT on correct demonstrations. Set `--config.data.path`."""

CONFIG = "enron"
SETTINGS = {"grpo.steps": 60, "reuse.queries": 0}
VARIANTS = {kind: {"warm_start.kind": kind} for kind in ("format", "correct")}
