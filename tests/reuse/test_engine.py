import asyncio
import functools
import gc
import re
import threading
import weakref
from dataclasses import replace

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.policy import fit_policy
from grpo_jax.reuse.steps import read_fields, read_query
from grpo_jax.reuse.trial import ReusingModel
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.types import InputError, Message, Options, Task, Tokens, Usage

MODEL, REPLAYED, ADAPTED = (2 * [action] for action in ("regenerate", "replay", "adapt"))


def look_up(messages, tool="ticket"):
    if messages[-1].role == "user":
        number = re.search(r"\d+", messages[-1].content)
        message = calling(tool, id=number[0] if number else "1")
        return replace(message, tokens=Tokens((1,), (2,), (0.0,)), usage=Usage(9, 9))
    return messages[-1].content.split(": ")[-1]


class Desk:
    """Ticket data that can change, and a scripted model that reads it."""

    def __init__(self, path, **options):
        options = {"error_budget": 0.1, "audit_rate": 0, "background": False} | options
        self.store = Store(path, "hashing")
        self.reuse = Reuse(self.store, **options)
        self.owners = {str(i): f"Owner{i}x" for i in range(1000)}

    def ask(self, prompt, *, context=None, system="Help.", name="m", reply=look_up, **tools):
        def ticket(id: str) -> str:
            return f"owner: {self.owners[id]}"

        def page(id: str) -> str:
            return f"title: Page{id}x"

        async def run():
            agent = ToolLoop(ReusingModel(ScriptedModel(reply), self.reuse, name))
            functions = [
                FunctionTool(f, replayable=tools.get("replayable", True)) for f in (ticket, page)
            ]
            async with FunctionEnvironment(functions, system).open(task) as session:
                return await agent(task, session, None, Options())

        ticket.__doc__, page.__doc__ = tools.get("ticket_doc"), tools.get("page_doc")
        task = Task("t", prompt, context or {})
        return asyncio.run(run())

    def learn(self, prompt, reward=1.0, **options):
        id = self.reuse.record(self.ask(prompt, **options), "m")
        self.reuse.feedback(id, reward)
        return id

    def warm(self, n=45):
        ids = [self.learn(f"Who owns {i}?") for i in range(n)]
        self.reuse.wait()
        return ids

    def actions(self, prompt, **options):
        return [turn.action for turn in self.ask(prompt, **options).turns]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_a_repeat_is_replayed_with_new_ids_and_no_bill_while_nothing_else_is(desk):
    desk.learn("Who owns 1?")
    first, again = desk.ask("Who owns 1?"), desk.ask("Who owns 1?")
    assert [turn.action for turn in again.turns] == REPLAYED and again.answer == "Owner1x"
    assert again.tool_calls[0].id != first.tool_calls[0].id
    assert all(turn.usage == Usage() and turn.tokens is None for turn in again.turns)
    assert desk.actions("Who owns 2?") == MODEL


def test_repeats_are_stored_once_and_without_tokens(desk):
    assert len({desk.learn("Who owns 1?") for _ in range(3)}) == 1
    (entry,) = desk.store.entries()
    assert "tokens" not in str(entry.payload)


def test_it_adapts_once_it_has_the_evidence_and_explains_itself(desk):
    desk.warm()
    adapted = desk.ask("Who owns 500?")
    assert [turn.action for turn in adapted.turns] == ADAPTED and adapted.answer == "Owner500x"
    (said,) = adapted.conversations
    decision = desk.reuse.decide(said.messages[:2], said.tools, "m")
    assert decision.values == {"ticket.id": "500"} and decision.chance >= decision.threshold
    source = desk.store.get(decision.source)
    assert source.uses > 0
    near = desk.reuse.explain(decision, source.entry.partition, "Who owns 500?").neighbours
    assert near[0].query.startswith("Who owns") and near[0].similarity >= near[1].similarity


def test_a_tighter_budget_needs_more_evidence(tmp_path):
    desk = Desk(tmp_path, error_budget=0.01)
    desk.warm()
    assert desk.actions("Who owns 500?") == MODEL


def test_results_are_fresh_and_the_model_takes_over_after_an_error(desk):
    desk.warm()
    desk.owners["1"] = "Di"
    assert desk.ask("Who owns 1?").answer == "Di"
    assert desk.actions("Who owns 1?") == ["replay", "adapt"]
    assert desk.actions("Who owns 5000?") == ["adapt", "regenerate"]


@pytest.mark.parametrize(
    "change",
    [{"context": {"user": "b"}}, {"system": "Other."}, {"name": "n"}, {"replayable": False}],
)
def test_partitions_do_not_mix_and_only_replayable_tools_are_called(desk, change):
    desk.warm()
    assert desk.actions("Who owns 1?", **change) == desk.actions("Who owns 500?", **change) == MODEL


def test_a_changed_schema_retires_what_called_that_tool_and_nothing_else(desk):
    desk.warm()
    for query, served in (("Who owns 1?", REPLAYED), ("Who owns 500?", ADAPTED)):
        assert desk.actions(query, ticket_doc="Now by archive number.") == MODEL
        assert desk.actions(query, page_doc="Now with pictures.") == served


def test_unrated_failed_and_truncated_episodes_are_not_served(desk):
    desk.reuse.record(desk.ask("Who owns 1?"), "m")
    desk.learn("Who owns 2?", reward=0.9)
    desk.learn("Who owns 3?", reply=lambda _: Message("assistant", "An", truncated=True))
    assert [desk.actions(f"Who owns {i}?") for i in (1, 2, 3)] == 3 * [MODEL]


