import asyncio

import pytest

from grpo_jax.methods.memento.agent import PlannerExecutor, Role
from grpo_jax.methods.memento.prompts import (
    Case,
    Examples,
    Subtask,
    as_examples,
    most_varied,
    read_reply,
)
from grpo_jax.tasks.helpdesk import helpdesk_suite
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.types import ContextOverflow, Conversation, Message, Options, Trajectory
from tests.methods.checks import settings_of

SUITE = helpdesk_suite(seed=0, sizes={"train": 18, "validation": 2, "test": 9})
TWO_CALLS = SUITE.test[7]
GOOD = Case("Good?", ((Subtask("ticket 1", "owner: Ann"),),), "Ann", succeeded=True)
BAD = Case("Bad?", ((Subtask("web 1", "Error: not found"),),), "no idea")


def execute(said):
    if said[-1].role == "tool":
        return f"I found {said[-1].content}"
    tool, key = said[-1].content.split(" ", 1)
    return calling(tool, **{{"mail": "subject", "ticket": "id", "web": "product"}[tool]: key})


def in_turn(*replies):
    remaining = iter(replies)
    return ScriptedModel(lambda said: next(remaining))


def solve(planner, executor=None, cases=(), examples=None, **changes):
    roles = Role(planner, 20), Role(executor or ScriptedModel(execute), 20)
    team = PlannerExecutor(*roles, settings_of("memento", **changes), examples or Examples())

    async def run():
        async with SUITE.environment.open(TWO_CALLS.blind()) as session:
            return await team.solve(TWO_CALLS.blind(), session, cases, Options())

    return asyncio.run(run())


def examples(count, with_reports=False):
    shown = [asyncio.run(SUITE.demonstrate(task, "correct", 0)) for task in SUITE.train]
    solved = [(SUITE.train[i].prompt, shown[i]) for i in most_varied(shown, count)]
    return as_examples(solved, with_reports)


@pytest.mark.parametrize(
    "text, truncated, read",
    [
        ("Step: a\nStep: b c", False, ["a", "b c"]),
        ("Here is my plan.\n1. **Step 1:** a\n- step: b\nAnswer: a guess", False, ["a", "b"]),
        ("Answer: two\nlines\nStep: x", False, "two\nlines\nStep: x"),
        ("Tom", False, "Tom"),
        ("Step: whole\nStep: cut o", True, ["whole"]),
    ],
)
def test_reading_a_reply(text, truncated, read):
    assert read_reply(Message("assistant", text, truncated=truncated)) == read


@pytest.mark.parametrize("turns", [1, 2])
def test_a_replanned_episode_gets_full_marks_from_the_suites_verifier(turns):
    (_, subject), (_, ticket) = TWO_CALLS.reference["calls"]
    answer = TWO_CALLS.reference["answer"]
    planner = in_turn(f"Step: mail {subject}", f"Step: ticket {ticket}", f"Answer: {answer}")
    executor = ScriptedModel(execute)
    episode, case, _ = solve(
        planner, executor, [GOOD], executor_turns=turns, examples=examples(3, turns > 1)
    )
    verdict = SUITE.verify(TWO_CALLS, episode)
    assert (verdict.success, verdict.reward, verdict.right_tools) == (True, 1.0, True)
    assert (case.steps, case.answer) == ([f"mail {subject}", f"ticket {ticket}"], answer)
    report = planner.requests[1][-1].content
    assert report.startswith("Result: I found sender" if turns > 1 else "Result: sender")
    # Both memories last: the planner's first result, and the executor's first call.
    assert report in [message.content for message in planner.requests[2]]
    assert any(subject in c.arguments for m in executor.requests[-1] for c in m.tool_calls)


def test_plans_and_subtasks_are_bounded():
    planner = ScriptedModel(lambda said: "Step: web a\nStep: web b\nStep: web c")
    episode, case, _ = solve(planner, cycles=2, max_subtasks=2)
    assert (episode.status, len(episode.tool_calls), len(case.plans)) == ("out_of_turns", 4, 2)
    told_to_end = ["Answer now" in said[-1].content for said in planner.requests]
    assert told_to_end == [False, False, True]


def test_the_planner_is_told_to_go_on_and_no_case_is_seen_to_disobey():
    planner = in_turn("Step: web a", "Step: web b", "Answer: x")
    solve(planner, cases=[GOOD], cycles=2, min_cycles=2)
    cues = [m.content.split("\n")[-1] for m in planner.requests[-1] if m.role == "user"]
    go_on = "Write the next Step."
    assert cues == [go_on, "Answer now: Good?", go_on, go_on, f"Answer now: {TWO_CALLS.prompt}"]


def test_without_tool_memory_the_executor_sees_only_its_subtask():
    planner, executor = in_turn("Step: web a\nStep: web b", "x"), ScriptedModel(execute)
    episode, _, _ = solve(planner, executor, executor_turns=1, tool_memory=False)
    assert [m.content for m in executor.requests[-1][1:]] == ["web b"]
    assert len(episode.tool_calls) == 2


def test_an_answer_that_was_cut_off_is_none():
    episode, _, _ = solve(in_turn(Message("assistant", "Answer: a\nlong", truncated=True)))
    assert (episode.status, episode.answer) == ("truncated", "")


def test_a_success_is_shown_as_an_exchange_and_a_failure_as_a_warning():
    solve(planner := in_turn("x"), cases=[BAD, GOOD])  # The best comes last.
    assert [(m.role, m.content) for m in planner.requests[0][1:]] == [
        ("user", "Good?"),
        ("assistant", "Step: ticket 1"),
        ("user", "Result: owner: Ann"),
        ("assistant", "Answer: Ann"),
        ("user", "(This failed: Bad? -> web 1 -> no idea)"),
        ("assistant", "Noted."),
        ("user", TWO_CALLS.prompt),
    ]


def test_the_worst_cases_make_room():
    def narrow(room):
        def reply(said):
            if len(said) > room:
                raise ContextOverflow("too long")
            return "x"

        return ScriptedModel(reply)

    other = Case("Other?", GOOD.plans, "Ann", succeeded=True)
    _, _, shown = solve(planner := narrow(6), cases=[GOOD, other, other])
    assert shown == 1 and planner.requests[-1][1].content == "Good?"
    with pytest.raises(ContextOverflow, match=TWO_CALLS.id):
        solve(narrow(1), cases=[GOOD])


def test_examples_cover_each_tool_before_any_is_repeated():
    found = examples(4)
    routes = [[step.split()[0] for step in case.steps] for case in found.planner]
    assert routes == [["ticket"], ["mail"], ["web"], ["mail", "ticket"]]
    ids = [call.id for message in found.executor for call in message.tool_calls]
    assert ids == [m.tool_call_id for m in found.executor if m.role == "tool"]
    assert len(set(ids)) == 5


def test_an_example_that_copies_its_arguments_is_preferred_to_one_that_guesses():
    def searching(name):
        said = Message("user", "Who is Ada?"), calling("search", words=name), Message("tool", "x")
        return Trajectory((Conversation(said),))

    assert most_varied([searching("Grace"), searching("ada")], 1) == [1]


def test_an_example_does_not_teach_copying_the_start_of_a_result():
    def answering(answer):
        said = calling("ticket", id="1"), Message("tool", "owner: Ann; status: open")
        return Trajectory((Conversation(said),), answer)

    assert most_varied([answering("Ann"), answering("open")], 1) == [1]
