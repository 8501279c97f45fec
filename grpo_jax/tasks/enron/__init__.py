"""Questions about the Enron corpus, or any other mail, answered with `search` and `read`.

    search(words: harbor lease, sender: Ada Moss)
    -> [41] from: Ada Moss, date: 2001-05-01, subject: Harbor lease audit
    read(41)
    -> [41] to: Ben Reed, text: Please call me at 713-555-0142 about the figures.
    713-555-0142 [41]

`files` and `parsing` read the mail, `mailbox` indexes it and has the tools, `questions` draws the
tasks, and `scoring` has their families, the reward and the demonstrations. `free_questions` adds
training questions about what a mail says, for which `passages` finds the place to read.

A third of the mailboxes is for testing, a sixth for validation and the rest for training. Mail that
lies in several mailboxes is asked about in one split only. With fewer than three mailboxes, each is
divided by thread in about those shares, into `ada/test` and so on. A thread is a subject without
marks such as `Re:`, so a reply under a new subject can quote another part's mail. The stream asks,
in all wordings, about training mail that no training question uses.
"""

import collections
import functools
import itertools
import json
import logging
import random
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from grpo_jax import records, seeds
from grpo_jax.data.cache import built_once, fingerprint
from grpo_jax.data.splits import arrival_order
from grpo_jax.tasks.enron import free_questions, scoring
from grpo_jax.tasks.enron.files import list_folder, locate, read_files
from grpo_jax.tasks.enron.mailbox import FORMAT_VERSION, Mail, MailIndex, MailTools, write_index
from grpo_jax.tasks.enron.parsing import identity_of, parse_mail
from grpo_jax.tasks.enron.questions import MailQuestion, Split, generate_questions
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import Suite, cache_dir, data_path, scripted, split_sizes, take
from grpo_jax.text import split_words
from grpo_jax.types import InputError, Task

# Of six buckets that threads are hashed into, those that each split gets.
_THREAD_BUCKETS: dict[Split, tuple[int, ...]] = {
    "test": (0, 1),
    "validation": (2,),
    "train": (3, 4, 5),
}
_THREAD_MARKS = re.compile(r"^(\s*(\w{1,4}(\[\d+])?\s*:|\[[^]]*]))+")  # "AW: [list] Re[2]:"

_SKIPPED = "Skipped %d files or entries that have no From header or lie in no mailbox, such as %s."
_UNDATED = "%d mails have no readable date, such as %s."
_DAMAGED = (
    "%d mails have bytes that are not in their declared character set (UTF-8 if they declare "
    "none), such as %s. Those bytes are read as U+FFFD."
)

_log = logging.getLogger(__name__)


def build(config: ConfigDict) -> Suite:
    """Returns `enron_suite` for the mail at `data.path`, or for sample mail."""
    data, what = config.data, "the Enron maildir: a folder or an archive"
    with data_path(config, what, write_sample_maildir) as path:
        return enron_suite(
            path,
            cache_dir=cache_dir(config),
            seed=data.seed,
            sizes=split_sizes(config),
            max_hits=data.max_hits,
            read_chars=data.read_chars,
            free_share=data.free_questions,
            finds_passages=reads_passages(config),
        )


def reads_passages(config: ConfigDict) -> bool:
    """Returns `data.read_passages`, which by default is on only for free questions."""
    data = config.data
    return data.free_questions > 0 if data.read_passages is None else data.read_passages


