import csv
import io
import re
import shutil

import pytest

from grpo_jax.tasks.art_e import load_questions
from grpo_jax.tasks.enron import files as mail_files
from grpo_jax.tasks.enron import load_index
from grpo_jax.tasks.enron.parsing import parse_mail
from grpo_jax.types import InputError

BODY = "The café opens.\n\nFrom Monday on, that is.\nNote: call first."
MAILS = {
    (box, n): f"Message-ID: <{box}{n}@x>\nFrom: zoe@example.com\nSubject: {box} {n}\n\n{BODY}\n"
    for box in ("ada", "ben")
    for n in (1, 2)
}
CLEAN = [(box, parse_mail(text.encode())) for (box, _), text in MAILS.items()]


def one_each(pattern):
    return {pattern.format(box=box, n=n): text for (box, n), text in MAILS.items()}


def mboxes(pattern, escape=">", separator="From zoe Tue May  1 23:20:00 2001"):
    files = {}
    for (box, _), text in MAILS.items():
        escaped = text.replace("\nFrom ", f"\n{escape}From ")
        name = pattern.format(box=box)
        files[name] = f"{files.get(name, '')}{separator}\n{escaped}\n"
    return files


def table(delimiter=",", header=("file", "message")):
    text = io.StringIO()
    rows = [header, *one_each("{box}/inbox/{n}.").items()]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


LAYOUTS = {
    "cmu": one_each("maildir/{box}/audit/{n}."),
    "cmu, without its name": one_each("{box}/audit/{n}."),
    "a server's": one_each("{box}/Maildir/cur/{n}.host:2,S"),
    "a server's folders": one_each("{box}/Maildir/.Folder{n}/cur/{n}.host"),
    "eml": one_each("{box}/{n}.eml"),
    "eml in folders": one_each("export/{box}/Inbox/{n}.EML"),
    "mbox": mboxes("{box}.mbox"),
    "mbox, unescaped": mboxes("{box}", escape=""),
    "thunderbird": mboxes("{box}/Inbox"),
    "thunderbird, with bare separators": mboxes("{box}/Inbox", separator="From "),
    "takeout": mboxes(
        "Takeout/Mail/{box}.mbox", separator="From 1@x Tue May 01 23:20:00 +0000 2001"
    ),
    "mbox, without its first line": {
        n: t.partition("\n")[2] for n, t in mboxes("{box}.mbox").items()
    },
    "eml, with a dot first": one_each("{box}/.NET {n}.eml") | {"ada/._1.eml": "x"},
    "apple": mboxes("{box}.mbox/mbox"),
    "kaggle": {"emails.csv": table()},
    "kaggle, from a spreadsheet": {"x.CSV": f"Mail\n\n{table(';', ('File', 'Message'))};\n"},
}


def write(folder, files, encoding="utf-8", newline="\n"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("\n", newline).encode(encoding))
    return folder


def read(path):
    found = mail_files.read_files(mail_files.locate(str(path)))
    mails = [(mailbox, parse_mail(content)) for mailbox, _, content in found]
    return sorted(mails, key=lambda pair: pair[1].subject)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_mail_in_a_folder_or_an_archive(tmp_path, layout):
    folder = write(tmp_path / "mail", LAYOUTS[layout] | {".DS_Store": "x"})
    assert read(folder) == CLEAN
    assert read(shutil.make_archive(tmp_path / "flat", "zip", folder)) == CLEAN
    assert read(shutil.make_archive(tmp_path / "wrapped", "gztar", tmp_path, "mail")) == CLEAN


@pytest.mark.parametrize("layout", ["eml", "mbox", "kaggle"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, layout, encoding, newline):
    assert read(write(tmp_path, LAYOUTS[layout], encoding, newline)) == CLEAN


LATIN = "From: a\nSubject: café\nContent-Type: text/plain; charset=iso-8859-1\n\nZoë"


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("ada/1.eml", LATIN, "latin-1"),
        ("ada/1.eml", LATIN, "utf-16"),
        ("ada.mbox", f"From a\n{LATIN}", "utf-8-sig"),
        ("emails.csv", f'file,message\nada/inbox/1.,"{LATIN}"', "utf-8"),
    ],
)
def test_a_label_holds_unless_the_file_is_unicode_text(tmp_path, name, text, encoding):
    ((_, mail),) = read(write(tmp_path, {name: text}, encoding))
    assert (mail.subject, mail.body) == ("café", "Zoë")


