import asyncio
import json
import logging

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.runs.config import load_config
from grpo_jax.tasks.art_e import warn_unless_beside
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.training import evaluation
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import InputError, Options

MAILS = {
    "inbox/1": ("Harbor lease", "Hello. The harbor lease ends in March. Regards."),
    "copies/1": ("Harbor lease", "Hello. The harbor lease ends in March. Regards."),
    "inbox/2": ("Visit", "Cal Dunn will drive."),
}
ROWS = [
    (
        "When does the harbor lease end?",
        "The harbor lease ends in March.",
        ["<copies/1>", "<inbox/1>"],
    ),
    ("Who offered a lift?", "Cal Dunn offered a lift.", ["<inbox/2>"]),
    ("What is missing?", "This mail.", ["<absent>"]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("art_e")
    for name, (subject, body) in MAILS.items():
        file = folder / "maildir" / "ben" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        headers = f"Message-ID: <{name}>\nDate: 1 May 2001 09:00 -0600\nFrom: ada@example.com"
        file.write_text(f"{headers}\nSubject: {subject}\n\n{body}\n")
    rows = (dict(zip(("question", "answer", "message_ids"), row, strict=True)) for row in ROWS)
    (folder / "art_e_questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def build(folder, name=""):
    paths = {"data.path": folder / name, "system.cache_dir": folder / "cache"}
    return build_suite(load_config("enron", {"data.name": "art_e", **paths}))


def test_questions_find_their_mail_and_the_keyword_search_is_scored(folder, caplog):
    caplog.set_level(logging.INFO, "grpo_jax")
    suite = build(folder)
    assert [task.reference["sources"] for task in suite.test] == [["1"], ["2"]]
    assert not (suite.train or suite.validation)
    assert "Left out 1 of 3 questions" in caplog.text
    assert "answer 0.500 [0.095, 0.905], source found 0.500 [" in caplog.text


@pytest.mark.parametrize(
    ("words", "answer", "scores"),
    [
        ("drive", "Cal Dunn [2]", (1, 1)),
        ("harbor", "It was Cal Dunn.", (1, 0)),
        ("drive", "Ada offered a lift. [2]", (0, 1)),
        ("drive", "Cal Dunn, Ada Moss, Ben Reed, Eve Hart", (0, 1)),
    ],
)
def test_the_answer_and_the_source_are_scored_apart(folder, words, answer, scores):
    suite = build(folder)
    model = ScriptedModel(lambda seen: answer if len(seen) > 2 else calling("search", words=words))
    rollout = Rollout(ToolLoop(model), suite.environment, Options())
    assess, chains = evaluation.by_verifier(suite.verify), [(task,) for task in suite.test[1:]]
    groups = asyncio.run(evaluation.attempt("", rollout, assess, chains, None))
    summary = evaluation.summarise(groups)
    assert (summary["success"], summary["source_found"]) == scores


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?", "answer": " ", "message_ids": ["<a>"]}, "line 1: answer"),
        ({"question": "Why?", "answer": "So.", "message_ids": ["<a>"]}, "holds any of the mail"),
    ],
)
def test_bad_questions_give_one_message(folder, row, message):
    (folder / "bad.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        build(folder, "bad.jsonl")


def test_a_path_to_the_mail_alone_is_refused(folder):
    with pytest.raises(InputError, match="no ART-E questions"):
        build(folder, "maildir")


@pytest.mark.parametrize(("out", "warns"), [("q.jsonl", False), ("elsewhere/q.jsonl", True)])
def test_only_questions_away_from_their_mail_get_a_warning(tmp_path, caplog, out, warns):
    (tmp_path / "maildir" / "maildir").mkdir(parents=True)  # As CMU's archive unpacks in there.
    warn_unless_beside(tmp_path / out, str(tmp_path / "maildir"))
    assert ("keep the mail beside it" in caplog.text) == warns
