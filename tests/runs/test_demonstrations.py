import asyncio
import json
import tarfile
from pathlib import Path

import pytest

from grpo_jax import api
from grpo_jax.memory.exchange import describe
from grpo_jax.memory.records import Record
from grpo_jax.models.byte_tokenizer import byte_tokenizer
from grpo_jax.models.chat import ChatFormat
from grpo_jax.reuse.episodes import to_entry
from grpo_jax.runs import demonstrations, warm_start
from grpo_jax.runs.evaluate import held_out_suite
from grpo_jax.runs.workdir import Workdir
from grpo_jax.tasks.suite import build_suite
from grpo_jax.types import Conversation, Message, Trajectory
from tests.tasks.test_own_conversations import history, lines, said

CHAT = ChatFormat(byte_tokenizer())
PROMPTS = [f"What is the price of item {n}?" for n in range(24)]


def config_of(tmp_path, records, **settings):
    rows = [{"prompt": prompt, "reference": "1"} for prompt in PROMPTS]
    (tmp_path / "prompts.jsonl").write_text(lines(rows))
    (tmp_path / "task.py").write_text(
        "SYSTEM_PROMPT = 'Be brief.'\ndef ping(): ...\nTOOLS = [ping]"
    )
    (tmp_path / "shown.jsonl").write_text(lines(records))
    files = {"data.path": "prompts.jsonl", "data.task_file": "task.py"}
    given = {k: tmp_path / v for k, v in (files | {"warm_start.path": "shown.jsonl"}).items()}
    return api.load_config("own:smoke", given | settings)


def fitted(config):
    return asyncio.run(demonstrations.fitted(config, build_suite(config), CHAT))


def answers(config):
    return sorted(turn.content for episode in fitted(config) for turn in episode.turns)


def test_failures_and_turns_of_no_weight_are_not_imitated(tmp_path):
    records = [
        {"messages": said(x, x), "reward": r} for x, r in [("a", 1), ("b", 0.5), ("c", None)]
    ]
    records.append({"messages": said("d", "wrong", "again", "d")})
    records[-1]["messages"][1]["weight"] = 0
    assert answers(config_of(tmp_path, records)) == ["a", "c", "d"]
    assert answers(config_of(tmp_path, records, **{"warm_start.min_reward": 0.5})) == [*"abcd"]
    assert len(answers(config_of(tmp_path, records, **{"warm_start.demonstrations": 2}))) == 2
    with pytest.raises(api.InputError, match=r"1 were rated below warm_start\.min_reward=1"):
        answers(config_of(tmp_path, records[1:2]))


def test_a_bare_conversation_gets_the_tasks_prompt_and_tools(tmp_path):
    (episode,) = fitted(config_of(tmp_path, [{"messages": history(1)[1:-1]}]))
    (conversation,) = episode.conversations
    assert conversation.messages[0] == Message("system", "Be brief.")
    assert [tool.name for tool in conversation.tools] == ["ping"] and len(episode.turns) == 2


def test_no_held_out_task_is_imitated_now_or_tested_after_being_imitated(tmp_path, caplog):
    forms = ("{}", "Question: {} Be quick.")
    records = [{"messages": said(form.format(p.upper()), p)} for p in PROMPTS for form in forms]
    config = config_of(tmp_path, records, **{"data.num_train": 3})
    suite, given = warm_start.begin(config, None)
    held_out = {task.prompt for task in (*suite.validation, *suite.test, *suite.spare)}
    assert answers(config) == sorted(2 * [*set(PROMPTS) - held_out]) and len(held_out) == 8
    assert "16 ask a held-out task" in caplog.text
    assert build_suite(config, given.trained).test == suite.test
    config.data.seed = 1
    assert {task.prompt for task in build_suite(config, given.trained).test} <= held_out


def test_a_long_conversation_keeps_the_first_turns_that_fit(tmp_path, caplog):
    tools = [{"name": f"tool_{n}", "description": "word " * 30} for n in range(20)]
    messages = [*history(1), *said("", "long " * 400, "Well?", "short")[1:]]
    messages[0]["content"] = "A rule. " * 500
    config = config_of(tmp_path, [{"messages": messages, "tools": [*tools, {"name": "ping"}]}])
    (episode,) = fitted(config)
    assert [turn.content for turn in episode.turns] == ["", "It is up."]
    assert warm_start.fits(episode, config.model.context)
    assert [tool.name for tool in episode.conversations[0].tools] == ["ping"]
    assert "Imitating 2 of 4 turns" in caplog.text and "end of their system prompt" in caplog.text
    with pytest.raises(api.InputError, match=r"Raise model\.context"):
        fitted(config_of(tmp_path, [{"messages": said("long " * 400, "No.")}]))


