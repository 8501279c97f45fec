"""Mailboxes and a web in which a draw, and nothing in a question, decides where its answer lies.

Real mail and real paragraphs are about such different things that a question would give its
source away. So each topic's document is moved to the mailbox, moved to the web, or taken away.
"""

import functools
import itertools
import json
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_jax import records, seeds
from grpo_jax.tasks import mail_files, web_files
from grpo_jax.tasks.cache_folders import built_once
from grpo_jax.tasks.enron import load_index, split_mailboxes
from grpo_jax.tasks.enron_web_families import FAMILIES
from grpo_jax.tasks.enron_web_team import RENAMED
from grpo_jax.tasks.enron_web_topics import Topic, choose_topics
from grpo_jax.tasks.enron_web_verifier import Reference, Source
from grpo_jax.tasks.mail_questions import Split
from grpo_jax.tools.email import UNKNOWN
from grpo_jax.tools.email_index import FORMAT_VERSION, Mail, MailIndex, Person, write_index
from grpo_jax.tools.web_index import PageIndex, write_pages
from grpo_jax.types import InputError, Task

_WORLD_VERSION = 1
_DECK: dict[Source, int] = {"mail": 8, "web": 6, "both": 3, "none": 3}
_NOTICE_SENDER = Person("Records", "records@example.com")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class World:
    mail: MailIndex
    pages: PageIndex
    tasks: dict[Split, list[Task]]  # Any prefix of a list has about the shares of `_DECK`.


@dataclass(frozen=True)
class _Placed:
    topic: Topic
    source: Source
    mail: Mail | None  # What the mailbox holds on the topic.
    online: Topic | None  # Whose page the web holds for it.


def load_world(mail_path: str, web_path: str, *, cache_dir: str, seed: int) -> World:
    """Builds it once for each seed and each state of the data."""
    files = web_files.locate(web_path)
    data = f"{mail_files.fingerprint(mail_files.locate(mail_path))}-{web_files.fingerprint(files)}"
    name = f"enron-web-v{_WORLD_VERSION}.{FORMAT_VERSION}-{data}-{seed}"
    folder = built_once(
        cache_dir, name, functools.partial(_build, mail_path, files, cache_dir, seed)
    )
    try:
        stored = json.loads((folder / "tasks.json").read_bytes())
        tasks = {split: records.from_data(list[Task], stored[split]) for split in stored}
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is damaged ({type(error).__name__}). Delete it.") from None
    return World(MailIndex(folder / "mail"), PageIndex(folder / "pages.sqlite"), tasks)


def _build(mail_path: str, files: Sequence[Path], cache_dir: str, seed: int, folder: Path) -> None:
    from grpo_jax.tasks.web_dataset import HotpotPages  # TFDS takes seconds to import.

    pages = HotpotPages.load(files, lambda: web_files.read_pages(files), cache_dir)
    index = load_index(mail_path, cache_dir)
    mailboxes = split_mailboxes(sorted(index.mailboxes), mail_path, seed)
    _log.info("Choosing topics from the mail and from %d pages.", len(pages))
    topics = choose_topics(index, mailboxes, pages, seed, folder / "candidates.sqlite")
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


def _deal(topics: Sequence[Topic], rng: random.Random) -> Iterator[_Placed]:
    """The families take turns, and each topic's source is the next card of a shuffled deck."""
    piles = [[topic for topic in topics if topic.family == family] for family in FAMILIES]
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


def _notice(topic: Topic, successor: Topic) -> Mail:
    subject = f"{topic.name} is {RENAMED} {successor.name}"
    return replace(topic.mail, sender=_NOTICE_SENDER, subject=subject, body=f"{subject}.")


def _refile(
    index: MailIndex, mailbox: str, placed: Sequence[_Placed], ids: dict[tuple[str, Mail], int]
) -> Iterator[Mail]:
    """The mailbox after the moves, numbered anew by date. Notes the moved mail's ids in `ids`."""
    here = [place for place in placed if place.topic.mailbox == mailbox]
    taken = {place.topic.mail.id for place in here}
    given = [place.mail for place in here if place.mail]
    numbers = range(1, index.mailboxes[mailbox].size + 1)
    kept = [mail for id in numbers if id not in taken and (mail := index.get(mailbox, id))]
    wanted = set(given)
    for id, mail in enumerate(sorted(kept + given, key=lambda mail: mail.date), start=1):
        if mail in wanted:
            ids[mailbox, mail] = id
        yield replace(mail, id=id)


def _task(place: _Placed, mail_id: int, rng: random.Random) -> Task:
    topic, online = place.topic, place.online
    wording = rng.choice(FAMILIES[topic.family].wordings)
    reference = Reference(
        source=place.source,
        answer=UNKNOWN if place.source == "none" else (online or topic).answer,
        topic=topic.name,
        web_topic=(online or topic).name,
        wording=wording,
        mail=str(mail_id) if mail_id else "",
        page=online.page.title if online else "",
    )
    id, prompt = f"{topic.mailbox}/{topic.name}", wording.format(topic=topic.name)
    return Task(id, prompt, {"mailbox": topic.mailbox}, topic.family, reference)
