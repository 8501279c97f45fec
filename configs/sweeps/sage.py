"""SAGE against GRPO without skills and an outcome-only reward; then its ways to retrieve."""

CONFIG = "sage"
SETTINGS = {
    "grpo.steps": 16,
    "eval.every": 0,  # A small validation split would stop each arm at another step.
}
VARIANTS = {
    "sage": {},
    "no_skills": {"sage.skills": False},
    "outcome_only": {"reward.weights.bonus": 0.0},
    # Its turns are several times as long.
    "no_sft": {"warm_start.demonstrations": 0, "sage.example": True, "grpo.steps": 10},
}
# The first variant retrieves by scenario. A shared library adds training's skills, which never fit.
RETESTS = {
    f"{way}_{library}": {"sage.retrieval": way, "sage.library": library}
    for library in ("private", "shared")
    for way in ("ngram", "embedding")
}
