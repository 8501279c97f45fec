"""Questions that the mail answers, or the web, or the two in turn, or neither."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.agents.coordinator import Coordinator
from grpo_jax.data.splits import stream_from
from grpo_jax.runs.config import require_unmasked
from grpo_jax.tasks.enron.mailbox import MailTools, parse_result
from grpo_jax.tasks.enron.questions import Split
from grpo_jax.tasks.enron_web.team import RENAMED, Reference, demonstrate, team, verify
from grpo_jax.tasks.enron_web.world import FACT_CHARS, NAME_CHARS, World, load_world
from grpo_jax.tasks.hotpotqa import write_sample_hotpot
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, split_sizes
from grpo_jax.tools.searxng import SearxNG
from grpo_jax.tools.web import SearchOutage, WebTools
from grpo_jax.types import InputError, Task

# MERGED: Questions that the mail answers, or the web, or the two in turn, or neither.

_SUBJECT_CHARS = 2 * NAME_CHARS + len(f" is {RENAMED} ")
_PROBES = 8


def enron_web_suite(
    mail_path: str,
    web_path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    max_hits: int = 2,
    read_chars: int = FACT_CHARS,
    search_url: str = "",
    tool_seconds: float = 10.0,
) -> Suite:
    """`search_url` is a SearXNG that serves the world's pages. Without it they are read here."""
    if read_chars < FACT_CHARS:
        raise InputError(f"read_chars must be at least {FACT_CHARS}, to show every answer.")
    server = SearxNG(search_url, seconds=tool_seconds) if search_url else None
    world = load_world(mail_path, web_path, cache_dir=cache_dir, seed=seed)
    if server:
        _require_same_pages(server, world)
    mail = MailTools(world.mail, max_hits, read_chars, _SUBJECT_CHARS, is_lenient=False)
    environment = team(mail, WebTools(server or world.pages, max_hits, read_chars))

    def draw(split: Split, count: int) -> list[Task]:
        if count < 0:
            raise InputError(f"The number of {split} questions cannot be {count}.")
        drawn = list(itertools.islice(_solvable(world.tasks[split], mail, world), count))
        if len(drawn) < count:
            raise InputError(
                f"The mail and the pages yield only {len(drawn)} {split} questions, and {count} "
                "are needed. Ask for fewer, or give more data."
            )
        return drawn

    def stream(n: int, stream_seed: int) -> list[Task]:
        return stream_from(list(_solvable(world.tasks["stream"], mail, world)), n, stream_seed)

    return Suite(
        environment=environment,
        train=draw("train", sizes["train"]),
        validation=draw("validation", sizes["validation"]),
        test=draw("test", sizes["test"]),
        verify=verify,
        demonstrate=functools.partial(demonstrate, environment),
        stream=stream,
        agent=Coordinator,
    )


def _solvable(tasks: list[Task], mail: MailTools, world: World) -> Iterator[Task]:
    """Leaves out the rare task whose document the moves of others have pushed out of the hits."""
    for task in tasks:
        reference: Reference = task.reference
        mails = parse_result(mail.search(task.context["mailbox"], reference["topic"]))
        pages = world.pages.search(reference["web_topic"], mail.max_hits)
        shows_mail = reference["mail"] in ["", *(hit["id"] for hit in mails)]
        if shows_mail and reference["page"] in ["", *(page.title for page in pages)]:
            yield task


def _require_same_pages(server: SearxNG, world: World) -> None:
    """Against other pages, the references would be wrong and nothing would say so."""
    advice = f"Serve the pages with: third_party/searxng/serve-pages {world.pages.file}"
    try:
        for task in world.tasks["test"][:_PROBES]:
            words = task.reference["web_topic"]
            theirs, ours = (engine.search(words, 1) for engine in (server, world.pages))
            if [page.url for page in theirs] != [page.url for page in ours]:
                raise InputError(f"The search server does not hold this run's pages. {advice}")
    except SearchOutage as outage:
        raise InputError(f"{outage} {advice}") from None


# MERGED: Questions for a team that searches the mail, and then the web.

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
