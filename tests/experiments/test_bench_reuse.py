from dataclasses import replace

import pytest

from grpo_jax.experiments.benchmarks.reuse import compare, public, report, serve, shop, systems
from grpo_jax.experiments.benchmarks.reuse.streams import GoldCall, Stream
from grpo_jax.memory.embedders import load_embedder
from grpo_jax.reuse.steps import Call
from grpo_jax.runs.config import from_fields
from grpo_jax.types import InputError

CONFIG = from_fields({"reuse.embedder": "hashing"})


@pytest.mark.slow
def test_multi_step_episodes_with_reworded_arguments_are_served_within_the_budget(tmp_path):
    stream = shop.shop(seed=7)
    stream = replace(stream, requests=stream.requests[:500], measured=200)
    ours = systems.build("learned", 0.05, load_embedder("hashing"), tmp_path, 0, audit_rate=0.03)
    score = serve.score(stream, serve.serve(stream, ours, seed=0))
    assert score["turns_saved"] > 0.5 * score["turns"] and score["answers_served"] > 0
    assert score["wrong"] <= 0.05 * score["served"]


def test_repeats_of_a_query_do_not_narrow_the_intervals():
    def pooled(queries, orders):
        requests = [GoldCall(str(query), Call("tool", {})) for query in queries]
        rows = [serve.Scorecard(1, int(q % 2 == 0), wrong=q % 4 == 0) for q in queries]
        found = compare._pool([serve.score(Stream([], requests, len(rows)), rows)] * orders)
        assert (found["n"], found["served"], found["wrong"]) == (400, 0.5, 0.5)
        return [high - low for low, high in (found["served_interval"], found["wrong_interval"])]

    distinct = pooled(range(400), 1)
    for repeated in (pooled(list(range(40)) * 10, 1), pooled(range(40), 10)):
        assert all(a > 2.5 * b for a, b in zip(repeated, distinct, strict=True))


@pytest.mark.slow
def test_geoquery_beside_a_cosine_cache(public_data, tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)  # A second worker would only import everything.
    folder = str(public_data / "geoquery")
    result = compare.compare("geoquery", folder, CONFIG, [0.05], 1, ["cosine"])
    learned, cosine, *_ = result["systems"]
    assert learned["n"] == 277 and learned["served"] > 0.15
    assert learned["wrong"] < 0.1 < cosine["wrong"]
    assert "stand-in" in report.table(result)
    report.plot(result, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size


def test_snips_is_read_whole_and_its_order_is_seeded(public_data):
    first, again, other = (public.snips(public_data / "snips", seed) for seed in (0, 0, 1))
    assert len(first.requests) == 13_784 and first.requests == again.requests != other.requests


@pytest.mark.parametrize(
    ("stream", "beside", "message"),
    [
        ("snips", [], "holds none"),
        ("paws", [], "Cannot read"),
        ("x", [], "no stream"),
        ("shop", ["x"], "no baseline"),
    ],
)
def test_a_mistake_is_named(tmp_path, stream, beside, message):
    with pytest.raises(InputError, match=message):
        compare.compare(stream, str(tmp_path), CONFIG, [0.02], 1, beside)


def test_a_file_of_requests_is_read_and_a_bad_line_is_named(tmp_path):
    file, line = tmp_path / "requests.jsonl", '{"query": "Up", "tool": "t", "arguments": {"n": 1}}'
    file.write_text(f"\ufeff{line}\r\n\r\n", encoding="utf-8")
    stream = public.requests(tmp_path, 0)
    assert stream.requests == [GoldCall("Up", Call("t", {"n": 1}))] and stream.measured == 1
    file.write_text(f'{line}\n{{"query": "Down"}}\n')
    with pytest.raises(InputError, match="jsonl, line 2: tool"):
        compare.compare("requests", str(tmp_path), from_fields({}), [0.02], 1, [])
