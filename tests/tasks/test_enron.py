import asyncio
import itertools
import json
import re
import shutil
import tarfile
from collections import Counter

import pytest

from grpo_jax.tasks import enron
from grpo_jax.tasks.enron import enron_suite, load_index
from grpo_jax.tasks.enron import files as mail_files
from grpo_jax.tasks.enron.mailbox import MailQuery, MailTools
from grpo_jax.tasks.enron.parsing import parse_mail
from grpo_jax.tasks.enron.questions import generate_questions
from grpo_jax.tasks.enron.scoring import WORDINGS
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.types import InputError


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    write_sample_maildir(folder, seed=0)
    return folder


@pytest.fixture(scope="module")
def build(sample, tmp_path_factory):
    cache_dir = str(tmp_path_factory.mktemp("cache"))

    def build(path=sample, seed=0, **changes):
        sizes = {"train": 96, "validation": 32, "test": 48}
        return enron_suite(str(path), cache_dir=cache_dir, seed=seed, sizes=sizes | changes)

    return build


@pytest.fixture(scope="module")
def suite(build):
    return build()


def write_mail(file, subject="Harbor lease", sender="ada.moss", body="Hi", newline="\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    text = (
        f"Message-ID: <{file.parent.name}{file.name}>\nDate: 1 May 2001 09:00 -0600\n"
        f"From: {sender}@example.com\nTo: ben.reed@example.com\nSubject: {subject}\n\n{body}\n"
    )
    file.write_bytes(text.replace("\n", newline).encode())


def demonstrations(suite, tasks, kind):
    async def run():
        return [await suite.demonstrate(task, kind, 0) for task in tasks]

    return asyncio.run(run())


def mailboxes(tasks):
    return {task.context["mailbox"] for task in tasks}


def test_every_question_is_solved_by_its_demonstration(suite):
    tasks = [*suite.train, *suite.validation, *suite.test]
    assert {task.family for task in suite.test} == set(WORDINGS)
    for task, trajectory in zip(tasks, demonstrations(suite, tasks, "correct"), strict=True):
        verdict = suite.verify(task, trajectory)
        assert verdict.success and verdict.right_tools and verdict.reward == 1
        assert task.reference["answer"] in trajectory.messages[-2].content
        assert task.reference["answer"].lower() not in task.prompt.lower()


def test_format_demonstrations_show_the_form_and_not_the_choice(suite):
    shown = demonstrations(suite, suite.train, "format")
    assert shown == demonstrations(suite, suite.train, "format")
    pairs = list(zip(suite.train, shown, strict=True))
    assert 0 < sum(suite.verify(*pair).success for pair in pairs) < 0.35 * len(pairs)
    wrong = sum(json.loads(d.tool_calls[0].arguments) != t.reference["search"] for t, d in pairs)
    assert 0.15 < wrong / len(pairs) < 0.35
    arguments = {key for d in shown for call in d.tool_calls for key in json.loads(call.arguments)}
    assert arguments == {"words", "sender", "recipient", "date", "id"}


def test_splits_differ_in_mailboxes_and_wordings(suite):
    boxes = [mailboxes(tasks) for tasks in (suite.train, suite.validation, suite.test)]
    assert list(map(len, boxes)) == [3, 1, 2] and len(set().union(*boxes)) == 6
    assert {task.reference["wording"] for task in suite.train} == {"seen"}
    assert 14 <= sum(task.reference["wording"] == "unseen" for task in suite.test) <= 34
    wordings = [w for family in WORDINGS.values() for w in family]
    assert len(set(wordings)) == len(wordings)
    for family in WORDINGS.values():
        assert len({frozenset(re.findall(r"{\w+}", wording)) for wording in family}) == 1


def test_questions_depend_on_the_seed_alone(suite, build):
    assert build(train=8).test == suite.test
    assert build(seed=1, train=8).test != suite.test


def test_the_stream_is_fresh_and_repeats_itself(suite):
    stream = suite.stream(200, 0)
    counts = Counter(task.prompt for task in stream)
    assert len({task.id for task in stream}) == 200
    assert 0.15 < 1 - len(counts) / 200 < 0.35 and max(counts.values()) >= 4
    assert mailboxes(stream) == mailboxes(suite.train)
    assert counts.keys().isdisjoint(task.prompt for task in suite.train)
    assert suite.stream(20, 0) == suite.stream(20, 0) != suite.stream(20, 1)


def test_mail_shared_by_mailboxes_is_asked_about_in_one_split(sample, build, tmp_path):
    for name in "abc":
        shutil.copytree(min((sample / "maildir").iterdir()), tmp_path / name)
    suite = build(tmp_path, train=16, validation=16, test=16)
    splits = (suite.train, suite.validation, suite.test)
    sources = [{id for task in tasks for id in task.reference["sources"]} for tasks in splits]
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(sources, 2))


