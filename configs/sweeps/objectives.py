"""GRPO and its variants, on the helpdesk."""

CONFIG = "helpdesk"
SETTINGS = {"eval.baselines": False, "reuse.queries": 0}
# In a batch's first update every ratio is 1, so no clip acts and GSPO's gradient is GRPO's.
VARIANTS: dict[str, dict] = {
    name: {"grpo.variant": name, "grpo.updates_per_batch": 4}
    for name in ("grpo", "dr_grpo", "dapo", "gspo", "cispo")
}
VARIANTS["dapo"]["grpo.kl"] = 0.0  # Dropping the KL is part of DAPO.
