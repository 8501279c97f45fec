"""Builds mailboxes and a web in which a seeded draw decides where each answer lies.

Real mail and real paragraphs are about such different things that a question would give its source
away. So topics are chosen first, and a draw that never sees the question then moves each one's
document:

    mail  40%  into the asker's mailbox; a paragraph becomes a mail, and must be read
    web   30%  onto the web; a mail becomes a page that gives its author and date
    both  15%  nowhere; a made-up mail renames the topic to that of another page on the web
    none  15%  nowhere; the answer is "I don't know"

The cached pages hold names and subjects from the mail, so do not publish them.
"""

import functools
import itertools
import json
import logging
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from grpo_jax import records, seeds
from grpo_jax.data.cache import built_once, fingerprint
from grpo_jax.data.splits import json_files
from grpo_jax.tasks import hotpotqa
from grpo_jax.tasks.enron import load_index, split_mailboxes
from grpo_jax.tasks.enron.files import list_folder, locate
from grpo_jax.tasks.enron.mailbox import (
    FORMAT_VERSION,
    UNKNOWN,
    Mail,
    MailIndex,
    MailQuery,
    Person,
    write_index,
)
from grpo_jax.tasks.enron.questions import Split, plain_name, topic_of
from grpo_jax.tasks.enron_web.team import IN_TEXT, RENAMED, WORDINGS, Source, TeamReference
from grpo_jax.text import clip
from grpo_jax.tools.web import Page, PageIndex, write_pages
from grpo_jax.types import InputError, Task

FACT_CHARS = 140  # An answer lies within this much of the start of its paragraph.
NAME_CHARS = 28
_TITLE = re.compile(r"([^\W_]+(?: [^\W_]+){0,3})(?: \(.*\))?")
_MAX_MAILS_TRIED = 3_000  # In each mailbox.
_MAX_PAGE_TOPICS = 10_000
_MAX_MENTIONS = 10  # Words that more documents than this hold do not name one of them.
_PAGE_SHARES: dict[Split, int] = {"train": 5, "validation": 1, "test": 2, "stream": 2}
_DATE_SHARE = 0.2  # Of the mail that could be asked about either way.
_STREAM_SHARE = 0.25  # Of the training mailboxes' topics.

_WORLD_VERSION = 1
# How many of each 20 topics get each source.
_DECK: dict[Source, int] = {"mail": 8, "web": 6, "both": 3, "none": 3}
_NOTICE_SENDER = Person("Records", "records@example.com")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Topic:
    """One document that a question can be about, as a mail and as a page. One of them is real."""

    name: str
    family: str
    answer: str
    split: Split
    mailbox: str  # The asker's.
    mail: Mail  # Its id is 0 if it is the copy.
    page: Page


@dataclass(frozen=True)
class MailAndWeb:
    """The mail and the pages after the moves, and each split's tasks."""

    mail: MailIndex
    pages: PageIndex
    tasks: dict[Split, list[Task]]  # Any prefix of a list has about the shares of `_DECK`.


@dataclass(frozen=True)
class _Placed:
    topic: _Topic
    source: Source
    mail: Mail | None  # What the mailbox holds on the topic.
    online: _Topic | None  # Whose page the web holds for it.


def load_world(mail_path: str, web_path: str, *, cache_dir: str, seed: int) -> MailAndWeb:
    """Returns the world, which is built once for each seed and each state of the data."""
    files = json_files(web_path, "HotpotQA")
    data = fingerprint([locate(mail_path), *files], list_folder)
    name = f"enron-web-v{_WORLD_VERSION}.{FORMAT_VERSION}-{data}-{seed}"
    folder = built_once(
        cache_dir, name, functools.partial(_build, mail_path, files, cache_dir, seed)
    )
    try:
        stored = json.loads((folder / "tasks.json").read_bytes())
        tasks = {split: records.from_data(list[Task], stored[split]) for split in stored}
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is damaged ({type(error).__name__}). Delete it.") from None
    return MailAndWeb(MailIndex(folder / "mail"), PageIndex(folder / "pages.sqlite"), tasks)


