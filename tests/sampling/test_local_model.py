"""Whole episodes in each family's tool format, by a tiny model that has learnt them by heart."""

import asyncio
import functools
import json
from dataclasses import replace

import numpy as np
import optax
import pytest

from grpo_jax.agents.tool_loop import ToolLoop
from grpo_jax.learning.learner import Learner
from grpo_jax.learning.losses import SFT, Objective
from grpo_jax.models.byte_tokenizer import byte_tokenizer
from grpo_jax.models.chat import ChatFormat
from grpo_jax.sampling.layout import Sizes
from grpo_jax.sampling.local_model import LocalModel
from grpo_jax.sampling.sampler import Sampler
from grpo_jax.testing import ScriptedModel
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
from grpo_jax.training.rollout import Rollout
from grpo_jax.training.trainer import learn
from grpo_jax.types import ContextOverflow, Message, Options, Task, ToolCall
from tests import tiny
from tests.models.tiny_tokenizers import FAMILIES

TEMPERATURE = 0.3
CONTEXT = 512
TASK = Task("0", "2 and 3?")
CALLS = tuple(ToolCall(str(n), "sq", json.dumps({"n": n})) for n in (2, 3))
THOUGHT = "both at once"
BUDGET = 6  # The opening tag, a line break, and "both".


def sq(n: int) -> int:
    return n * n


ENVIRONMENT = FunctionEnvironment([FunctionTool(sq)])


def play(model, **options):
    options = Options(**{"max_tokens": 160, "temperature": TEMPERATURE} | options)
    return asyncio.run(Rollout(ToolLoop(model), ENVIRONMENT, options).episode(TASK, None))


def lesson(chat, first_thought, last_thought):
    def reply(messages):
        if len(messages) == 1:
            return Message("assistant", tool_calls=CALLS, reasoning=first_thought)
        return Message("assistant", "4, 9", reasoning=last_thought)

    shown = play(ScriptedModel(reply))
    return replace(shown, conversations=(chat.tokenize(shown.conversations[0]),), advantage=1.0)


@functools.cache
def taught(family):
    chat, mesh = ChatFormat(FAMILIES[family][0]()), tiny.one_device()
    lessons = [lesson(chat, "", "")]
    if chat.thinking_end:
        whole, cut = lesson(chat, THOUGHT, "ok"), lesson(chat, "both", "ok")
        # The end of a cut thought is forced, so the model must not learn to write it.
        first, *others = cut.conversations[0].messages[1:]
        forced = tuple(range(BUDGET, BUDGET + len(chat.thinking_end)))
        first = replace(first, tokens=replace(first.tokens, forced=forced))
        conversation = replace(cut.conversations[0], messages=(first, *others))
        lessons += [whole, replace(cut, conversations=(conversation,))]
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 150), b2=0.9)
    learner = Learner(tiny.DECODER, mesh, {}, optimizer, SFT, [2 * CONTEXT])
    state = learner.init({"params": tiny.tiny_weights()["params"]})
    for _ in range(150):
        state, _ = learn(learner, state, lessons)
    sampler = Sampler(tiny.DECODER, mesh, Sizes(CONTEXT, CONTEXT, 2, 128), chat.stop_ids)
    model = LocalModel(sampler, chat, CONTEXT)
    model.load(state.trainable, version=7)
    return model, replace(learner, objective=Objective(temperature=TEMPERATURE)), state


def assert_learner_sees_what_was_sampled(family, episode):
    _, learner, state = taught(family)
    turns = [turn.tokens for turn in episode.turns]
    (batch,) = learner.pack([replace(episode, advantage=1.0)])
    assert tuple(batch.tokens[batch.ends > 0]) == (turns[-1].prompt + turns[-1].ids)[:-1]
    sampled = [id for turn in turns for i, id in enumerate(turn.ids) if i not in turn.forced]
    assert batch.labels[0, batch.edge[batch.weight > 0]].tolist() == sampled
    _, sums = learner.gradient(state.trainable, [learner.prepare(state, batch)])
    assert sums["logprob_gap"] / sums["tokens"] < 1e-5