def enron_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    max_hits: int = MailTools.max_hits,
    read_chars: int = MailTools.read_chars,
    free_share: float = 0.0,
    finds_passages: bool = False,
) -> Suite:
    """Returns questions about the mail at `path`: a folder, an archive or one file.

    `sizes` gives the number of questions for "train", "validation" and "test". Of the training
    questions, `free_share` are `free_questions`, or as many as the mail yields. They need
    `finds_passages`, with which `read` also takes words.
    """
    if free_share and not finds_passages:
        raise InputError("Free questions need data.read_passages. Set it, or free_questions=0.")
    index, mailboxes = _load_splits(path, cache_dir, seed)
    tools = MailTools(index, max_hits, read_chars, finds_passages=finds_passages)

    def draw(
        split: Split, count: int, seed: int, is_allowed: Callable[[MailQuestion], bool]
    ) -> list[MailQuestion]:
        generated = generate_questions(tools, mailboxes[split], split, seed, is_allowed)
        return take(generated, count, split, f"The mail at {path}")

    # Held-out questions come first, so that they do not change with the size of the training set.
    test = draw("test", sizes["test"], seed, _apart_from([]))
    validation = draw("validation", sizes["validation"], seed, _apart_from(test))
    is_apart = _apart_from(test + validation)
    generated = free_questions.generate_free_questions(tools, mailboxes["train"], seed, is_apart)
    free = list(itertools.islice(generated, int(free_share * sizes["train"])))
    if len(free) < int(free_share * sizes["train"]):
        _log.warning("The mail yields only %d free questions, which need English prose.", len(free))
    train = _interleaved(draw("train", sizes["train"] - len(free), seed, is_apart), free)
    is_fresh = _apart_from(test + validation + train)

    def stream(n: int, stream_seed: int) -> list[Task]:
        order = arrival_order(n, seeds.derive(seed, stream_seed, "arrivals"))
        fresh = draw("stream", len(set(order)), seeds.derive(seed, stream_seed), is_fresh)
        random.Random(seeds.derive(seed, stream_seed, "mix")).shuffle(fresh)
        return [replace(fresh[k].task, id=f"stream/{stream_seed}/{i}") for i, k in enumerate(order)]

    environment = tools.environment()
    return Suite(
        environment=environment,
        train=[question.task for question in train],
        validation=[question.task for question in validation],
        test=[question.task for question in test],
        verify=lambda task, trajectory: _rules(task).verify(task, trajectory),
        demonstrate=scripted(environment, lambda task, *rest: _rules(task).script(task, *rest)),
        stream=stream,
    )


def _rules(task: Task) -> ModuleType:
    """Returns the module with a question's `verify` and `script`."""
    return free_questions if task.family == free_questions.FAMILY else scoring


def _interleaved(*lists: Sequence[MailQuestion]) -> list[MailQuestion]:
    """Merges lists evenly, so that any prefix has each one's share."""
    placed = ((i / len(each), question) for each in lists for i, question in enumerate(each))
    return [question for _, question in sorted(placed, key=lambda pair: pair[0])]


def load_index(path: str, cache_dir: str) -> MailIndex:
    """Returns the search index of the mail at `path`, built once for each state of that mail.

    Ids count from 1 within each mailbox, by date. Warnings about the mail appear only when the
    index is built. The cache holds the mail's text.
    """
    source = locate(path)
    cache = built_once(cache_dir, _cache_name(source), functools.partial(_build_index, source))
    return MailIndex(cache / "index")


def _cache_name(source: Path) -> str:
    return f"mail-v{FORMAT_VERSION}-{fingerprint([source], list_folder)}"


def _load_splits(path: str, cache_dir: str, seed: int) -> tuple[MailIndex, dict[Split, list[str]]]:
    """Returns the index and each split's mailboxes, dividing them by thread if they are too few."""
    index = load_index(path, cache_dir)
    names = sorted(index.mailboxes)
    if len(names) >= len(_THREAD_BUCKETS):
        return index, split_mailboxes(names, path, seed)
    _log.info("Dividing %s by thread, for training, validation and test.", " and ".join(names))
    parts = {split: [f"{name}/{split}" for name in names] for split in _THREAD_BUCKETS}

    def divide(cache: Path) -> None:
        divided = (
            (part, _share_of(index, name, split, seed))
            for split in parts
            for name, part in zip(names, parts[split], strict=True)
        )
        write_index(cache / "index", divided)

    name = f"{_cache_name(locate(path))}-threads-{seed}"
    folder = built_once(cache_dir, name, divide)
    return MailIndex(folder / "index"), parts | {"stream": parts["train"]}


