import asyncio
import contextlib
import json
from dataclasses import replace

import pytest

from grpo_jax import api, methods
from grpo_jax.memory.store import Store
from grpo_jax.methods.agile import by_product, whole_sentences
from grpo_jax.methods.agile.agent import REFLECT, was_advised
from grpo_jax.reporting.metrics import read_metrics
from grpo_jax.reporting.trajectories import save_groups
from grpo_jax.runs.export import language_weights, load_trained
from grpo_jax.runs.workdir import Workdir
from grpo_jax.tasks import medmcqa, productqa
from grpo_jax.tasks.productqa import ProductEnvironment, write_sample_shop
from grpo_jax.tasks.suite import build_suite
from grpo_jax.testing import calling
from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.sql import SqlDatabase
from grpo_jax.training import builders, policy
from grpo_jax.types import Group, InputError, Message, Options, Task
from tests.methods.checks import assert_unfinished_is_unpaid
from tests.remote import remote_model
from tests.tasks.episodes import act, demonstrated, every_task, results


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    common = {"system.cache_dir": tmp_path_factory.mktemp("cache")}
    common |= {"data.num_train": 24, "data.num_test": 16, "agile.chain_length": 4}
    common |= {"agile.product_run": 4, "agent.max_turns": 3}
    return lambda name="agile", **changes: api.load_config(f"{name}:smoke", common | changes)


def parts(config):
    return methods.configured_parts(config, build_suite(config))


def first(suite, opening):
    return next(task for task in suite.test if task.prompt.startswith(opening))


def test_the_test_has_categories_of_its_own_and_a_chain_has_one_product(configure):
    suite = build_suite(configure())
    assert every_task(build_suite(configure())) == every_task(suite)  # From the cache.
    assert {task.family for task in suite.test} == {"fans"}
    assert {task.family for task in suite.train} == {"lamps", "kettles"}
    for chain in parts(configure())["chains"]:
        assert len(chain) == 4 and len({task.context["product"] for task in chain}) == 1


def test_the_total_score_is_accuracy_less_the_cost_of_advice(configure):
    suite = build_suite(configure())
    task = first(suite, "How long")
    scripts = [(f"{task.reference}.",), ("yes",), (calling("ask"), "A lesson.")]
    right, wrong, advised = (act(suite, task, *turns)[1] for turns in scripts)
    assert (right.reward, wrong.reward, advised.reward) == (1, 0, 0.7)
    assert advised.measures == {
        "accuracy": 1,
        "advice_rate": 1,
        "total_score": 0.7,
        "majority_baseline": 0,
        "f1": 1,
    }
    assert wrong.measures["unaided_accuracy"] == 0


def test_search_compares_numbers_ignores_case_and_only_reads(configure):
    suite = build_suite(configure())
    queries = ["WHERE brand = 'birch' AND price < 100", "WHERE price < 0", "; DROP TABLE products"]
    queries.append("select asin from products order by asin")
    calls = (calling("search", clauses=clauses) for clauses in queries)
    found, nothing, refused, whole = results(act(suite, suite.test[0], *calls)[0])
    assert (found, nothing, whole) == ("F1", "Error: none found", "F0")
    assert refused.startswith("Error")


def test_the_instructions_list_the_searched_columns_and_their_few_values():
    products = {
        str(n): {"title": "Fan", "size": str(n % 2), "brand": f"b{n}", "Has Cord": "no"}
        | {"color": ("Red", "blue")[n % 2]}
        for n in range(8)
    }
    assert productqa.schema_of(products) == "size, brand, color (blue|red)"
    assert productqa.schema_of({"0": {"Has Cord": "no"}}) == "has_cord (no)"


def test_a_demonstrated_lesson_is_whole_sentences():
    text = "Cords, e.g. USB ones, need sockets. Cells do not. Both wear out."
    assert whole_sentences(text, 5) == "Cords, e.g. USB ones, need sockets."
    assert whole_sentences(text, 55) == "Cords, e.g. USB ones, need sockets. Cells do not."


