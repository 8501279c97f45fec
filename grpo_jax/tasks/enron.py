"""Questions about the Enron corpus, or about any other mail."""

import functools
import itertools
import logging
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grpo_jax import seeds
from grpo_jax.tasks import mail_files
from grpo_jax.tasks.cache_folders import built_once
from grpo_jax.tasks.mail_demonstrations import demonstrate
from grpo_jax.tasks.mail_questions import Question, Split, generate_questions
from grpo_jax.tasks.mail_verifier import verify
from grpo_jax.tasks.splits import arrival_order
from grpo_jax.tasks.suite import Suite
from grpo_jax.tools.email import MailTools
from grpo_jax.tools.email_index import FORMAT_VERSION, Mail, MailIndex, split_words, write_index
from grpo_jax.types import InputError, Task

_SIXTHS: dict[Split, tuple[int, ...]] = {"test": (0, 1), "validation": (2,), "train": (3, 4, 5)}
_THREAD_MARKS = re.compile(r"^(\s*(\w{1,4}(\[\d+])?\s*:|\[[^]]*]))+")  # "AW: [list] Re[2]:"
_log = logging.getLogger(__name__)


def enron_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    sizes: Mapping[str, int],
    max_hits: int = MailTools.max_hits,
    read_chars: int = MailTools.read_chars,
) -> Suite:
    """`path` is a folder, an archive or one file of mail."""
    index, mailboxes = _load_splits(path, cache_dir, seed)
    tools = MailTools(index, max_hits, read_chars)

    def draw(
        split: Split, count: int, seed: int, is_allowed: Callable[[Question], bool]
    ) -> list[Question]:
        if count < 0:
            raise InputError(f"The number of {split} questions cannot be {count}.")
        generated = generate_questions(tools, mailboxes[split], split, seed, is_allowed)
        questions = list(itertools.islice(generated, count))
        if len(questions) < count:
            raise InputError(
                f"The mail at {path} yields only {len(questions)} distinct {split} questions, and "
                f"{count} are needed. Ask for fewer, or give more mail."
            )
        return questions

    # Held-out questions come first, so that they do not change with the size of the training set.
    test = draw("test", sizes["test"], seed, _apart_from([]))
    validation = draw("validation", sizes["validation"], seed, _apart_from(test))
    train = draw("train", sizes["train"], seed, _apart_from(test + validation))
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
        verify=verify,
        demonstrate=functools.partial(demonstrate, environment),
        stream=stream,
    )


def load_index(path: str, cache_dir: str) -> MailIndex:
    """Builds the dataset and its search index once for each state of the mail at `path`."""
    source = mail_files.locate(path)
    cache = built_once(cache_dir, _cache_name(source), functools.partial(_build, source))
    return MailIndex(cache / "index")


def _cache_name(source: Path) -> str:
    return f"mail-v{FORMAT_VERSION}-{mail_files.fingerprint(source)}"


def _build(source: Path, cache: Path) -> None:
    from grpo_jax.tasks.mail_dataset import Maildir  # TFDS takes seconds to import.

    _log.info("Indexing %s.", source)
    write_index(cache / "index", Maildir(source, cache / "tfds").mailboxes())


def _load_splits(path: str, cache_dir: str, seed: int) -> tuple[MailIndex, dict[Split, list[str]]]:
    """Where the mailboxes are too few to deal out, each is divided into one for each split."""
    index = load_index(path, cache_dir)
    names = sorted(index.mailboxes)
    if len(names) >= len(_SIXTHS):
        return index, split_mailboxes(names, path, seed)
    _log.info("Dividing %s by thread, for training, validation and test.", " and ".join(names))
    parts = {split: [f"{name}/{split}" for name in names] for split in _SIXTHS}

    def divide(cache: Path) -> None:
        divided = (
            (part, _share_of(index, name, split, seed))
            for split in parts
            for name, part in zip(names, parts[split], strict=True)
        )
        write_index(cache / "index", divided)

    name = f"{_cache_name(mail_files.locate(path))}-threads-{seed}"
    folder = built_once(cache_dir, name, divide)
    return MailIndex(folder / "index"), parts | {"stream": parts["train"]}


def _share_of(index: MailIndex, mailbox: str, split: Split, seed: int) -> Iterator[Mail]:
    """Numbered anew. Replies quote each other, so a thread stays whole."""
    ids = itertools.count(1)
    for id in range(1, index.mailboxes[mailbox].size + 1):
        mail = index.get(mailbox, id)
        assert mail is not None
        thread = split_words(_THREAD_MARKS.sub("", mail.subject))
        if seeds.derive(seed, "thread", *thread) % 6 in _SIXTHS[split]:
            yield replace(mail, id=next(ids))


def split_mailboxes(names: list[str], path: str, seed: int) -> dict[Split, list[str]]:
    """A third for testing, a sixth for validation and the rest for training."""
    if len(names) < len(_SIXTHS):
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


def _apart_from(others: Sequence[Question]) -> Callable[[Question], bool]:
    """Bars the prompts of `others`, and their mail in whichever mailbox it lies."""
    prompts = {question.task.prompt for question in others}
    mails = {mail for question in others for mail in question.mails}
    return lambda question: question.task.prompt not in prompts and mails.isdisjoint(question.mails)
