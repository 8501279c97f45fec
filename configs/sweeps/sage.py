"""SAGE against GRPO without skills and an outcome-only reward; then its ways to retrieve."""

CONFIG = "sage"
SETTINGS = {"eval.every": 0}  # A small validation split would stop each arm at another step.
VARIANTS = {
    "sage": {},
    "no_skills": {"sage.skills": False},
    "outcome_only": {"reward.weights.bonus": 0.0},
    "no_sft": {"warm_start.demonstrations": 0, "sage.example": True},
}
# With every stored skill in reach, or there would be nothing to choose from.
RETESTS = {
    f"by_{way}": {"sage.retrieval": way, "sage.library": "shared"}
    for way in ("scenario", "ngram", "embedding")
}