def _share_of(index: MailIndex, mailbox: str, split: Split, seed: int) -> Iterator[Mail]:
    """Yields one split's part of a mailbox, with new ids. Threads stay whole, as replies quote."""
    ids = itertools.count(1)
    for id in range(1, index.mailboxes[mailbox].size + 1):
        mail = index.get(mailbox, id)
        thread = split_words(_THREAD_MARKS.sub("", mail.subject))
        if seeds.derive(seed, "thread", *thread) % 6 in _THREAD_BUCKETS[split]:
            yield replace(mail, id=next(ids))


def split_mailboxes(names: list[str], path: str, seed: int) -> dict[Split, list[str]]:
    """Returns each split's mailboxes: a third to test, a sixth to validate, the rest to train."""
    if len(names) < len(_THREAD_BUCKETS):
        raise InputError(
            f"Training, validation and test need a mailbox each, but {path} holds only {names}."
        )
    names = random.Random(seeds.derive(seed, "mailboxes")).sample(names, len(names))
    tested = len(names) // 3
    held_out = tested + max(1, len(names) // 6)
    return {
        "test": names[:tested],
        "validation": names[tested:held_out],
        "train": names[held_out:],
        "stream": names[held_out:],
    }


def _apart_from(others: Sequence[MailQuestion]) -> Callable[[MailQuestion], bool]:
    """Returns a filter that refuses the prompts of `others`, and any copy of their mail."""
    prompts = {question.task.prompt for question in others}
    mails = {mail for question in others for mail in question.mails}
    return lambda question: question.task.prompt not in prompts and mails.isdisjoint(question.mails)


def _build_index(source: Path, cache: Path) -> None:
    """Parses the mail and writes its index, with one mailbox in memory at a time."""
    _log.info("Indexing %s.", source)
    counts = collections.Counter[str]()

    def distinct_mails(file: Path) -> Iterator[Mail]:
        with file.open() as lines:
            copies = collections.Counter(lines)
        # Sorted, so that ids do not depend on the order of an archive's members.
        mails = (records.from_data(Mail, json.loads(line)) for line in sorted(copies))
        distinct = {identity_of(mail): mail for mail in mails}
        counts.update(found=copies.total(), distinct=len(distinct))
        for id, identity in enumerate(sorted(distinct), start=1):
            yield replace(distinct[identity], id=id)

    with tempfile.TemporaryDirectory(dir=cache) as spool:
        files = _sort_into_mailboxes(source, Path(spool))
        write_index(cache / "index", ((box, distinct_mails(files[box])) for box in sorted(files)))
    _log.info("Read %d mails. Without copies there are %d.", counts["found"], counts["distinct"])


def _sort_into_mailboxes(source: Path, spool: Path) -> dict[str, Path]:
    """Parses the mail into a JSON Lines file for each mailbox, as archives come in any order."""
    files: dict[str, Path] = {}
    skipped, undated, damaged = [], [], []
    for mailbox, name, content in read_files(source):
        mail = parse_mail(content) if mailbox else None
        if mail is None:
            skipped.append(name)
            continue
        if not mail.date:
            undated.append(name)
        if "\ufffd" in repr(mail):
            damaged.append(name)
        with files.setdefault(mailbox, spool / f"{len(files)}.jsonl").open("a") as lines:
            print(json.dumps(records.to_data(mail)), file=lines)
    if not files:
        raise InputError(
            f"{source} holds no mail: neither mailbox/folder/message, nor mbox or .eml files, "
            "nor a CSV file with the columns file and message. Give an archive by its own path."
        )
    for warning, places in ((_SKIPPED, skipped), (_UNDATED, undated), (_DAMAGED, damaged)):
        if places:
            _log.warning(warning, len(places), ", ".join(map(repr, places[:5])))
    return files
