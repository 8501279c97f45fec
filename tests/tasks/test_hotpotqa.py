import json

import pytest

from grpo_jax.runs.config import load_config
from grpo_jax.tasks import hotpotqa
from grpo_jax.tasks.hotpotqa import write_sample_questions
from grpo_jax.tasks.short_answers import exact_match, f1
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import calling
from grpo_jax.types import InputError
from tests.tasks.episodes import act, demonstrated, every_task, results, suite_at


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return load_config("quickstart:smoke", {"data.name": "hotpotqa", "system.cache_dir": cache})


@pytest.mark.parametrize(
    ("answer", "gold", "exact", "overlap"),
    [
        ("the Red  Sea.", "Red Sea", True, 1),
        ("in October 1922", "October 1922", False, 0.8),
        ("sea sea", "red sea", False, 0.5),
        ("yes it is", "yes", False, 0),
        ("no", "no man", False, 0),
        ("a", "A", True, 1),
        ("", "A", False, 0),
        ("", "!!!", False, 0),
    ],
)
def test_answers_are_compared_by_their_words(answer, gold, exact, overlap):
    assert (exact_match(answer, gold), f1(answer, gold)) == (exact, pytest.approx(overlap))


def test_two_searches_lead_to_the_answer(config):
    suite = build_suite(config)
    assert every_task(build_suite(config)) == every_task(suite)  # From the cache.
    for task, (shown, verdict) in zip(
        suite.test, demonstrated(suite, suite.test, "correct"), strict=True
    ):
        first, second = results(shown)
        assert first.partition(" | ")[0] in task.prompt and shown.answer in second
        assert verdict.success and verdict.right_tools
    assert sum(v.success for _, v in demonstrated(suite, suite.train, "format")) < 8


def test_a_wordy_answer_earns_part_credit(config):
    suite = build_suite(config)
    task = suite.test[0]
    _, verdict = act(suite, task, calling("search", words="novel"), f"In {task.reference}")
    assert not verdict.success
    assert verdict.measures == {"f1": pytest.approx(2 / 3), "exact_match": 0}


def test_the_dev_file_is_the_test_and_the_unanswered_file_is_passed_over(tmp_path):
    write_sample_questions(tmp_path, 0)
    lines = (tmp_path / "questions.jsonl").read_text().splitlines()
    (data := tmp_path / "data").mkdir()
    (data / "hotpot_train_v1.json").write_text("\n".join(lines[10:]))
    (data / "hotpot_dev_v1.json").write_text("\n".join(lines[:10]))
    (data / "hotpot_test_v1.json").write_text('{"question": "Why?"}')
    suite = suite_at("hotpotqa", data, tmp_path)
    assert {t.prompt for t in suite.test} == {json.loads(x)["question"] for x in lines[:10]}
    assert len({task.id for task in every_task(suite)}) == len(lines)


def test_a_question_without_an_answer_is_refused(tmp_path):
    (file := tmp_path / "q.json").write_text('{"context": [], "question": "Why?"}')
    with pytest.raises(InputError, match="line 1: answer"):
        list(hotpotqa.read_questions(file))


def test_real_questions_are_read(public_data):
    golds = [q.reference for q in hotpotqa.read_questions(public_data / "hotpotqa" / "dev.jsonl")]
    assert len(golds) == 300 and all(len(gold.searches) == 2 for gold in golds)
    assert sum(gold.answers[0] in gold.explanation for gold in golds) > 270
