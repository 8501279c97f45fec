"""The arms of the `sage` sweep, with a tiny model that starts from random weights."""

from grpo_jax.configs.sweeps import sage

CONFIG = sage.CONFIG
VARIANTS = {name: sage.VARIANTS[name] for name in ("sage", "no_skills", "outcome_only")}
SETTINGS = sage.SETTINGS | {
    "model.name": "random:tiny",
    "model.lora_rank": 0,
    "model.context": 1024,
    "data.num_train": 1500,
    "agent.max_turns": 2,
    "agent.max_tokens": 224,  # Each is a byte.
    "warm_start.demonstrations": 1500,
    "warm_start.epochs": 10,
    "warm_start.batch_size": 8,
    "warm_start.learning_rate": 4e-3,
    "grpo.steps": 20,
    "reuse.embedder": "hashing",
    "system.buckets": 2,
    "system.cache_slots": 16384,
}
