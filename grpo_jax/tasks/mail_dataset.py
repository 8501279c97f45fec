"""Mail as a TFDS dataset, built and read without TensorFlow."""

import collections
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from grpo_jax import records
from grpo_jax.tasks import mail_files
from grpo_jax.tasks.mail_parsing import identity_of, parse_mail
from grpo_jax.tasks.record_dataset import quiet
from grpo_jax.tools.email_index import Mail, Person
from grpo_jax.types import InputError

_MOST_MAILBOX_BYTES = 900_000_000  # Short of the 1 GB at which TFDS needs TensorFlow.
_log = logging.getLogger(__name__)


class Maildir(tfds.core.GeneratorBasedBuilder):
    """Each distinct mail of each mailbox, numbered by date.

    A split is one mailbox. TFDS holds a split in memory and needs TensorFlow past 1 GB, which
    the whole Enron corpus would reach.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, source: Path, data_dir: Path) -> None:
        self._source = source
        self._found = self._distinct = 0
        super().__init__(data_dir=data_dir, file_format="array_record")

    def mailboxes(self) -> Iterator[tuple[str, Iterator[Mail]]]:
        """Builds the dataset if need be, and yields each mailbox's name and mail."""
        with quiet():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            self.download_and_prepare(download_config=config)
        for split in sorted(self.info.splits):
            examples = self.as_data_source(split)
            yield examples[0]["mailbox"].decode(), map(_from_example, examples)

    def _info(self) -> tfds.core.DatasetInfo:
        text = tfds.features.Text()
        person = {"name": text, "address": text}
        features = {
            "mailbox": text,
            "id": np.int64,
            "sender": person,
            "recipients": tfds.features.Sequence(person),
            "date": text,
            "subject": text,
            "body": text,
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Mail in the layout of CMU's Enron corpus, one split to a mailbox.",
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        with tempfile.TemporaryDirectory(dir=self.data_dir) as self._spool:
            super()._download_and_prepare(*args, **kwargs)
        _log.info("Read %d mails. Without copies there are %d.", self._found, self._distinct)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        files = _sort_into_mailboxes(self._source, Path(self._spool))
        return {
            f"mailbox_{number:04}": self._generate_examples(mailbox, file)
            for number, (mailbox, file) in enumerate(sorted(files.items()))
        }

    def _generate_examples(self, mailbox: str, file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        with file.open() as spooled:
            copies = collections.Counter(spooled)
        self._found += copies.total()
        # Sorted, so that ids do not depend on the order of an archive's members.
        mails = [records.from_data(Mail, json.loads(line)) for line in sorted(copies)]
        distinct = {identity_of(mail): mail for mail in mails}
        self._distinct += len(distinct)
        for id, identity in enumerate(sorted(distinct), start=1):
            example = asdict(replace(distinct[identity], id=id))
            yield id, example | {"mailbox": mailbox, "recipients": list(example["recipients"])}


def _sort_into_mailboxes(source: Path, spool: Path) -> dict[str, Path]:
    """One pass, to one JSON Lines file for each mailbox: an archive may come in any order."""
    files: dict[str, Path] = {}
    skipped, undated, damaged = [], [], []
    for mailbox, name, content in mail_files.read_files(source):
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
            if lines.tell() > _MOST_MAILBOX_BYTES:
                raise InputError(
                    f"{name}: the mailbox {mailbox!r} passes the limit of "
                    f"{_MOST_MAILBOX_BYTES:,} bytes of text. Divide it."
                )
    if not files:
        raise InputError(
            f"{source} holds no mail: neither mailbox/folder/message, nor mbox or .eml files, "
            "nor a CSV file with the columns file and message. Give an archive by its own path."
        )
    if skipped:
        cause = "files or entries that have no From header or lie in no mailbox"
        _log.warning("Skipped %d %s, such as %s.", len(skipped), cause, _some(skipped))
    if undated:
        _log.warning("%d mails have no readable date, such as %s.", len(undated), _some(undated))
    if damaged:
        _log.warning(
            "%d mails have bytes that are not in their declared character set (UTF-8 if they "
            "declare none), such as %s. Those bytes are read as U+FFFD.",
            len(damaged),
            _some(damaged),
        )
    return files


def _some(places: list[str]) -> str:
    return ", ".join(map(repr, places[:5]))


def _from_example(example: dict[str, Any]) -> Mail:
    sender, recipients = example["sender"], example["recipients"]
    return Mail(
        sender=Person(sender["name"].decode(), sender["address"].decode()),
        recipients=tuple(
            Person(name.decode(), address.decode())
            for name, address in zip(recipients["name"], recipients["address"], strict=True)
        ),
        date=example["date"].decode(),
        subject=example["subject"].decode(),
        body=example["body"].decode(),
        id=int(example["id"]),
    )
