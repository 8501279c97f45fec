"""SAGE's scenarios, with the skill agent and its reward."""

from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax.agents.skill_library import Library
from grpo_jax.recipes.sandbox import build_sandbox
from grpo_jax.recipes.suites import cache_dir, split_sizes
from grpo_jax.tasks.cache_folders import built_once
from grpo_jax.tasks.incident_sample import write_sample_log
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.scenarios import load_world, scenario_suite
from grpo_jax.tasks.suite import Suite


def build(config: ConfigDict) -> Suite:
    settings, data = config.sage, config.data
    library = Library(settings.retrieval, settings.max_skills, settings.min_similarity)
    sandbox = build_sandbox(config)

    def made_up(name: str, write: Callable[[Path, int], None]) -> str:
        """Kept, so that it is not indexed again."""
        folder = f"sample-{name}-v1-{data.seed}"
        return str(built_once(cache_dir(config), folder, lambda draft: write(draft, data.seed)))

    log = data.path or made_up("incidents", write_sample_log)
    mail = data.mail_path or made_up("mail", write_sample_maildir)
    world = load_world(log, mail, cache_dir(config), data.states)
    return scenario_suite(
        world,
        sandbox,
        library if settings.skills else None,
        sizes=split_sizes(config),
        seed=data.seed,
        chain_length=settings.chain_length,
        memory_use=settings.library,
        with_example=settings.example,
    )