def test_the_expert_can_explain_rules_only(configure):
    suite = build_suite(configure(**{"agile.explains_facts": False}))
    scripts = (act(suite, first(suite, x), calling("ask"), "So.")[0] for x in ("How", "Does"))
    assert [len(episode.turns) for episode in scripts] == [1, 2]


def test_training_can_keep_fewer_of_the_questions_that_need_no_search(configure):
    whole = build_suite(configure())
    for share, has_rule in (("agile.rule_share", True), ("agile.fact_share", False)):
        thinned = build_suite(configure(**{share: 0.1}))
        dropped = [task.reference for task in whole.train if task not in thinned.train]
        assert {(bool(gold.lesson), gold.searches) for gold in dropped} == {(has_rule, ())}
        assert thinned.test == whole.test


def test_a_tests_memory_lasts_for_a_category(configure):
    length = api.load_config("agile").agile.chain_length
    config = configure(**{"agile.chain_length": length})
    (chain,) = parts(config)["evaluation_chains"](build_suite(config).test)
    assert len({task.context["product"] for task in chain}) == 4


def test_the_table_has_paired_intervals_over_products(tmp_path):
    Workdir(tmp_path).write("sweep", {"variants": ["full", "less"]})
    with pytest.raises(InputError, match="finished sweep"):
        list(by_product.rows(str(tmp_path)))
    for name, totals in (("full", [1, 1, 0.7, 0.7]), ("less", [1, 0.7, 0.7, 0.4])):
        (run := Workdir(tmp_path / name / "seed_0")).create()
        values = {"total_score": totals, "accuracy": [1] * 4, "advice_rate": [0, 0, 1, 1]}
        run.write("summary", {"eval": {"final": {"values": values, "tasks": "same"}}})
    tasks = tuple(Task(str(n), "?", {"product": x}) for n, x in enumerate("aabb"))
    (logs := tmp_path / "full" / "seed_0" / "trajectories").mkdir(exist_ok=True)
    save_groups(logs / "test_final.jsonl", [Group(tasks, ())])
    _, full, less = by_product.rows(str(tmp_path))
    assert "0.850 [-1.056, 2.756]" in full  # Student's t with two products.
    assert "-0.150 [-0.150, -0.150]" in less  # Each product loses the same.


@pytest.mark.parametrize("name", ["agile", "agile_medmcqa", "agile_hotpotqa", "agile_forced"])
def test_demonstrations_are_right_and_some_take_advice(configure, name):
    suite = build_suite(configure(name))
    shown = demonstrated(suite, suite.train, "correct")
    assert all(verdict.success for _, verdict in shown)
    assert 0 < sum(was_advised(episode) for episode, _ in shown) < len(shown)


def test_only_informed_demonstrations_ask_for_what_they_cannot_know(configure):
    suite = build_suite(configure(**{"agile.demonstrated_share": 0}))
    for kind, asked in (("correct", {"How long is the warranty?"}), ("format", set())):
        shown = zip(suite.train, demonstrated(suite, suite.train, kind), strict=True)
        advised = [task for task, (episode, _) in shown if was_advised(episode)]
        assert {task.prompt for task in advised if not task.reference.searches} == asked


def test_informed_demonstrations_always_search_and_ask_if_that_finds_nothing(configure):
    suite = build_suite(configure(**{"agile.demonstrated_share": 1}))
    task = next(t for t in suite.train if t.reference.searches and str(t.reference) != "none")
    nothing = replace(task.reference, answers=("none",), searches=({"clauses": "WHERE 0"},))
    shown = demonstrated(suite, [task, replace(task, reference=nothing)], "correct")
    calls = [[call.name for call in episode.tool_calls] for episode, _ in shown]
    assert calls == [["search"], ["search", "ask"]]


