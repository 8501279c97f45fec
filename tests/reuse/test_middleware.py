import asyncio
import re
from dataclasses import replace

import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import remember
from grpo_jax.reuse.middleware import Reuse
from grpo_jax.reuse.outcomes import leave_one_out
from grpo_jax.reuse.policy import fit_policy
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.types import Message, Options, Task, Tokens, Usage


class Desk:
    """Ticket data that can change, a model that reads it, and a policy that trusts everything."""

    def __init__(self, path):
        self.memory = Store(path, load_embedder("hashing"))
        self.owners = {"1": "Ann", "2": "Bo", "3": "Cy"}
        self.policy = replace(fit_policy([], 0.02, 0), thresholds={"replay": 0, "adapt": 0})

    @staticmethod
    def reply(messages):
        if messages[-1].role == "user":
            number = re.search(r"\d+", messages[-1].content)
            message = calling("ticket", id=number[0] if number else "1")
            return replace(message, tokens=Tokens((1,), (2,), (0.0,)), usage=Usage(9, 9))
        return messages[-1].content.split(": ")[-1]

    def ask(self, prompt, *, context=None, system="Help.", name="m", replayable=True, reply=None):
        def ticket(id: str) -> str:
            return f"owner: {self.owners[id]}"

        async def run():
            model = ScriptedModel(reply or self.reply)
            agent = ToolLoop(Reuse(model, self.memory, self.policy, name))
            tools = [FunctionTool(ticket, replayable=replayable)]
            async with FunctionEnvironment(tools, system).open(task) as session:
                return await agent(task, session, None, Options())

        task = Task("t", prompt, context or {})
        return asyncio.run(run())

    def learn(self, prompt, reward=1.0, **options):
        trajectory = self.ask(prompt, **options)
        remember(self.memory, Task("t", prompt), trajectory, reward, "m")
        return trajectory

    def actions(self, prompt, **options):
        return [turn.action for turn in self.ask(prompt, **options).turns]

    def labels(self, prompt):
        partition = self.memory.entries()[0].partition
        return [(o.action, o.right) for o in leave_one_out(self.memory, partition, prompt)]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path / "memory.sqlite")


MODEL = ["regenerate", "regenerate"]


def test_a_repeat_is_replayed_with_new_ids_and_no_bill_even_by_a_cold_policy(desk):
    desk.policy = fit_policy([], 0.02, 0)
    first, again = desk.learn("Who owns 1?"), desk.ask("Who owns 1?")
    assert [turn.action for turn in again.turns] == ["replay", "replay"]
    assert again.answer == "Ann"
    assert again.tool_calls[0].id != first.tool_calls[0].id
    assert all(turn.usage == Usage() and turn.tokens is None for turn in again.turns)
    assert desk.actions("Who owns 2?") == MODEL


def test_repeats_are_stored_once_and_without_tokens(desk):
    for _ in range(3):
        desk.learn("Who owns 1?")
    (entry,) = desk.memory.entries()
    assert "tokens" not in str(entry.payload)


def test_changed_data_is_never_answered_from_the_store(desk):
    desk.learn("Who owns 1?")
    desk.owners["1"] = "Di"
    assert desk.ask("Who owns 1?").answer == "Di"
    assert desk.actions("Who owns 1?") == ["replay", "adapt"]


def test_the_model_takes_over_after_an_error(desk):
    desk.learn("Who owns 1?")
    assert desk.actions("Who owns 2?") == ["adapt", "adapt"]
    assert desk.actions("Who owns 9?") == ["adapt", "regenerate"]


@pytest.mark.parametrize(
    "change",
    [{"context": {"user": "b"}}, {"system": "Other."}, {"name": "n"}, {"replayable": False}],
)
def test_partitions_do_not_mix(desk, change):
    desk.learn("Who owns 1?")
    assert desk.actions("Who owns 1?", **change) == MODEL


def test_only_replayable_tools_are_called_on_memorys_word(desk):
    desk.learn("Who owns 1?", replayable=False)
    assert desk.actions("Who owns 1?", replayable=False) == MODEL


def test_failed_and_truncated_episodes_are_not_served(desk):
    desk.learn("Who owns 1?", reward=0.9)
    desk.learn("Who owns 1?", reply=lambda _: Message("assistant", "An", truncated=True))
    assert desk.actions("Who owns 1?") == MODEL


def test_an_answer_that_feedback_condemned_is_not_served_again(desk):
    desk.learn("Who owns 1?")
    desk.learn("Who owns 1?", reward=0)
    assert desk.actions("Who owns 1?") == ["replay", "regenerate"]


def test_a_date_that_the_model_supplied_is_not_replayed(desk):
    desk.learn("Who owns the ticket of today?")
    assert desk.actions("Who owns the ticket of today?") == MODEL


def test_a_follow_up_question_goes_to_the_model(desk):
    (stored,) = desk.learn("Who owns 1?").conversations
    reuse = Reuse(None, desk.memory, desk.policy, "m")
    assert reuse.recall(stored.messages[:2], stored.tools, Options())
    assert not reuse.recall([*stored.messages, stored.messages[1]], stored.tools, Options())


def test_a_paraphrase_is_replayed_only_in_words_known_to_be_harmless(desk):
    desk.learn("Who owns ticket 1?")
    assert desk.actions("Who owns ticket 1, please?") == MODEL
    desk.learn("Please, who owns ticket 2?")
    assert desk.actions("Who owns ticket 1, please?") == ["replay", "replay"]
    assert desk.actions("Who no longer owns ticket 1?") == MODEL


def test_a_query_is_labelled_by_the_other_queries_programs(desk):
    desk.learn("Who owns 1?")
    assert desk.labels("Who owns 1?") == []
    desk.learn("Who owns 2?")
    assert desk.labels("Who owns 2?") == [("adapt", True)] * 2


def test_other_calls_and_bad_feedback_are_labelled_wrong(desk):
    desk.learn("Who owns 1?")
    desk.learn("Who owns 3?", reward=0)
    assert desk.labels("Who owns 3?") == [("adapt", False)] * 2

    desk.policy = fit_policy([], 0.02, 0)
    desk.learn(
        "Who owns 2?", reply=lambda m: "Cy" if m[-1].role == "tool" else calling("ticket", id="3")
    )
    assert desk.labels("Who owns 2?") == [("adapt", False)]
