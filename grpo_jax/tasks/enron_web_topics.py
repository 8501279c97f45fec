"""The real mails and paragraphs that a question can be about, chosen before they are placed."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from grpo_jax import seeds
from grpo_jax.tasks.enron_web_families import FAMILIES
from grpo_jax.tasks.mail_questions import Split, plain_name, topic_of
from grpo_jax.text import clip
from grpo_jax.tools.email_index import Mail, MailIndex, Person, Query
from grpo_jax.tools.web import Page
from grpo_jax.tools.web_index import PageIndex, write_pages

FACT_CHARS = 140  # An answer lies within this much of the start of its paragraph.
NAME_CHARS = 28
_TITLE = re.compile(r"([^\W_]+(?: [^\W_]+){0,3})(?: \(.*\))?")
_MOST_MAILS_TRIED = 3_000  # In each mailbox.
_MOST_PAGE_TOPICS = 10_000
_MOST_MENTIONS = 10  # Words that more documents than this hold do not name one of them.
_PAGE_SHARES: dict[Split, int] = {"train": 5, "validation": 1, "test": 2, "stream": 2}
_DATE_SHARE = 0.2  # Of the mail that could be asked about either way.
_STREAM_SHARE = 0.25  # Of the training mailboxes' topics.


@dataclass(frozen=True)
class Topic:
    """One document, in both of its forms: the real one, and a copy for the other source."""

    name: str
    family: str
    answer: str
    split: Split
    mailbox: str  # The asker's.
    mail: Mail  # Its id is 0 if it is the copy.
    page: Page


def choose_topics(
    index: MailIndex,
    mailboxes: dict[Split, list[str]],
    pages: Sequence[Page],
    seed: int,
    scratch: Path,
) -> list[Topic]:
    """Topics that one document alone answers for, so that taking it away leaves no answer."""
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
) -> Iterator[Topic]:
    box = index.mailboxes[mailbox]
    for id in rng.sample(range(1, box.size + 1), min(box.size, _MOST_MAILS_TRIED)):
        mail = index.get(mailbox, id)
        assert mail is not None
        name, author = topic_of(clip(mail.subject, 2 * NAME_CHARS)), plain_name(mail.sender.name)
        if not (name and author and mail.date) or len(name) > NAME_CHARS:
            continue
        if index.search(mailbox, Query(words=name), 2) != [mail]:  # A reply may quote the answer.
            continue
        is_free_guess = author == box.owner
        family = "date" if is_free_guess or rng.random() < _DATE_SHARE else "author"
        answer = mail.date if family == "date" else author
        if not _gives_away(name, answer):
            url = f"https://memos.example/{quote(name)}"
            page = Page(name, url, f"Memo by {author}, dated {mail.date}.")
            is_streamed = split == "train" and rng.random() < _STREAM_SHARE
            yield Topic(
                name, family, answer, "stream" if is_streamed else split, mailbox, mail, page
            )


def _page_topics(
    index: MailIndex, mailboxes: dict[Split, list[str]], pages: Sequence[Page], rng: random.Random
) -> Iterator[Topic]:
    facts = [(page, found) for page in pages if (found := list(_facts(page)))]
    for page, found in rng.sample(facts, min(len(facts), _MOST_PAGE_TOPICS)):
        name, family, answer = rng.choice(found)
        (split,) = rng.choices(list(_PAGE_SHARES), list(_PAGE_SHARES.values()))
        mailbox = rng.choice(mailboxes[split])
        mentions = index.search(mailbox, Query(words=name), _MOST_MENTIONS + 1)
        is_unanswered = not any(answer in " ".join(mail.body.split()) for mail in mentions)
        is_unused = not index.search(mailbox, Query(subject=name), 1)
        if is_unanswered and is_unused and len(mentions) <= _MOST_MENTIONS:
            envelope = index.get(mailbox, rng.randint(1, index.mailboxes[mailbox].size))
            assert envelope is not None
            owner = Person(index.mailboxes[mailbox].owner, "")
            mail = replace(envelope, recipients=(owner,), subject=name, body=page.text, id=0)
            yield Topic(name, family, answer, split, mailbox, mail, page)


def _facts(page: Page) -> Iterator[tuple[str, str, str]]:
    """(name, family, answer) for each question that the page's opening answers."""
    title = _TITLE.fullmatch(page.title)
    if title and len(name := title[1]) <= NAME_CHARS:
        for family, kind in FAMILIES.items():
            fact = kind.pattern.match(page.text) if kind.pattern else None
            is_shown = fact and clip(page.text, FACT_CHARS).startswith(page.text[: fact.end()])
            if fact and is_shown and not _gives_away(name, fact[1]):
                yield name, family, fact[1]


def _gives_away(name: str, answer: str) -> bool:
    return not set(name.lower().split()).isdisjoint(answer.lower().split())


def _has_no_rival_page(pages: PageIndex, topic: Topic) -> bool:
    if pages.search(topic.name, 2, in_title=True) != [topic.page]:
        return False
    first, *others = pages.search(topic.name, _MOST_MENTIONS + 1)
    is_unanswered = not any(topic.answer in page.text for page in others)
    return first == topic.page and is_unanswered and len(others) < _MOST_MENTIONS