def exported(texts, reward, tenant="ann"):
    messages = tuple(Message(m["role"], m["content"]) for m in said(*texts))
    entry = to_entry(Trajectory((Conversation(messages),)), {"proxy.tenant": tenant}, "m", reward)
    return describe(Record(entry, 0.0, 0.0, 0))


def test_an_export_teaches_each_round_once_and_one_tenants_only(tmp_path):
    records = [exported("ab", None), exported("abcd", None), exported("ef", 0), exported("gh", 1)]
    assert answers(config_of(tmp_path, records)) == ["b", "d", "h"]
    records.append(exported("ij", 1, "bob"))
    with pytest.raises(api.InputError, match=r"has 2 \(ann, bob\)\. Set warm_start\.tenant"):
        answers(config_of(tmp_path, records))
    assert answers(config_of(tmp_path, records, **{"warm_start.tenant": "bob"})) == ["j"]
    assert len(answers(config_of(tmp_path, records, **{"warm_start.tenant": "all"}))) == 4
    with pytest.raises(api.InputError, match="from a newer grpo-jax"):
        answers(config_of(tmp_path, [records[0] | {"format_version": 3}]))


def test_a_later_success_does_not_redeem_a_round_that_failed(tmp_path):
    records = [exported("ab", 0), exported("abcd", 1), exported("abcdef", 1)]
    assert answers(config_of(tmp_path, records)) == ["d", "f"]


def test_a_reply_that_was_cut_off_is_not_imitated(tmp_path):
    def logged(texts, finish):
        *asked, reply = said(*texts)
        choice = {"message": reply, "finish_reason": finish}
        return {"request": {"messages": asked}, "response": {"choices": [choice]}}

    assert answers(config_of(tmp_path, [logged("ab", "length"), logged("abcd", "stop")])) == ["d"]


def test_a_folder_gives_all_its_logs(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (folder / "sources.json").write_text('{"licence": "MIT"}')
    config = config_of(tmp_path, [], **{"warm_start.path": folder})
    with pytest.raises(api.InputError, match="Name the file itself"):
        answers(config)
    for name in "ab":
        (folder / f"{name}.jsonl").write_text(lines([{"messages": said(name, name)}]))
    assert answers(config) == ["a", "b"]
    assert list(demonstrations.digests(config)) == ["a.jsonl", "b.jsonl"]


def test_an_export_of_format_1_teaches(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/178e130/memory.tar.xz") as archive:
        name = next(name for name in archive.getnames() if name.endswith("export.jsonl"))
        records = list(map(json.loads, archive.extractfile(name)))
    assert {record["format_version"] for record in records} == {1}
    shown = fitted(config_of(tmp_path, records, **{"warm_start.tenant": "all"}))
    assert any(episode.tool_calls for episode in shown)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["agentdojo", "tau_airline", "tau_retail"])
def test_public_logs_teach_calls_within_a_short_context(tmp_path, public_data, name):
    file = public_data / f"conversations/{name}.jsonl.gz"
    config = config_of(tmp_path, [], **{"warm_start.path": file, "warm_start.demonstrations": 20})
    shown = fitted(config)
    assert any(episode.tool_calls for episode in shown)
    assert all(warm_start.fits(episode, config.model.context) for episode in shown)


@pytest.mark.slow
def test_a_run_learns_from_the_file_and_records_it(tmp_path):
    records = [{"messages": said(prompt, "1")} for prompt in PROMPTS]
    settings = {"grpo.steps": 1, "warm_start.epochs": 15, "warm_start.learning_rate": 0.01}
    config = config_of(tmp_path, records, **settings, **{"model.lora_rank": 0})
    summary = asyncio.run(api.train(config, tmp_path / "run"))
    assert summary["eval"]["warm_start"]["success"] == 1 and summary["inputs"]["demonstrations"]
    run = Workdir(tmp_path / "run")
    assert held_out_suite(config, run).test == build_suite(config).test
    (tmp_path / "shown.jsonl").write_text(lines(records[1:]))
    with pytest.raises(api.InputError, match=r"shown\.jsonl has changed"):
        warm_start.go_on(config, run, is_finished=False)
    (tmp_path / "shown.jsonl").unlink()
    warm_start.go_on(config, run, is_finished=False)
