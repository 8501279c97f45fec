"""GRPO and its variants, on the helpdesk."""

CONFIG = "quickstart"
SETTINGS = {"eval.baselines": False, "reuse.queries": 0}
VARIANTS = {name: {"grpo.variant": name} for name in ("grpo", "dr_grpo", "dapo", "gspo", "cispo")}
