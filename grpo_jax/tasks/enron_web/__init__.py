"""Questions that the mail answers, or the web, or the two in turn, or neither.

A coordinator asks an email agent and a web agent, each with its own conversation and tools. One
model plays all three. `world` places each answer, and `team` has the prompts, the reward and the
demonstrations. The web is HotpotQA's Wikipedia paragraphs; its questions are not used.

Training, validation and test share no mailbox, topic or document that is asked about. They share
the web and the wordings. An episode that meets a search outage is scored as a failure.
"""

import functools
import itertools
import random
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.agents.coordinator import Coordinator
from grpo_jax.data.records import write_json_lines
from grpo_jax.data.splits import stream_from
from grpo_jax.tasks.enron.mailbox import MailTools, parse_result
from grpo_jax.tasks.enron.questions import Split
from grpo_jax.tasks.enron_web.team import RENAMED, TeamReference, demonstrate, team, verify
from grpo_jax.tasks.enron_web.world import FACT_CHARS, NAME_CHARS, MailAndWeb, load_world
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, take_splits
from grpo_jax.text import require_unmasked
from grpo_jax.tools.searxng import SearxNG
from grpo_jax.tools.web import SearchOutage, WebTools
from grpo_jax.types import InputError, Task

_SUBJECT_CHARS = 2 * NAME_CHARS + len(f" is {RENAMED} ")
_PROBES = 8

# The words of the sample pages.
_FIRST_NAMES = ("Ines", "Jonas", "Kira", "Lorne", "Mina", "Nils", "Opal", "Piet", "Quinn", "Rosa")
_LAST_NAMES = ("Garland", "Holloway", "Ingram", "Jessop", "Kendrick", "Lowell", "Marsh", "Norcott")
_DIRECTORS = ("Sven Oakley", "Tilda Pryce", "Ugo Rourke", "Vera Stanhope", "Wim Thorne")
_PARAGRAPHS_IN_A_ROW = 4
_ADJECTIVES = ("Silent", "Amber", "Hollow", "Distant", "Velvet", "Frozen", "Crooked", "Golden")
_NOUNS = ("River", "Lantern", "Winter", "Garden", "Mirror", "Voyage", "Tower", "Letter", "Island")


def build(config: ConfigDict) -> Suite:
    """Returns questions about the mail at `data.path` and the paragraphs at `data.web_path`.

    `data.search_url` is a SearXNG server that holds those pages. Without it they are searched here.
    """
    require_unmasked(config, "data.search_url")
    data = config.data
    max_hits, read_chars = data.max_hits, data.read_chars
    if read_chars < FACT_CHARS:
        raise InputError(f"read_chars must be at least {FACT_CHARS}, to show every answer.")
    server = SearxNG(data.search_url, seconds=data.tool_seconds) if data.search_url else None
    with (
        data_path(config, "the Enron maildir: a folder or an archive", write_sample_maildir) as box,
        data_path(config, "HotpotQA: a file or a folder", write_sample_hotpot, "web_path") as web,
    ):
        world = load_world(box, web, cache_dir=cache_dir(config), seed=data.seed)
    if server:
        _require_same_pages(server, world)
    mail = MailTools(world.mail, max_hits, read_chars, _SUBJECT_CHARS, is_lenient=False)
    environment = team(mail, WebTools(server or world.pages, max_hits, read_chars))

    def solvable(split: Split) -> Iterator[Task]:
        return _solvable(world.tasks[split], mail, world)

    return Suite(
        environment=environment,
        verify=verify,
        demonstrate=functools.partial(demonstrate, environment),
        stream=lambda n, seed: stream_from(list(solvable("stream")), n, seed),
        agent=Coordinator,
        **take_splits(config, solvable, "The mail with these pages"),
    )


def _solvable(tasks: list[Task], mail: MailTools, world: MailAndWeb) -> Iterator[Task]:
    """Yields the tasks whose documents are among the hits. Moved ones can push a few out."""
    for task in tasks:
        reference: TeamReference = task.reference
        mails = parse_result(mail.search(task.context["mailbox"], reference["topic"]))
        pages = world.pages.search(reference["web_topic"], mail.max_hits)
        shows_mail = reference["mail"] in ["", *(hit["id"] for hit in mails)]
        if shows_mail and reference["page"] in ["", *(page.title for page in pages)]:
            yield task


def _require_same_pages(server: SearxNG, world: MailAndWeb) -> None:
    """Refuses a server with other pages, against which the references would silently be wrong."""
    advice = f"Serve the pages with: third_party/searxng/serve-pages {world.pages.file}"
    try:
        for task in world.tasks["test"][:_PROBES]:
            words = task.reference["web_topic"]
            theirs, ours = (engine.search(words, 1) for engine in (server, world.pages))
            if [page.url for page in theirs] != [page.url for page in ours]:
                raise InputError(f"The search server does not hold this run's pages. {advice}")
    except SearchOutage as outage:
        raise InputError(f"{outage} {advice}") from None


def write_sample_hotpot(folder: str | Path, seed: int) -> None:
    """Writes `folder/hotpot.jsonl`, with people and films."""
    rng = random.Random(seeds.derive(seed, "sample pages"))
    context = []
    for name in map(" ".join, itertools.product(_FIRST_NAMES, _LAST_NAMES)):
        day = date(1940, 1, 1) + timedelta(days=rng.randrange(20_000))
        context.append((name, [f"{name} (born {day:%B} {day.day}, {day.year}) is a painter."]))
    for title in map(" ".join, itertools.product(_ADJECTIVES, _NOUNS)):
        made = f"{title} is a {rng.randint(1950, 2015)} film directed by {rng.choice(_DIRECTORS)}."
        context.append((f"{title} (film)", [made, " It was shot in Norway."]))
    starts = range(0, len(context), _PARAGRAPHS_IN_A_ROW)
    rows = ({"context": context[i : i + _PARAGRAPHS_IN_A_ROW]} for i in starts)
    write_json_lines(Path(folder) / "hotpot.jsonl", rows)
