"""Questions for a team that searches the mail, and then the web."""

from typing import Any

from ml_collections import ConfigDict

from grpo_jax.recipes.config import require_unmasked
from grpo_jax.recipes.suites import cache_dir, data_path, split_sizes
from grpo_jax.tasks.enron_web import enron_web_suite
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import Suite
from grpo_jax.tasks.web_sample import write_sample_hotpot

_SETTINGS = ("seed", "max_hits", "read_chars", "search_url", "tool_seconds")
_MAIL = "the Enron maildir: a folder or an archive"


def build(config: ConfigDict) -> Suite:
    require_unmasked(config, "data.search_url")
    settings: dict[str, Any] = {name: config.data[name] for name in _SETTINGS}
    with (
        data_path(config, _MAIL, write_sample_maildir) as mail,
        data_path(config, "HotpotQA: a file or a folder", write_sample_hotpot, "web_path") as web,
    ):
        return enron_web_suite(
            mail, web, cache_dir=cache_dir(config), sizes=split_sizes(config), **settings
        )