def _build(mail_path: str, files: Sequence[Path], cache_dir: str, seed: int, folder: Path) -> None:
    pages = hotpotqa.read_pages(files)
    index = load_index(mail_path, cache_dir)
    mailboxes = split_mailboxes(sorted(index.mailboxes), mail_path, seed)
    _log.info("Choosing topics from the mail and from %d pages.", len(pages))
    topics = _choose_topics(index, mailboxes, pages, seed, folder / "candidates.sqlite")
    rng = random.Random(seeds.derive(seed, "sources"))
    placed = [
        place
        for split in mailboxes
        for place in _deal([topic for topic in topics if topic.split == split], rng)
    ]

    moved = {topic.page for topic in topics}
    online = [place.online.page for place in placed if place.online]
    write_pages(folder / "pages.sqlite", [*(page for page in pages if page not in moved), *online])
    ids: dict[tuple[str, Mail], int] = {}
    write_index(
        folder / "mail", ((name, _refile(index, name, placed, ids)) for name in index.mailboxes)
    )
    tasks: dict[Split, list[object]] = {split: [] for split in mailboxes}
    for place in placed:
        id = ids[place.topic.mailbox, place.mail] if place.mail else 0
        tasks[place.topic.split].append(records.to_data(_task(place, id, rng)))
    (folder / "tasks.json").write_text(json.dumps(tasks))


def _choose_topics(
    index: MailIndex,
    mailboxes: dict[Split, list[str]],
    pages: Sequence[Page],
    seed: int,
    scratch: Path,
) -> list[_Topic]:
    """Returns topics that only one document answers for, so that removing it leaves no answer."""
    rng = random.Random(seeds.derive(seed, "topics"))
    of_mail = [
        topic
        for split in ("train", "validation", "test")
        for mailbox in mailboxes[split]
        for topic in _mail_topics(index, mailbox, split, rng)
    ]
    of_pages = list(_page_topics(index, mailboxes, pages, rng))
    write_pages(scratch, [*pages, *(topic.page for topic in of_mail)])
    everything = PageIndex(scratch)
    topics = [topic for topic in of_mail + of_pages if _has_no_rival_page(everything, topic)]
    scratch.unlink()
    return topics


def _mail_topics(
    index: MailIndex, mailbox: str, split: Split, rng: random.Random
) -> Iterator[_Topic]:
    box = index.mailboxes[mailbox]
    for id in rng.sample(range(1, box.size + 1), min(box.size, _MAX_MAILS_TRIED)):
        mail = index.get(mailbox, id)
        name, author = topic_of(clip(mail.subject, 2 * NAME_CHARS)), plain_name(mail.sender.name)
        if not (name and author and mail.date) or len(name) > NAME_CHARS:
            continue
        # A reply may quote the answer.
        if index.search(mailbox, MailQuery(words=name), 2) != [mail]:
            continue
        is_free_guess = author == box.owner
        family = "date" if is_free_guess or rng.random() < _DATE_SHARE else "author"
        answer = mail.date if family == "date" else author
        if not _gives_away(name, answer):
            url = f"https://memos.example/{quote(name)}"
            page = Page(name, url, f"Memo by {author}, dated {mail.date}.")
            is_streamed = split == "train" and rng.random() < _STREAM_SHARE
            yield _Topic(
                name, family, answer, "stream" if is_streamed else split, mailbox, mail, page
            )


def _page_topics(
    index: MailIndex, mailboxes: dict[Split, list[str]], pages: Sequence[Page], rng: random.Random
) -> Iterator[_Topic]:
    facts = [(page, found) for page in pages if (found := list(_facts(page)))]
    for page, found in rng.sample(facts, min(len(facts), _MAX_PAGE_TOPICS)):
        name, family, answer = rng.choice(found)
        (split,) = rng.choices(list(_PAGE_SHARES), list(_PAGE_SHARES.values()))
        mailbox = rng.choice(mailboxes[split])
        mentions = index.search(mailbox, MailQuery(words=name), _MAX_MENTIONS + 1)
        is_unanswered = not any(answer in " ".join(mail.body.split()) for mail in mentions)
        is_unused = not index.search(mailbox, MailQuery(subject=name), 1)
        if is_unanswered and is_unused and len(mentions) <= _MAX_MENTIONS:
            envelope = index.get(mailbox, rng.randint(1, index.mailboxes[mailbox].size))
            owner = Person(index.mailboxes[mailbox].owner, "")
            mail = replace(envelope, recipients=(owner,), subject=name, body=page.text, id=0)
            yield _Topic(name, family, answer, split, mailbox, mail, page)