def test_informed_demonstrations_search_for_no_name_that_they_have_not_read(configure):
    suite = build_suite(configure("agile_hotpotqa", **{"agile.demonstrated_share": 0}))
    task = suite.train[0]
    ((named, _),) = demonstrated(suite, [task], "correct")
    hidden = replace(task.reference, searches=({"words": "Nobody Known"},))
    task = replace(task, reference=hidden)
    suite.demonstrate.chain_of[task.id] = (task,)
    ((unnamed, _),) = demonstrated(suite, [task], "correct")
    assert [shown.tool_calls[0].name for shown in (named, unnamed)] == ["search", "ask"]


def test_demonstrations_show_notes_from_other_questions_only(configure):
    suite = build_suite(configure(**{"agile.demonstrated_share": 1}))
    chain = [t for t in parts(configure())["chains"][0] if "socket" in t.prompt]
    earlier, later = (e.messages[1].content for e, _ in demonstrated(suite, chain, "correct"))
    assert f"Earlier: {chain[1].prompt}" in earlier
    assert "Note: A cord needs a socket." in later and f"Earlier: {chain[0].prompt}" in later


@pytest.mark.parametrize("has_tools", [True, False])
def test_demonstrations_remember_searchable_answers_only_without_tools(configure, has_tools):
    suite = build_suite(configure(**{"agile.tools": has_tools}))
    earlier = next(task for task in suite.train if task.reference.searches)
    later = replace(earlier, id="again")
    suite.demonstrate.chain_of[later.id] = (earlier, later)
    ((episode, verdict),) = demonstrated(suite, [later], "correct")
    note = f"Earlier: {earlier.prompt} -> {earlier.reference.answers[0]}"
    assert verdict.success and (note in episode.messages[1].content) != has_tools
    assert bool(episode.tool_calls) == has_tools


@pytest.mark.parametrize("share", [0, 1])
def test_informed_demonstrations_repeat_an_earlier_answer_only_if_it_holds(configure, share):
    suite = build_suite(configure(**{"agile.demonstrated_share": share}))
    earlier, later = (t for t in parts(configure())["chains"][0] if "socket" in t.prompt)
    ((repeated, _),) = demonstrated(suite, [later], "correct")
    assert not was_advised(repeated) and repeated.answer == earlier.reference.answers[0]
    misleading = replace(earlier, reference=replace(earlier.reference, answers=("maybe",)))
    suite.demonstrate.chain_of[later.id] = (misleading, later)
    ((corrected, _),) = demonstrated(suite, [later], "correct")
    assert was_advised(corrected)


def test_training_chains_may_be_shorter_and_each_has_its_forced_start(configure):
    config = configure("agile_forced", **{"agile.training_chain_length": 2})
    suite, found = build_suite(config), parts(config)
    assert {len(chain) for chain in found["evaluation_chains"](suite.test)} == {4}
    for chain in found["chains"]:
        assert [was_advised(e) for e, _ in demonstrated(suite, chain, "correct")] == [True, False]


def test_an_unfinished_episode_is_not_paid(configure):
    assert_unfinished_is_unpaid(build_suite(configure("agile_hotpotqa")))


def test_tools_advice_and_memory_switch_off(configure):
    off = {"agile.tools": False, "agile.advice": "never", "agile.memory": False}
    suite = build_suite(configure(**off))
    assert not {"memory_use", "bonus"} & parts(configure(**off)).keys()
    for episode, _ in demonstrated(suite, suite.train, "correct"):
        assert not episode.conversations[0].tools and len(episode.turns) == 1


