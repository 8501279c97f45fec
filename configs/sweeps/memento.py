"""One bank of cases, read in several ways. The run itself has learned retrieval and K = 4."""

CONFIG = "memento"
VARIANTS: dict[str, dict] = {"learned_4": {}}
RETESTS = {
    "no_cases": {"memento.cases": 0},
    "cosine_4": {"memento.retrieval": "cosine"},
    "learned_1": {"memento.cases": 1},
    "learned_8": {"memento.cases": 8},
}
