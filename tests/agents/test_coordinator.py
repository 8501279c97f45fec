import asyncio
from dataclasses import replace

import pytest

from grpo_jax.agents.coordinator import Coordinator, Specialist, Team
from grpo_jax.learning.losses import SFT
from grpo_jax.learning.packing import pack
from grpo_jax.memory.store import Store
from grpo_jax.reuse.engine import Reuse
from grpo_jax.reuse.episodes import remember
from grpo_jax.reuse.trial import ReusingModel
from grpo_jax.runs.warm_start import tokenized
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.training.policy import chat_format
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import ContextOverflow, InputError, Message, ModelError, Options, Task, ToolCall


async def price(owner: str) -> str:
    await asyncio.sleep(0.01)  # So that the specialist who is asked first ends last.
    return f"{owner} paid 5"


def weather() -> str:
    raise ToolError("the service is down")


SHOP = FunctionEnvironment([FunctionTool(price, bound=["owner"])], "shop")
SKY = FunctionEnvironment([FunctionTool(weather)], "sky")
TEAM = Team("lead", (Specialist("shop", "", SHOP), Specialist("sky", "", SKY)))
TASK = Task("0", "What did I pay?", {"owner": "Ann"})


def look_up(messages):
    return calling("price") if len(messages) == 2 else messages[-1].content


def team_model(first_turn, shop=look_up, sky=lambda messages: "Rain"):
    def lead(messages):
        return first_turn if len(messages) == 2 else messages[-1].content

    parts = {"lead": lead, "shop": shop, "sky": sky}
    return ScriptedModel(lambda messages: parts[messages[0].content](messages))


def play(model, environment=TEAM, seed=0):
    return asyncio.run(
        Rollout(Coordinator(model, 3), environment, Options()).episode(TASK, None, seed)
    )


def asking(*names):
    calls = (ToolCall(f"c{i}", name, '{"question": "Well?"}') for i, name in enumerate(names))
    return Message("assistant", tool_calls=tuple(calls))


def test_each_agent_has_its_own_conversation_and_tools_in_the_order_asked():
    episode = play(team_model(asking("shop", "sky")))
    lead, shop, _ = episode.conversations
    assert [c.messages[0].content for c in episode.conversations] == ["lead", "shop", "sky"]
    tools = [[tool.name for tool in c.tools] for c in episode.conversations]
    assert tools == [["shop", "sky"], ["price"], ["weather"]]
    assert shop.messages[1].content == "Well?"
    results = [(m.tool_call_id, m.content) for m in lead.messages if m.role == "tool"]
    assert results == [("c0", "Ann paid 5"), ("c1", "Rain")]
    assert (episode.answer, episode.status) == ("Rain", "answered")


def test_every_conversation_samples_from_a_seed_of_its_own():
    def seeds_used(seed):
        scripted, used = team_model(asking("shop", "shop", "sky")), set()

        class Spy:
            async def complete(self, messages, tools, options):
                used.add(options.seed)
                return await scripted.complete(messages, tools, options)

        play(Spy(), seed=seed)
        return used

    assert seeds_used(1) == seeds_used(1)
    assert len(seeds_used(1) | seeds_used(2)) == 8


def test_the_episodes_advantage_reaches_every_agents_tokens():
    episode = tokenized(chat_format("random:tiny", "auto"), play(team_model(asking("shop", "sky"))))
    (batch,) = pack([replace(episode, advantage=0.5)], SFT, [1024])
    assert len(episode.turns) == 5
    assert (batch.advantage == 0.5).sum() == sum(len(turn.tokens.ids) for turn in episode.turns)


def raising(error):
    def reply(messages):
        raise error

    return reply


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (team_model(asking("bank")), "no such tool; use shop, sky"),
        (team_model(calling("shop", question=" ")), "give one question"),
        (team_model(calling("shop", question=["a"])), "give one question"),
        (team_model(Message("assistant", tool_calls=(ToolCall("c", "shop", "{"),))), "give one"),
        (team_model(asking("shop"), shop=lambda messages: calling("price")), "no answer"),
        (team_model(asking("shop"), shop=raising(ContextOverflow())), "the question is too long"),
        (
            team_model(asking("sky"), sky=lambda m: calling("weather") if len(m) == 2 else "Dry"),
            "the service is down",
        ),
    ],
)
def test_a_failed_handoff_costs_one_turn(model, cause):
    result = play(model).conversations[0].messages[3]
    assert result.is_error and result.content.startswith(f"Error: {cause}")


def test_a_failing_model_or_a_wrong_environment_is_not_hidden():
    with pytest.raises(ModelError):
        play(team_model(asking("shop"), shop=raising(ModelError())))
    with pytest.raises(InputError, match="needs a Team"):
        play(team_model(asking("shop")), SHOP)


@pytest.mark.parametrize(("replayable", "calls"), [(True, 0), (False, 4)])
def test_a_teams_success_is_replayed_if_its_tools_are_safe(tmp_path, replayable, calls):
    shop = FunctionEnvironment(
        [FunctionTool(price, replayable=replayable, bound=["owner"])], "shop"
    )
    team, model = Team("lead", (Specialist("shop", "", shop),)), team_model(asking("shop"))
    store = Store(tmp_path, "hashing")
    remember(store, TASK, play(model, team), 1.0, "m")
    again = play(ReusingModel(model, Reuse(store, audit_rate=0, background=False), "m"), team)
    assert again.answer == "Ann paid 5"
    assert sum(turn.action == "regenerate" for turn in again.turns) == calls