@pytest.mark.parametrize(
    ("family", "thinking"), [("qwen3", False), ("qwen3", True), ("llama3", False), ("llama3", True)]
)
@pytest.mark.slow
def test_parallel_calls_then_an_answer(family, thinking):
    model = taught(family)[0]
    episode = play(model, thinking=thinking)
    assert model.chat.syntax == family.replace("qwen3", "qwen")
    assert [call.arguments for call in episode.tool_calls] == [call.arguments for call in CALLS]
    assert [m.content for m in episode.messages if m.role == "tool"] == ["4", "9"]
    assert episode.answer == "4, 9"
    assert episode.turns[0].reasoning == (THOUGHT if thinking and family == "qwen3" else "")
    assert {turn.tokens.policy_version for turn in episode.turns} == {7}
    assert_learner_sees_what_was_sampled(family, episode)


@pytest.mark.slow
def test_a_budget_closes_the_thinking_with_tokens_that_get_no_gradient():
    model = taught("qwen3")[0]
    episode = play(model, thinking=True, thinking_budget=BUDGET)
    first = episode.turns[0]
    assert first.reasoning == "both" and episode.answer == "4, 9"
    assert tuple(first.tokens.ids[i] for i in first.tokens.forced) == model.chat.thinking_end
    assert_learner_sees_what_was_sampled("qwen3", episode)


@pytest.mark.slow
def test_a_cut_inside_the_thinking_gives_no_answer_and_no_call():
    episode = play(taught("qwen3")[0], thinking=True, max_tokens=9)
    (turn,) = episode.turns
    assert (episode.status, turn.reasoning, turn.content) == ("truncated", "both at", "")
    assert not turn.tool_calls
    assert_learner_sees_what_was_sampled("qwen3", episode)


@pytest.mark.slow
def test_an_episode_keeps_its_cache_across_tool_calls():
    model = taught("llama3")[0]
    model.sampler.forget()
    model.sampler.work.clear()
    last = play(model).turns[-1].tokens
    work = model.sampler.work
    assert work["tokens/prefill"] + work["tokens/decode"] == len(last.prompt + last.ids) - 1


@pytest.mark.slow
def test_scores_equal_a_full_forward_pass():
    model, _, state = taught("llama3")
    messages, texts = [Message("user", "Well?")], ["Yes", "No"]
    prompt = model.chat.prompt(messages, ())
    expected = [tiny.plain_logprobs(state.trainable, prompt, model.chat.encode(t)) for t in texts]
    found = asyncio.run(model.score(messages, texts))
    np.testing.assert_allclose(found, [x.sum() for x in expected], atol=1e-3)


@pytest.mark.slow
def test_a_full_context_ends_the_episode_but_a_first_prompt_past_it_is_an_error():
    model = taught("llama3")[0]
    first = play(model).turns[0].tokens
    tight = LocalModel(model.sampler, model.chat, len(first.prompt + first.ids))
    assert play(tight).status == "out_of_context"
    with pytest.raises(ContextOverflow, match="Task 0: A prompt of"):
        play(LocalModel(model.sampler, model.chat, 10))


@pytest.mark.parametrize(
    ("cue", "closing"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("<thought>", "\n</thought>\n\n"),
        ("[THINK]", "\n[/THINK]\n\n"),
        ("<|START_THINKING|>", "\n<|END_THINKING|>\n\n"),
        ("<|begin_of_thought|><|end_of_thought|>", ""),
        ("<think>\n\n</think>\n\n", ""),
        ("", ""),
    ],
)
@pytest.mark.parametrize("added", [["<think>", "</think>"], []])
def test_an_answer_is_scored_after_a_thought_that_the_template_opens(cue, closing, added):
    template = (
        "{% for m in messages %}{{ '<s>' + m.role + ':' + m.content + '</s>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<s>assistant:" + cue + "' }}{% endif %}"
    )
    tokenizer = byte_tokenizer(template, ["</s>", "<s>"])
    tokenizer.add_tokens(added)
    model, prompts = LocalModel(None, ChatFormat(tokenizer), CONTEXT), []

    async def record(request):
        prompts.append(model.chat.decode(request.prompt))
        return request

    model._engine.run = record
    asyncio.run(model.score([Message("user", "Yes or No? <think>")], ["Yes"]))
    assert prompts[0].endswith(f"<s>assistant:{cue}{closing}")