def test_one_mbox_is_divided_by_thread(sample, build, tmp_path):
    mails = [file.read_text() for file in sorted(min((sample / "maildir").iterdir()).glob("*/*"))]
    mails += [mail.replace("Subject:", "Subject: AW: [ext] Re:") for mail in mails]
    (tmp_path / "ada.mbox").write_text("".join(f"From ada\n{mail}\n" for mail in mails))
    suite = build(tmp_path / "ada.mbox", train=16, validation=8, test=8)
    tasks = [*suite.train, *suite.validation, *suite.test, *suite.stream(4, 0)]
    for task, trajectory in zip(tasks, demonstrations(suite, tasks, "correct"), strict=True):
        assert suite.verify(task, trajectory).success
    assert mailboxes([*suite.train, *suite.stream(4, 0)]) == {"ada/train"}
    assert mailboxes(suite.test) == {"ada/test"}

    index, _ = enron._load_splits(str(tmp_path / "ada.mbox"), str(tmp_path / "cache"), 0)
    parts = [index.search(name, MailQuery(), 999) for name in index.mailboxes]
    threads = [{mail.subject.removeprefix("AW: [ext] Re: ") for mail in part} for part in parts]
    assert sum(map(len, parts)) == 160
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(threads, 2))


def test_ambiguous_questions_are_not_asked(tmp_path):
    inbox = tmp_path / "maildir" / "ben" / "inbox"
    write_mail(inbox / "1.", body="It is $5 or $6, from 9-11 am. Call 555-0101.")
    write_mail(inbox / "2.", "Re: Harbor lease", "cal.dunn", "See below. Sent: 3:00 pm, $7")
    tools = MailTools(load_index(str(tmp_path), str(tmp_path / "cache")))
    questions = generate_questions(tools, ["ben"], "test", 0, lambda question: True)
    assert {question.task.family for question in questions} == {"date", "subject", "phone"}


@pytest.mark.parametrize("form", ["gztar", "zip"])
def test_an_archive_reads_like_its_folder(sample, tmp_path, form):
    shutil.make_archive(tmp_path / "maildir", form, sample)
    (tmp_path / "notes.txt").write_text("Beside the archive.")

    def contents(path):
        files = mail_files.read_files(mail_files.locate(str(path)))
        return sorted((mailbox, content) for mailbox, _, content in files)

    assert contents(tmp_path) == contents(sample) == contents(sample / "maildir")


def test_copies_merge_strays_are_reported_and_changes_rebuild(tmp_path, caplog, capfd):
    box, cache = tmp_path / "maildir" / "ben", tmp_path / "cache"
    write_mail(box / "inbox" / "1.", body="One two")
    write_mail(box / "all_documents" / "9.", body="One \ntwo", newline="\r\n")
    (box / "inbox" / "notes").write_text("No mail here.")
    (mail,) = load_index(str(tmp_path), str(cache)).search("ben", MailQuery(words="two"), 9)
    assert (mail.id, mail.sender.name, mail.recipients[0].name) == (1, "Ada Moss", "Ben Reed")
    assert [record.getMessage()[:15] for record in caplog.records] == ["Skipped 1 files"]
    assert capfd.readouterr().out == ""

    load_index(str(tmp_path), str(cache))
    assert len(list(cache.iterdir())) == 1
    write_mail(box / "inbox" / "2.", "Another")
    assert load_index(str(tmp_path), str(cache)).mailboxes["ben"].size == 2


def test_a_cut_archive_is_refused_and_leaves_no_cache(sample, tmp_path):
    archive = tmp_path / "maildir.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(sample / "maildir", "maildir")
    archive.write_bytes(archive.read_bytes()[:-5000])
    with pytest.raises(InputError, match="Cannot read"):
        load_index(str(archive), str(tmp_path / "cache"))
    assert not list((tmp_path / "cache").iterdir())


def test_wrong_input_gives_one_message(sample, build, tmp_path):
    with pytest.raises(InputError, match="no mail at"):
        build(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no mail"):
        build(tmp_path)
    (tmp_path / "mail.csv").write_text("file,message")
    with pytest.raises(InputError, match="neither"):
        build(tmp_path / "mail.csv")
    for tray in ("inbox", "sent", "drafts"):
        write_mail(tmp_path / "ben" / tray / "1.")
    with pytest.raises(InputError, match="yields only"):
        build(tmp_path / "ben")
    with pytest.raises(InputError, match="yields only"):
        build(test=0, validation=10_000)


@pytest.mark.parametrize("archive", ["maildir.tar.gz", "kaminski-v.tar.gz"])
@pytest.mark.slow
def test_real_mail_parses(public_data, archive):
    files = list(itertools.islice(mail_files.read_files(public_data / "enron" / archive), 300))
    assert len({mailbox for mailbox, _, _ in files}) == 1
    mails = [parse_mail(content) for _, _, content in files]
    assert all(mail.sender.name and mail.date and "\r" not in mail.body for mail in mails)
