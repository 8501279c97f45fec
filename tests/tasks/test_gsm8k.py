import asyncio
import json

import pytest

from grpo_jax.runs.config import load_config
from grpo_jax.tasks.gsm8k import verify
from grpo_jax.tasks.suite import build_suite
from grpo_jax.types import InputError, Task, ToolCall, Trajectory
from tests.isolation import needs_isolation

pytestmark = needs_isolation


def suite_of(folder, **overrides):
    sizes = {"data.num_train": 256, "data.num_validation": 48, "data.max_steps": 2}
    sizes |= {"data.name": "gsm8k", "data.num_test": 300}
    fields = {"data.path": str(folder), "system.cache_dir": str(folder / "cache")}
    return build_suite(load_config("quickstart", fields | sizes | overrides))


def write(file, numbers, steps=2):
    def problem(n):
        solution = f"<<{n}*2={2 * n}>>" + "".join(
            f" <<{2 * n + i}+1={2 * n + i + 1}>>" for i in range(steps - 1)
        )
        return {
            "question": f"{n} times 2, and then 1 more?",
            "answer": f"{solution}\n#### {2 * n + steps - 1:,}",
        }

    with file.open("a") as lines:
        lines.writelines(json.dumps(problem(n)) + "\n" for n in numbers)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    write(folder / "train.jsonl", range(600, 640))
    write(folder / "test.jsonl", range(10, 15))
    write(folder / "test.jsonl", range(20, 25), steps=3)
    with (folder / "test.jsonl").open("a") as lines:
        for question, step in (("Twice 50?", "50*2"), ("10, 20, 30 and 40?", "10+20+30+40")):
            print(
                json.dumps({"question": question, "answer": f"<<{step}=100>>#### 100"}), file=lines
            )
    return suite_of(folder)


def test_the_files_name_the_splits_and_long_or_unwritten_solutions_are_left_out(suite):
    assert sorted(task.reference["answer"] for task in suite.test) == [21, 23, 25, 27, 29]
    assert len(suite.train) + len(suite.validation) == 40


@pytest.mark.parametrize("name", ["._train.jsonl", "~$train.csv"])
def test_what_macos_and_excel_leave_in_a_folder_is_passed_over(tmp_path, name):
    write(tmp_path / "train.jsonl", range(20))
    clean = suite_of(tmp_path)
    (tmp_path / name).write_bytes(b"\x00\x05\x16\x07\xb0")
    assert suite_of(tmp_path).train == clean.train


@pytest.mark.parametrize(
    ("answer", "success"),
    [
        (r"So \boxed{\$1,200.00}.", True),
        (r"\boxed{3} or rather \boxed{1200}", True),
        (r"\boxed{1200} or rather \boxed{3}", False),
        (r"\boxed{12,00}", False),
        (r"\boxed{-1200}", False),
        (r"\boxed{}", False),
        ("1200", False),
    ],
)
def test_only_the_last_boxed_number_counts(answer, success):
    verdict = verify(Task("", "", reference={"answer": 1200}), Trajectory((), answer))
    assert (verdict.success, verdict.reward) == (success, success)


def test_demonstrations_run_in_the_sandbox(suite):
    async def verdicts(kind):
        tasks = suite.train[:30]
        return [verify(task, await suite.demonstrate(task, kind, 0)) for task in tasks]

    assert all(v.success for v in asyncio.run(verdicts("correct")))
    garbled = asyncio.run(verdicts("format"))
    assert {v.success for v in garbled} == {True, False}
    assert {v.right_tools for v in garbled} == {None}  # No rule says which calls are right.
    assert {v.measures["tool_errors_when_right"] for v in garbled if v.success} == {0, 0.5}


@pytest.mark.parametrize("worked_example", [False, True])
def test_the_worked_example_comes_with_advice_after_errors_only(tmp_path, worked_example):
    write(tmp_path / "train.jsonl", range(600, 640))
    suite = suite_of(tmp_path, **{"data.worked_example": worked_example})

    async def run():
        async with suite.environment.open(suite.train[0].blind()) as session:
            calls = (ToolCall("", "python", json.dumps({"code": x})) for x in ("3 * $4", "3 * 4"))
            return session.instructions, [await session.call(call) for call in calls]

    instructions, (failed, fixed) = asyncio.run(run())
    assert failed.is_error and failed.content.startswith("SyntaxError")
    assert ("python again" in failed.content) == ("Example" in instructions) == worked_example
    assert (fixed.content, fixed.is_error) == ("12", False)


def test_an_answer_that_is_no_number_is_refused_with_its_place(tmp_path):
    (tmp_path / "sums.csv").write_text("Question;Answer\nOne and one?;2\nWhy?;because\n")
    with pytest.raises(InputError, match=r"sums\.csv, line 3: the answer must be a number"):
        suite_of(tmp_path)


def test_a_comma_that_may_be_decimal_is_refused(tmp_path):
    (tmp_path / "sums.csv").write_text("question;answer\nNine eighths?;1,125\n")
    with pytest.raises(InputError, match="line 2: the comma"):
        suite_of(tmp_path)
