import asyncio
import json
import random
from dataclasses import replace

import pytest

from grpo_jax.runs.config import load_config
from grpo_jax.tasks.enron import enron_suite
from grpo_jax.tasks.enron.free_questions import FAMILY, _draw, _gaps
from grpo_jax.tasks.enron.mailbox import Mail, Person
from grpo_jax.tasks.enron.passages import from_best_passage, keyword_f1
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.tasks.suite import build_suite
from grpo_jax.types import InputError, ToolCall

FILLER = "Nothing else has changed since we last spoke. " * 12


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder, cache_dir = tmp_path_factory.mktemp("sample"), str(tmp_path_factory.mktemp("cache"))
    write_sample_maildir(folder, seed=0)
    sizes = {"train": 48, "validation": 16, "test": 24}
    return lambda share: enron_suite(
        str(folder),
        cache_dir=cache_dir,
        seed=0,
        sizes=sizes,
        free_share=share,
        finds_passages=share > 0,
    )


@pytest.fixture(scope="module")
def suite(build):
    return build(0.25)


def free(tasks):
    return [task for task in tasks if task.family == FAMILY]


def test_only_training_changes_and_every_prefix_has_the_share(build, suite):
    plain = build(0.0)
    assert (suite.validation, suite.test) == (plain.validation, plain.test)
    assert len(suite.train) == 48 and not free(plain.train)
    assert [len(free(suite.train[:n])) for n in (16, 32, 48)] == [4, 8, 12]
    held_out = {task.context["mailbox"] for task in (*suite.validation, *suite.test)}
    assert held_out.isdisjoint(task.context["mailbox"] for task in suite.train)


def test_a_demonstration_searches_reads_and_cites(suite):
    for task in free(suite.train):
        shown = asyncio.run(suite.demonstrate(task, "correct", 0))
        verdict = suite.verify(task, shown)
        assert (verdict.success, verdict.reward, verdict.right_tools) == (True, 1, True)
        assert task.reference["answer"] in shown.results[-1].content

        uncited = suite.verify(task, replace(shown, answer=task.reference["answer"]))
        assert (uncited.success, uncited.reward) == (False, 0.5)
        echo = f"{task.prompt} [{task.reference['sources'][0]}]"
        assert suite.verify(task, replace(shown, answer=echo)).reward == 0
        assert not suite.verify(task, replace(shown, status="truncated")).success


def configured(cache_dir, share, read_passages):
    settings = {"data.free_questions": share, "data.read_passages": read_passages}
    return build_suite(load_config("enron:smoke", settings | {"system.cache_dir": cache_dir}))


def test_free_questions_without_passages_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"need data\.read_passages"):
        configured(tmp_path, 0.25, False)


@pytest.mark.parametrize(
    ("share", "read_passages", "takes_words"),
    [(0.0, None, False), (0.25, None, True), (0.0, True, True)],
)
def test_read_takes_words_with_free_questions_or_on_request(
    tmp_path, share, read_passages, takes_words
):
    suite = configured(tmp_path, share, read_passages)

    async def read():
        async with suite.environment.open(suite.train[0].blind()) as session:
            return await session.call(ToolCall("0", "read", json.dumps({"id": 1, "words": "call"})))

    assert asyncio.run(read()).is_error != takes_words


@pytest.mark.parametrize(
    ("sentence", "asked"),
    [
        ("The audit is planned for Friday", ("When", "is the audit planned", "Friday")),
        ("My clerk will send you the lease", ("What", "will Ada's clerk send me", "the lease")),
        (
            "Our new roof will cost $400, but it lasts",
            ("How much", "will our new roof cost", "$400"),
        ),
    ],
)
def test_a_gap_in_a_sentence_becomes_a_question(sentence, asked):
    assert asked in list(_gaps(sentence, "Ada"))


@pytest.mark.parametrize(
    "body",
    ["", "会议在周五。", f"Wait{'.' * 10**6}x", f"The value is about this big {'1.' * 10**6}x"],
    ids=["empty", "chinese", "dots", "digits"],
)
def test_mail_without_prose_yields_no_question(body):
    mail = Mail(Person("Ada Moss", "ada@example.com"), (), "", "Harbor lease", body)
    assert _draw(mail, "Ada", random.Random(0)) is None


def test_the_passage_starts_where_the_words_are():
    text = f"{FILLER}The movers are arriving on Monday. {FILLER}"
    assert from_best_passage(text, "movers arrive", 80).startswith("The movers are")
    assert from_best_passage(text, "absent", 80) == text.strip()
    assert from_best_passage("Hi.\nThe movers come.", "movers", 80) == "Hi. The movers come."
    assert from_best_passage("", "movers", 80) == ""
    assert "needle" in from_best_passage("hay " * 200 + "needle " + "hay " * 50, "needle", 80)[:80]


def test_repeating_the_question_earns_nothing():
    question, gold = "When does the lease end?", "The lease ends in March."
    assert keyword_f1(question, "It ends in March", gold) == 1
    assert keyword_f1(question, "The lease", gold) == 0
