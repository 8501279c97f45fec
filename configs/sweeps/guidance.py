"""Whether memory's guidance beats its controls, from two correct demonstrations of each family.

Each arm's steps or trajectories are set so that it trains for the same wall time on a CPU, warm
start included. On an accelerator, sampling and SFT have other relative costs, so set them again.
"""

CONFIG = "helpdesk"
SETTINGS = {"data.num_test": 144, "eval.every": 0, "eval.baselines": False, "reuse.queries": 0}

_FEW = {"warm_start.kind": "correct", "warm_start.per_family": 2, "warm_start.epochs": 5}
_FEW |= {"grpo.groups_per_step": 6, "grpo.group_size": 8, "grpo.kl": 0.0, "grpo.steps": 16}
_FEW |= {"grpo.draw_by_family": True}
VARIANTS = {
    # Its warm start only shows how calls are written, without which no attempt would make one.
    "grpo": {"grpo.steps": 14},
    "sft_then_grpo": _FEW,
    "memory_guidance": _FEW | {"grpo.guidance": "memory"},
    "memory_sft": {
        "warm_start.kind": "memory",
        "warm_start.per_family": 2,
        "warm_start.demonstrations": 288,
        "warm_start.epochs": 1,
        "grpo.steps": 0,
    },
}
