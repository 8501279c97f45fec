"""Every module and name that the README, docs and notebooks of commit 178e130 import or cite."""

import pkgutil

import pytest

NAMES = {
    "agents.coordinator": "Coordinator Specialist Team",
    "api": "InputError MemoryClient Stopped evaluate export load_config report sweep train",
    "configs.quickstart": "get_config",
    "examples.stockroom": "__file__",
    "experiments": "__name__",
    "models.byte_tokenizer": "byte_chat_format",
    "models.chat": "load_chat_format",
    "stages.advantages": "advantages",
    "stages.base": "chain per_task per_trajectory",
    "stages.rewards": "agreement mix",
    "stages.ruler": "ruler",
    "stages.ruler_listwise": "ListwiseJudge",
    "stages.verify": "verifier",
    "tasks.art_e": "keyword_scores",
    "tasks.enron": "enron_suite load_index",
    "tasks.helpdesk": "helpdesk_suite",
    "tasks.mail_sample": "write_sample_maildir",
    "tools.python": "PythonEnvironment",
    "tools.sandbox": "Limits Sandbox",
    "tools.searxng": "SearxNG",
    "tools.web": "WebTools",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_documented_import_works(module):
    imported = pkgutil.resolve_name(f"grpo_jax.{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []
