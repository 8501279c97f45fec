"""Whether memory's guidance beats its controls, from two correct demonstrations of each family.

The arms should take equal wall time. The first three take the same number of steps, and the last
spends that time on SFT. On another machine, set its number of demonstrations to match.
"""

CONFIG = "quickstart"
SETTINGS = {"reuse.queries": 0, "eval.baselines": False}

_FEW = {"warm_start.kind": "correct", "warm_start.per_family": 2, "warm_start.epochs": 5}
VARIANTS = {
    # Its warm start only shows how calls are written, without which no attempt would make one.
    "grpo": {},
    "sft_then_grpo": _FEW,
    "memory_guidance": _FEW | {"grpo.guidance": "memory"},
    "memory_sft": {
        "warm_start.kind": "memory",
        "warm_start.per_family": 2,
        "warm_start.demonstrations": 720,
        "warm_start.epochs": 1,
        "grpo.steps": 0,
    },
}
