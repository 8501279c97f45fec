import asyncio
import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from grpo_jax.memory.store import Store
from grpo_jax.methods.agile import session_bonus
from grpo_jax.methods.agile.agent import (
    ASK,
    REFLECT,
    Advice,
    Advised,
    GoldExpert,
    ModelExpert,
    PersonExpert,
    was_advised,
)
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import (
    ContextOverflow,
    Group,
    InputError,
    Message,
    Options,
    Task,
    ToolCall,
    Trajectory,
)
from tests.methods.checks import settings_of

LAMP = Task("lamp", "Does it need a socket?", {"topic": "lamps", "about": "Alder lamp"})
EXPERT = GoldExpert({"lamp": Advice("yes", "It has a cord.")})


@pytest.fixture
def memory(tmp_path):
    with contextlib.closing(Store(tmp_path, "hashing")) as store:
        yield store.fork()


def asks(messages):
    return "Cords need sockets." if messages[-1].content.endswith(REFLECT) else calling("ask")


def run(reply, memory, task=LAMP, expert=EXPERT, forced=(), changes=None):
    settings = settings_of("agile", **changes or {})
    agent = Advised(ScriptedModel(reply), 2, expert, settings, forced)
    return asyncio.run(Rollout(agent, FunctionEnvironment([]), Options()).episode(task, memory))


def recalled(memory, task=LAMP):
    return run(lambda _: "no", memory, task).messages[0].content.split("\n")[1:-1]


def test_advice_is_the_answer_and_is_remembered_where_it_holds(memory):
    assert recalled(memory) == []
    episode = run(asks, memory)
    assert (episode.answer, was_advised(episode), len(episode.turns)) == ("yes", True, 2)
    assert episode.messages[2].content == f"yes. It has a cord.\n{REFLECT}"
    lesson, answer = "Note: Cords need sockets.", "Earlier: Does it need a socket? -> yes"
    assert recalled(memory, replace(LAMP, prompt="Does it need a wall socket?")) == [lesson, answer]
    assert recalled(memory, replace(LAMP, context={"topic": "lamps", "about": "Birch"})) == [lesson]
    assert recalled(memory, replace(LAMP, context={"topic": "fans", "about": "Birch"})) == []
    assert recalled(memory, replace(LAMP, prompt="How long is the warranty?")) == []


@pytest.mark.parametrize(("off", "kept"), [("reflection", 1), ("memory", 0)])
def test_reflection_and_memory_switch_off(memory, off, kept):
    episode = run(asks, memory, changes={off: False})
    assert (episode.answer, len(episode.turns), len(recalled(memory))) == ("yes", 1, kept)


def test_without_advice_a_request_for_it_is_an_error(memory):
    episode = run(asks, memory, changes={"advice": "never"})
    assert ASK not in episode.conversations[0].tools and episode.messages[-1].is_error
    assert (episode.status, episode.answer, was_advised(episode)) == ("out_of_turns", "", False)


def test_under_forced_advice_the_model_writes_only_the_lesson(memory):
    episode = run(asks, memory, forced={"lamp"}, changes={"advice": "forced"})
    assert [turn.content for turn in episode.turns] == ["Cords need sockets."]
    assert (episode.answer, was_advised(episode), len(recalled(memory))) == ("yes", True, 2)


def test_every_call_beside_a_request_gets_a_result(memory):
    calls = (ToolCall("a", "search", "{}"), ToolCall("b", "ask", "{}"))
    both = Message("assistant", tool_calls=calls)
    episode = run(lambda _: both, memory, changes={"reflection": False})
    assert [m.tool_call_id for m in episode.messages if m.role == "tool"] == ["a", "b"]


def test_an_expert_who_does_not_know_is_paid_but_not_remembered(memory):
    episode = run(asks, memory, replace(LAMP, id="other"))
    assert (episode.answer, was_advised(episode), recalled(memory)) == ("", True, [])


def test_advice_is_kept_when_there_is_no_room_for_a_lesson(memory):
    def reply(messages):
        if len(messages) > 1:
            raise ContextOverflow("full")
        return calling("ask")

    assert run(reply, memory).answer == "yes" and len(recalled(memory)) == 1


def test_a_lesson_needs_an_explanation_and_is_kept_only_if_it_is_whole(memory):
    def cut_off(messages):
        is_lesson = messages[-1].content.endswith(REFLECT)
        return Message("assistant", "Cords ne", truncated=True) if is_lesson else calling("ask")

    unexplained = run(asks, memory, expert=GoldExpert({"lamp": Advice("yes")}))
    assert len(unexplained.turns) == 1 and len(run(cut_off, memory).turns) == 2
    assert recalled(memory) == ["Earlier: Does it need a socket? -> yes"]


def test_advice_after_a_search_is_not_remembered(memory):
    episode = run(lambda messages: calling("ask" if len(messages) > 1 else "search"), memory)
    assert (episode.answer, len(episode.turns), recalled(memory)) == ("yes", 2, [])


def test_notes_that_do_not_fit_are_left_out(memory):
    def reply(messages):
        if "Earlier:" in messages[-1].content:
            raise ContextOverflow("full")
        return "no"

    run(asks, memory)
    episode = run(reply, memory)
    assert episode.answer == "no" and "Note: Cords need sockets." in episode.messages[-2].content


def test_a_model_as_expert_sees_the_question_and_gives_an_answer_and_a_reason():
    model = ScriptedModel(lambda _: "yes\n\nIt has a cord.")
    assert asyncio.run(ModelExpert(model, 64)(LAMP)) == Advice("yes", "It has a cord.")
    assert model.requests[0][-1].content == "Alder lamp\nDoes it need a socket?"


def test_a_person_is_asked_one_question_at_a_time():
    screen = io.StringIO()
    person = PersonExpert(io.StringIO("yes\nA cord.\n\nno\n\n"), screen)

    async def ask_all():
        tasks = (Task(name, f"{name}\x1b[2J?") for name in ("first", "second", "third"))
        return await asyncio.gather(*map(person, tasks))

    assert asyncio.run(ask_all()) == [Advice("yes", "A cord."), Advice(""), Advice("no")]
    shown = screen.getvalue()
    assert shown.index("Why?") < shown.index("second") and "\x1b" not in shown
    with pytest.raises(InputError, match="input ended"):
        asyncio.run(person(LAMP))


def test_the_session_bonus_matches_a_worked_example():
    """Questions with one letter are alike. The second member never asks."""
    prompts, advised = "xyxxxx", [True, True, False, True, True, True]
    tasks = tuple(Task(str(k), json.dumps([x == "x", x == "y"])) for k, x in enumerate(prompts))
    chains = tuple(
        tuple(Trajectory((), notes={"advice": "yes"} if asked else {}) for asked in member)
        for member in (advised, [False] * 6)
    )
    stage = session_bonus(lambda texts: np.array([*map(json.loads, texts)], float), 0.6)
    first, second = asyncio.run(stage(Group(tasks, chains))).chains
    # M = 0; nothing like it follows; no advice; M = 1; M = 2; the last.
    assert [t.rewards["bonus"] for t in first] == pytest.approx([0.1, 0, 0, 0.05, 0.1 / 3, 0])
    assert not any(t.rewards["bonus"] for t in second)
