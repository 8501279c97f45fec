"""Questions about the Enron corpus, or about any mail in its layout."""

import functools
import itertools
import logging
import random
from collections.abc import Callable, Sequence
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
from grpo_jax.tools.email_index import FORMAT_VERSION, MailIndex, write_index
from grpo_jax.types import InputError, Task

_log = logging.getLogger(__name__)


def enron_suite(
    path: str,
    *,
    cache_dir: str,
    seed: int,
    num_train: int,
    num_validation: int,
    num_test: int,
    max_hits: int = MailTools.max_hits,
    read_chars: int = MailTools.read_chars,
) -> Suite:
    """`path` is a maildir folder, an archive of one, or a folder that holds either."""
    tools = MailTools(load_index(path, cache_dir), max_hits, read_chars)
    mailboxes = split_mailboxes(sorted(tools.index.mailboxes), path, seed)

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
    test = draw("test", num_test, seed, _apart_from([]))
    validation = draw("validation", num_validation, seed, _apart_from(test))
    train = draw("train", num_train, seed, _apart_from(test + validation))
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
    name = f"mail-v{FORMAT_VERSION}-{mail_files.fingerprint(source)}"
    return MailIndex(built_once(cache_dir, name, functools.partial(_build, source)) / "index")


def _build(source: Path, cache: Path) -> None:
    from grpo_jax.tasks.mail_dataset import Maildir  # TFDS takes seconds to import.

    _log.info("Indexing %s.", source)
    write_index(cache / "index", Maildir(source, cache / "tfds").mailboxes())


def split_mailboxes(names: list[str], path: str, seed: int) -> dict[Split, list[str]]:
    """A third for testing, a sixth for validation and the rest for training."""
    if len(names) < 3:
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