def test_feedback_retires_a_replayed_episode(desk):
    desk.learn("Who owns 1?")
    desk.learn("Who owns 1?", reward=0)
    assert desk.actions("Who owns 1?") == MODEL


def test_a_complaint_blocks_that_reuse_and_has_the_program_audited(desk):
    desk.warm()
    desk.learn("Who owns 500?", reward=0)
    assert desk.actions("Who owns 500?") == desk.actions("Who owns 501?") == MODEL
    desk.learn("Who owns 502?")
    assert desk.actions("Who owns 503?") == ADAPTED


def test_audits_take_whole_episodes_and_count_disagreements(tmp_path):
    desk = Desk(tmp_path, audit_rate=0.3)
    desk.learn("Who owns 1?")
    found = [desk.actions("Who owns 1?") for _ in range(60)]
    assert 8 < found.count(MODEL) < 28 and found.count(MODEL) + found.count(REPLAYED) == 60
    desk.reuse = Reuse(desk.store, audit_rate=1, background=False)
    desk.learn("Who owns 1?", reply=functools.partial(look_up, tool="page"))
    assert desk.reuse.stats().items() >= {"audited_repeats": 1, "model_disagreed": 1}.items()


@pytest.mark.slow
def test_it_backs_off_when_the_model_begins_to_act_otherwise(tmp_path):
    desk = Desk(tmp_path, audit_rate=0.5)
    desk.warm(100)
    changed = functools.partial(look_up, tool="page")
    wrong = []
    for i in range(100, 160):
        trajectory = desk.ask(f"Who owns {i}?", reply=changed)
        wrong.append(trajectory.tool_calls[0].name != "page")
        if not wrong[-1]:  # No complaints: the audits alone must show it.
            desk.reuse.feedback(desk.reuse.record(trajectory, "m"), 1)
    assert any(wrong[:20]) and not any(wrong[30:]) and desk.reuse.stats()["drifts"] == 1


@pytest.mark.slow
def test_what_another_process_forgets_is_unlearned(desk, tmp_path):
    ids = desk.warm()
    Store(tmp_path).forget(ids[1:])
    assert desk.actions("Who owns 1?") == desk.actions("Who owns 500?") == MODEL
    assert desk.actions("Who owns 0?") == REPLAYED


@pytest.mark.slow
def test_forgotten_text_leaves_an_idle_partition_and_the_caches(desk, tmp_path):
    ids = desk.warm()
    parsed = weakref.ref(read_query("Who owns 7?"))
    Store(tmp_path).forget([ids[7]])
    desk.ask("Who owns 1?", system="Another partition.")
    gc.collect()
    assert parsed() is None and read_fields.cache_info().currsize == 0
    assert desk.actions("Who owns 500?") == ADAPTED


@pytest.mark.slow
def test_requests_do_not_wait_for_training_and_a_reopened_store_is_learned_again(desk, tmp_path):
    desk.warm()
    desk.store.learned.clear()  # As in a store that an earlier release wrote.
    release = threading.Event()

    def slow_fit(*arguments, **options):
        release.wait()
        return fit_policy(*arguments, **options)

    reopened = Desk(tmp_path, background=True, fit=slow_fit)
    try:
        assert reopened.actions("Who owns 1?") == REPLAYED
        assert reopened.actions("Who owns 500?") == MODEL
    finally:
        release.set()
    reopened.reuse.wait()
    assert reopened.actions("Who owns 500?") == ADAPTED


@pytest.mark.parametrize(
    ("query", "value"),
    [("Page of today?", "1"), ("The latest page?", "2031-05-06"), ("Tomorrow's page?", "Monday")],
)
def test_a_date_that_the_model_supplied_is_not_replayed(desk, query, value):
    def reply(messages):
        return calling("page", id=value) if messages[-1].role == "user" else "Here."

    desk.learn(query, reply=reply)
    assert desk.actions(query, reply=reply) == MODEL


def test_a_complaint_retires_a_repeat_even_though_the_data_has_changed(desk):
    desk.learn("Who owns 1?")
    desk.owners["1"] = "Di"
    desk.learn("Who owns 1?", reward=0)
    assert desk.actions("Who owns 1?") == MODEL


def test_a_full_store_keeps_an_episode_until_it_is_rated(desk, tmp_path):
    desk.reuse = Reuse(Store(tmp_path, max_entries=5), background=False)
    desk.warm(18)
    assert desk.actions("Who owns 17?") == REPLAYED


def test_half_a_character_goes_to_the_model(desk):
    desk.learn("Who owns 1? \ud83d")
    assert desk.actions("Who owns 1? \ud83d") == MODEL


def test_a_follow_up_question_goes_to_the_model(desk):
    desk.learn("Who owns 1?")
    (said,) = desk.ask("Who owns 1?").conversations
    assert desk.reuse.decide(said.messages[:2], said.tools, "m").message
    assert not desk.reuse.decide([*said.messages, said.messages[1]], said.tools, "m").message


def test_mistakes_are_refused(desk):
    with pytest.raises(InputError, match="from 0 to 1"):
        Reuse(desk.store, error_budget=2)
    with pytest.raises(InputError, match="no episode"):
        desk.reuse.feedback("unknown", 1)
    with pytest.raises(InputError, match="from 0 to 1"):
        desk.learn("Who owns 1?", reward=float("nan"))
