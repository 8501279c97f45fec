"""SAGE's skills and chains."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def defaults() -> ConfigDict:
    sage = ConfigDict()
    sage.skills = True  # False is plain GRPO on an agent that writes code.
    sage.chain_length = 2  # In training. Evaluation takes whole scenarios.
    sage.library = "private"  # A chain starts empty. "shared" also sees the run's stored skills.
    sage.retrieval = "scenario"  # Or "ngram" or "embedding", which compare the tasks' words.
    sage.min_similarity = placeholder(float)  # None is 0.3 for n-grams and 0.65 for embeddings.
    sage.max_skills = 4  # Shown for one task.
    sage.example = False  # Put a worked episode in the system prompt.
    return sage