def test_an_undeclared_code_page_is_named_and_not_guessed(tmp_path, caplog):
    with pytest.raises(InputError, match="line 2: the text is not Unicode"):
        read(write(tmp_path / "table", LAYOUTS["kaggle"], "cp1252"))
    load_index(str(write(tmp_path / "mail", LAYOUTS["eml"], "cp1252")), str(tmp_path / "cache"))
    assert re.search(r"4 mails have bytes that are not in .* such as 'ada/1.eml'", caplog.text)


@pytest.mark.parametrize(
    "files",
    [
        one_each("{box}{n}.eml"),
        one_each("{box}/{n}."),
        one_each("cur/{box}{n}"),
        mboxes("{box}.mbox") | {"Inbox.mbox": mboxes("{box}")["ada"]},
    ],
)
def test_the_folders_of_one_person_are_one_mailbox(tmp_path, files):
    assert {mailbox for mailbox, _ in read(write(tmp_path / "zoe", files))} == {"zoe"}


def test_one_file_is_a_source(tmp_path):
    write(tmp_path, LAYOUTS["mbox"] | LAYOUTS["kaggle"])
    assert read(tmp_path / "emails.csv") == CLEAN and read(tmp_path / "ada.mbox") == CLEAN[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table()[:-9], "emails.csv, line 29: not CSV"),
        (table().replace("ben/inbox/", ""), "emails.csv, line 20: file is '1.', not mailbox/"),
    ],
    ids=["cut", "no mailbox"],
)
def test_a_damaged_table_is_placed(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(write(tmp_path, {"emails.csv": text}))


def test_questions_in_a_table_find_mail_in_a_table_and_strays_are_placed(tmp_path, caplog):
    questions = "Question;Answer;Message IDs\nWhen?;Monday;['<ben1@x>', '<ben2@x>']\n"
    write(tmp_path, {"emails.csv": table() + "ben/inbox/3.,\n", "q.csv": questions}, "utf-16")
    index, (task,) = load_questions(str(tmp_path / "q.csv"), str(tmp_path / "cache"))
    assert (task.context["mailbox"], task.reference["sources"]) == ("ben", ["1", "2"])
    assert index.get("ada", 1).body == BODY
    assert re.search(r"Skipped 1 .* 'emails.csv, line 38'", caplog.text)


def test_only_a_single_message_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(mail_files, "_MAX_MESSAGE_BYTES", 30)
    assert read(write(tmp_path / "mbox", LAYOUTS["mbox"])) == CLEAN
    with pytest.raises(InputError, match="bytes, too many for one message"):
        read(write(tmp_path / "eml", LAYOUTS["eml"]))


def test_kaggles_sample_is_read_whole(public_data):
    mails = read(public_data / "enron" / "kaggle_sample.csv")
    assert len(mails) == 103 and all(box and mail.sender.name and mail.date for box, mail in mails)


def test_a_time_in_the_text_does_not_start_a_message(tmp_path):
    body = "From 9:00 to 10:00\nWhere: room 4"
    ((_, mail),) = read(write(tmp_path, {"ada.mbox": f"From a\nFrom: a@example.com\n\n{body}"}))
    assert mail.body == body


def test_an_archive_keeps_mail_that_a_server_linked(tmp_path):
    folder = write(tmp_path / "mail", {"ada/cur/1": MAILS["ada", 1], "ben/cur/.keep": ""})
    (folder / "ben/cur/1").hardlink_to(folder / "ada/cur/1")
    archive = shutil.make_archive(tmp_path / "linked", "gztar", folder)
    assert read(archive) == [CLEAN[0], ("ben", CLEAN[0][1])]