def test_a_remote_agent_learns_from_a_remote_expert_within_a_chain(configure):
    def reply(messages):
        last = messages[-1]["content"]
        if "first line" in messages[0]["content"]:
            return "yes\nI say so."
        if last.endswith(REFLECT) or "Earlier:" in last:
            return "yes"
        call = {"id": "1", "type": "function", "function": {"name": "ask", "arguments": "{}"}}
        return {"content": None, "tool_calls": [call]}

    with remote_model(reply) as server:
        remote = {"remote.model": "m", "remote.base_url": server.url, "agile.expert": "remote"}
        found = asyncio.run(api.evaluate(configure(**remote), remote=True))["eval"]["m"]
    assert found["advice_rate"] == 0.75  # One of a product's four questions is like another.
    assert found["total_score"] == pytest.approx(found["accuracy"] - 0.3 * 0.75)
    assert "cord." not in json.dumps(server.requests)  # No gold explanation got out.


@pytest.mark.slow
def test_a_run_trains_saves_and_serves_with_its_value_head(configure, tmp_path):
    small = {"data.num_test": 2, "model.context": 512}
    config = configure(**small, **{"system.microbatch_tokens": 512, "agile.advice": "forced"})
    summary = asyncio.run(api.train(config, tmp_path))
    assert summary["eval"]["final"]["values"]["total_score"][0] == 0.7
    assert all(row["value_loss"] > 0 for row in read_metrics(tmp_path))
    with contextlib.closing(Store(tmp_path)) as store:  # Its notes, and no episode to replay.
        assert {kind for _, kind in store.counts()} - {"lesson"} == {"advice"}

    plan = policy.plan(config)
    assert language_weights(Workdir(tmp_path), plan)["value"]["weight"].any()
    model = load_trained(tmp_path, config)
    assert asyncio.run(model.complete([Message("user", "Hi")], (), Options(2))).tokens.ids


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("agile.advice", "always"),
        ("agile.expert", "oracle"),
        ("agile.chain_length", 0),
        ("agile.forced_share", 2),
        ("data.name", "hotpotqa"),
        ("reuse.queries", 8),
        ("ppo.gae_lambda", 1.5),
        ("ppo.minibatches", 0),
        ("grpo.refills", 1),
    ],
)
def test_a_bad_setting_is_refused_by_name(configure, field, value):
    with pytest.raises(InputError, match=field):
        config = configure(method="agile", **{field: value})
        builders.variant_of(config)
        build_suite(config)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metadata.json", "[1]", "must map each asin"),
        ("metadata.json", '{"X": {}}', "metadata.json lacks"),
        ("qa.jsonl", '{"asin": "F0", "question": "Why?"}', "line 1: short_answer"),
    ],
)
def test_a_damaged_category_is_refused(configure, tmp_path, file, content, message):
    write_sample_shop(tmp_path, 0)
    (tmp_path / "test" / "fans" / file).write_text(content)
    with pytest.raises(InputError, match=message):
        build_suite(configure(**{"data.path": tmp_path}))


def test_options_counted_from_zero_are_refused(tmp_path):
    row = {"question": "Which?", "opa": "a", "opb": "b", "opc": "c", "opd": "d", "cop": 0}
    (file := tmp_path / "dev.json").write_text(json.dumps(row))
    with pytest.raises(InputError, match="line 1: cop"):
        list(medmcqa.read_questions(file))


@pytest.mark.slow
def test_real_exam_questions_are_read(public_data):
    questions = list(medmcqa.read_questions(public_data / "medmcqa" / "dev.json"))
    assert len(questions) == 4183
    assert sum(q.reference.answers == ("A",) for q in questions) == 1348


@pytest.mark.slow
def test_every_real_gold_query_finds_a_right_product(public_data, tmp_path):
    for folder in productqa.locate(str(public_data / "productqa")):
        productqa.write_table(tmp_path / folder.name, productqa.read_products(folder))
        shop = ProductEnvironment({"shop": SqlDatabase(tmp_path / folder.name, 10)}, {}, 1)
        searches = [found for found in productqa.read_questions(folder) if found.extra.sql]
        assert len(searches) > 400
        for found in searches:
            try:
                assert shop.search("shop", productqa.clauses_of(found.extra.sql)) in found.answers
            except ToolError as error:
                assert (str(error), found.answers) == ("none found", ("none",))