def _facts(page: Page) -> Iterator[tuple[str, str, str]]:
    """Yields (name, family, answer) for each question that the page's opening answers."""
    title = _TITLE.fullmatch(page.title)
    if title and len(name := title[1]) <= NAME_CHARS:
        for family, pattern in IN_TEXT.items():
            fact = pattern.match(page.text)
            is_shown = fact and clip(page.text, FACT_CHARS).startswith(page.text[: fact.end()])
            if fact and is_shown and not _gives_away(name, fact[1]):
                yield name, family, fact[1]


def _gives_away(name: str, answer: str) -> bool:
    return not set(name.lower().split()).isdisjoint(answer.lower().split())


def _has_no_rival_page(pages: PageIndex, topic: _Topic) -> bool:
    if pages.search(topic.name, 2, in_title=True) != [topic.page]:
        return False
    first, *others = pages.search(topic.name, _MAX_MENTIONS + 1)
    is_unanswered = not any(topic.answer in page.text for page in others)
    return first == topic.page and is_unanswered and len(others) < _MAX_MENTIONS


def _deal(topics: Sequence[_Topic], rng: random.Random) -> Iterator[_Placed]:
    """Yields topics with sources drawn from a shuffled `_DECK`. The families take turns."""
    piles = [[topic for topic in topics if topic.family == family] for family in WORDINGS]
    for pile in piles:
        rng.shuffle(pile)
    deck: list[Source] = []
    for pile in itertools.cycle(piles):
        if all(len(pile) < 2 for pile in piles):  # "both" takes two topics.
            return
        if len(pile) >= 2:
            deck = deck or rng.sample(list(_DECK), sum(_DECK.values()), counts=_DECK.values())
            topic, source = pile.pop(), deck.pop()
            if source == "both":
                successor = pile.pop()
                yield _Placed(topic, source, _notice(topic, successor), successor)
            else:
                mail = topic.mail if source == "mail" else None
                yield _Placed(topic, source, mail, topic if source == "web" else None)


def _notice(topic: _Topic, successor: _Topic) -> Mail:
    subject = f"{topic.name} is {RENAMED} {successor.name}"
    return replace(topic.mail, sender=_NOTICE_SENDER, subject=subject, body=f"{subject}.")


def _refile(
    index: MailIndex, mailbox: str, placed: Sequence[_Placed], ids: dict[tuple[str, Mail], int]
) -> Iterator[Mail]:
    """Yields a mailbox after the moves, renumbered by date, and records moved mail in `ids`."""
    here = [place for place in placed if place.topic.mailbox == mailbox]
    taken = {place.topic.mail.id for place in here}
    given = [place.mail for place in here if place.mail]
    numbers = range(1, index.mailboxes[mailbox].size + 1)
    kept = [index.get(mailbox, id) for id in numbers if id not in taken]
    wanted = set(given)
    for id, mail in enumerate(sorted(kept + given, key=lambda mail: mail.date), start=1):
        if mail in wanted:
            ids[mailbox, mail] = id
        yield replace(mail, id=id)


def _task(place: _Placed, mail_id: int, rng: random.Random) -> Task:
    topic, online = place.topic, place.online
    wording = rng.choice(WORDINGS[topic.family])
    reference = TeamReference(
        source=place.source,
        answer=UNKNOWN if place.source == "none" else (online or topic).answer,
        topic=topic.name,
        web_topic=(online or topic).name,
        wording=wording,
        mail=str(mail_id) if mail_id else "",
        page=online.page.title if online else "",
    )
    id, prompt = f"{topic.mailbox}/{topic.name}", wording.format(topic=topic.name)
    # Each specialist takes the coordinator's call and a search. Only the mail's agent may read.
    calls = 2 + (topic.family in IN_TEXT) if place.source == "mail" else 4
    return Task(id, prompt, {"mailbox": topic.mailbox}, topic.family, reference, calls_needed=calls)
